"""What the metrics of generated text have in common."""

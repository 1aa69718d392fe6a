"""What the image metrics have in common."""

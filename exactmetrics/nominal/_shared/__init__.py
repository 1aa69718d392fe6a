"""What the nominal metrics share."""

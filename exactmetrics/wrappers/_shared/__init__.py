"""What the wrappers have in common: taking arguments apart, and replaying them."""

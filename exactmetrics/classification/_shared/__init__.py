"""What the classification metrics have in common: base classes, input checks and the rules for logits."""

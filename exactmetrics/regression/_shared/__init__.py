"""What the regression metrics have in common: their inputs, and exact moments."""

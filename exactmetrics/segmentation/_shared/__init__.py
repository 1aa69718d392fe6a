"""What the segmentation metrics share: `shapes.py` checks a batch, `counting.py` counts it, `base.py` adds it up."""

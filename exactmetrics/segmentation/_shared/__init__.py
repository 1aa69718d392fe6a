"""What the segmentation metrics share: `shapes.py` checks a batch, `pixels.py` counts it, `base.py` adds it up."""

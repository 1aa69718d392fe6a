"""`shapes.py` checks a batch of images, `pixel_counts.py` counts its classes, and `base.py` adds the counts up."""

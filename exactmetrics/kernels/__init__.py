"""Numerical building blocks that take tensors and return tensors. Start at `dispatch.py`."""

"""Exact evaluation under Lightning, for both `lightning.pytorch` and `pytorch_lightning`."""

from .callback import ExactEvaluation

__all__ = ["ExactEvaluation"]

"""Semantic segmentation. `HausdorffDistance` has no file here, and is generated around TorchMetrics' own."""

from .._mirror import mirror
from .dice import DiceScore
from .generalized_dice import GeneralizedDiceScore
from .mean_iou import MeanIoU

__all__ = ["DiceScore", "GeneralizedDiceScore", "MeanIoU"]

mirror(globals())

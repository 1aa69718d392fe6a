# Written by `python -m tests.stubs.make`.
# mypy: ignore-errors
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false
from exactmetrics.segmentation.dice import DiceScore as DiceScore
from exactmetrics.segmentation.generalized_dice import GeneralizedDiceScore as GeneralizedDiceScore
from exactmetrics.segmentation.mean_iou import MeanIoU as MeanIoU
import torchmetrics.segmentation as stock
from exactmetrics._stub_bases import ExactCalls, StockMetric
class HausdorffDistance(ExactCalls, stock.HausdorffDistance, StockMetric): ...
from types import ModuleType
def __getattr__(name: str) -> ModuleType: ...

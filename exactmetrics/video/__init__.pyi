# Written by `python -m tests.stubs.make`.
# mypy: ignore-errors
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false
import torchmetrics.video as stock
from exactmetrics._stub_bases import ExactCalls, StockMetric
class VideoMultiMethodAssessmentFusion(ExactCalls, stock.VideoMultiMethodAssessmentFusion, StockMetric): ...
from types import ModuleType
def __getattr__(name: str) -> ModuleType: ...

# Written by `python -m tests.stubs.make`.
# mypy: ignore-errors
# pyright: reportIncompatibleMethodOverride=false, reportIncompatibleVariableOverride=false
from exactmetrics.nominal.cramers import CramersV as CramersV
from exactmetrics.nominal.pearson import PearsonsContingencyCoefficient as PearsonsContingencyCoefficient
from exactmetrics.nominal.theils_u import TheilsU as TheilsU
from exactmetrics.nominal.tschuprows import TschuprowsT as TschuprowsT
import torchmetrics.nominal as stock
from exactmetrics._stub_bases import ExactCalls, StockMetric
class FleissKappa(ExactCalls, stock.FleissKappa, StockMetric): ...
from types import ModuleType
def __getattr__(name: str) -> ModuleType: ...

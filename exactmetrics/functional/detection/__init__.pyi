# Written by `python -m tests.stubs.make`.
from torchmetrics.functional.detection import *
from types import ModuleType
def __getattr__(name: str) -> ModuleType: ...

"""Exact evaluation under Lightning, for both `lightning.pytorch` and `pytorch_lightning`.

| File | Job |
|---|---|
| `callback` | the public `ExactEvaluation` |
| `internals`, `tracking` | hook into the Trainer's loops, and act on what they report |
| `evaluation_loop` | a cursor for each loader |
| `holders`, `followers` | find the metrics, and point them at the current cursor |
| `agreement` | have all ranks compute the same logged metrics in the same order |
| `mistakes`, `own_loops` | warn of logging that changes a value, and of untracked loops within a batch |
"""

from .callback import ExactEvaluation

__all__ = ["ExactEvaluation"]

"""The machinery of `exactmetrics.Metric`, the base of a user's metric that keeps its own states with `add_state`.

An update goes through `updating.py`: `recorder.py` notes which rows came, `cutting.py` takes the padding out of the
arguments, `settings.py` finds those that must stay whole, and `history.py` and `changes.py` watch what the update does.

A result comes from `computing.py`: `shares.py` sends each rank's states, `merging.py` joins them, `ordering.py` sorts
lists by sample, and `doubts.py` words the warning. `states.py` reads and swaps states.

All of this relies on private attributes of `torchmetrics.Metric`; tests/custom/ checks how they behave.
"""

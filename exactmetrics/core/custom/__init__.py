"""The machinery of `exactmetrics.Metric`, the base of a user's metric that keeps its own states with `add_state`.

An update goes through `updating.py`: `recorder.py` notes which rows came, `cutting.py` takes the padding out of the
arguments, and `history.py` and `changes.py` watch what the update does. A result comes from `computing.py`: the ranks
exchange their `shares.py`, `merging.py` joins the states, `ordering.py` sorts lists by sample, and `doubts.py` words
the warning. `states.py` reads and swaps states. All of this relies on private attributes of `torchmetrics.Metric`;
tests/custom/ checks that they still behave as expected.
"""

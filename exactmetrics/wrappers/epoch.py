"""Any function of the whole dataset as a metric."""

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from typing_extensions import Unpack

from ..core import Data, ExactMetric, Job, RowKeywords, Units
from ..core.inputs import same_rows
from ..core.options import flag
from ..core.repetition import check_whole
from ..core.state.columns import WEIGHT, take_all, weights
from ..errors import InputError
from ..kernels.threads import one_thread
from ._epoch_columns import comparable, for_function, stored
from ._shared.isolation import repeatable


class EpochMetric(ExactMetric):
    """`fn(preds, target)` over the distinct samples of the whole job, in id order.

    Every rank calls `fn`, on one thread and with seeded random generators, and returns rank 0's result. If it
    raises on any rank, `compute` raises on all.

    Args:
        fn: takes two CPU tensors (lists, for rows of unequal shape) and returns numbers, arrays or tensors, or tuples
            and dicts of them. Strings, None, dicts and lists of tuples, such as spans, arrive as they went in.
            If its first parameter is named `y_true` or `labels_true`, as in scikit-learn, it gets the target first. If
            it has a parameter `sample_weight`, it gets the weights there; otherwise rows are repeated by their weights,
            which must be whole numbers.
        as_lists: whether `fn` gets no tensors at all. Lists of numbers then arrive as they went in too, and tensors
            and arrays as lists. Needed if `fn` puts numbers in a set or a dict, where tensors never match.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> from sklearn.metrics import median_absolute_error
        >>> EpochMetric(median_absolute_error)([1.0, 2.0, 9.0], [1.5, 2.0, 3.0])
        tensor(0.5000, dtype=torch.float64)
    """

    as_lists = False  # for pickles from before there was such an argument

    def __init__(self, fn: Callable[[Any, Any], Any], *, as_lists: bool = False, **kwargs: Any) -> None:
        super().__init__(**{"compute_with_cache": False, **kwargs})  # `fn` may depend on more than its arguments
        if not callable(fn):
            raise InputError(f"EpochMetric takes a function fn(preds, target), got {fn!r}.")
        if hasattr(fn, "compute") and hasattr(fn, "update"):
            raise InputError(f"EpochMetric takes a function, got the metric {type(fn).__name__}. Wrap that in Exact.")
        self.fn, self.as_lists = fn, flag(as_lists, "as_lists")

    def update(self, preds: Any, target: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch: tensors, arrays, or lists whose items may differ in length."""
        kept = {"preds": stored(preds, "preds", self.as_lists), "target": stored(target, "target", self.as_lists)}
        same_rows(**kept)
        if (given := rows.get("sample_weight")) is not None and "sample_weight" not in _parameters(self.fn):
            check_whole(given, self)
        inputs, targets = (None, kept["target"]) if self.as_lists else comparable(**kept)
        self.accumulate(kept, preds=inputs, target=targets, **rows)

    def derive(self, job: Job) -> Units:
        parameters, keywords = _parameters(self.fn), {}
        if job.weighted and "sample_weight" in parameters:
            rows = job.with_weights().ordered("preds", "target", WEIGHT)
            rows = take_all(rows, np.flatnonzero(weights(rows)))
            keywords["sample_weight"] = rows.pop(WEIGHT)
        else:
            rows = job.ordered("preds", "target")
        preds, target = for_function(rows["preds"], rows["target"], self.as_lists)
        inputs = (target, preds) if parameters[:1] in (["y_true"], ["labels_true"]) else (preds, target)
        with repeatable(self.device), nullcontext() if job.is_batch else one_thread():
            value = self.fn(*inputs, **keywords)
        if value is None:
            raise InputError("The function of this EpochMetric returned None; expected its value. Is a return missing?")
        return Units(facts={"value": job.peers.from_first_rank(self._deliver(value))})

    def finish(self, data: Data) -> Any:
        return copy.deepcopy(data.facts["value"])

    def update_key(self) -> tuple[Any, ...]:
        return ("inputs", self.as_lists)

    def depends_on_order(self) -> bool:
        return True


def _parameters(fn: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(fn).parameters)
    except (TypeError, ValueError):  # a built-in without a signature
        return []

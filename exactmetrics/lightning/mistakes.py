"""Warns of ways of logging in validation and test that make Lightning report another value than the metric's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._nested import leaves
from ..analysis import Estimate, Slices
from ..analysis.subjects import result_listener
from ..core import ExactMetric
from ..core.custom.states import exact_parts
from ..core.identity.cursor import Pass
from ..errors import warn
from .internals import Entry

_MOST_ELEMENTS = 4096  # a larger result is a curve or a matrix, which nobody logs by element


class _Results(NamedTuple):
    """The last values that a metric returned. Each is replaced, never changed."""

    forward: Any
    compute: Any


class _Match(NamedTuple):
    """A logged tensor that has been a metric's value in every step so far."""

    name: str
    metric: ExactMetric
    computed: bool  # whether the value came from `compute`, not `forward`
    converted: bool  # to another dtype, so that it may be the user's own number and equal by chance
    last_result: Any
    analysed: bool = False  # whether the value came from `by_slice` or `interval`
    steps: int = 1

    @property
    def is_mistake(self) -> bool:
        if self.computed:
            return self.steps > 1  # computing in the last step alone is right
        return not self.converted or self.metric._last is self.last_result  # the metric was never computed


class AveragedValues:
    """Finds names under which steps log a metric's batch value or running value, for Lightning to average.

    Lightning copies a tensor before it stores it, and users call `.item()`, so they are recognised by value.
    """

    def __init__(self) -> None:
        self._before: dict[ExactMetric, _Results] = {}
        self._analysed: list[tuple[ExactMetric, Any]] = []  # the results of this batch's `by_slice` and `interval`
        self._matches: dict[str, _Match | None] = {}  # None once a step has logged something else

    def before_update(self, metric: ExactMetric) -> None:
        if metric in self._before:
            return
        for member in metric._compute_group.members():  # a collection updates only one member of each group
            self._before.setdefault(member, _Results(member._forward_cache, member._last))

    @contextmanager
    def batch(self) -> Iterator[None]:
        token = result_listener.set(lambda metric, result: self._analysed.append((metric, result)))
        try:
            yield
        finally:
            result_listener.reset(token)
            self._before.clear()
            self._analysed.clear()

    def logged(self, entry: Entry, value: Tensor) -> None:
        earlier = self._matches.get(entry.key)
        if earlier is None and entry.key in self._matches:
            return
        match = self._match(entry.name, value)
        self._matches[entry.key] = match._replace(steps=earlier.steps + 1) if match and earlier else match

    def _match(self, name: str, value: Tensor) -> _Match | None:
        for metric, before in self._before.items():
            forward = metric._forward_cache if metric._forward_cache is not before.forward else None
            computed = metric._last[0] if metric._last and metric._last is not before.compute else None
            for result in (forward, computed):
                if (dtype := _dtype_if_among(value, result)) is not None:
                    return _Match(name, metric, result is computed, dtype != value.dtype, metric._last)
        for metric, result in self._analysed:
            if _dtype_if_among(value, list(_numbers(result))) is not None:
                return _Match(name, metric, True, False, None, analysed=True)
        return None

    def warn(self) -> None:
        """Call it after the loop's last hook."""
        mistakes = {match.name: match for match in self._matches.values() if match and match.is_mistake}
        for name, match in mistakes.items():
            what = "the result of compute() in every step" if match.computed else "each batch's own value"
            fix = (
                f"Log the metric itself: metric.update(preds, target), then self.log({name!r}, metric), or "
                "self.log_dict(collection)."
            )
            if match.analysed:
                what = "a result of by_slice() or interval() in every step"
                fix = "Make an em.Statistic of the metric in __init__, and log that."
            warn(
                f"{match.metric._known_as()}: self.log({name!r}, ...) was given {what}, so Lightning reports the mean "
                f"of those numbers, which is not the metric's value on the dataset. {fix}"
            )


def _numbers(result: Any) -> Iterator[Any]:
    """The tensors that a result of `by_slice` or `interval` offers for logging."""
    for _, leaf in leaves(result, lambda each: isinstance(each, Slices)):
        if isinstance(leaf, Slices):
            yield from _numbers([*leaf.values(), leaf._macro])
        else:
            yield from (leaf.value, leaf.low, leaf.high, leaf.stderr) if isinstance(leaf, Estimate) else (leaf,)


def _dtype_if_among(value: Tensor, result: Any) -> torch.dtype | None:
    """The dtype of the tensor in `result` that holds `value`, as it is or as a percentage; None if there is none."""
    for _, leaf in leaves(result):
        if isinstance(leaf, Tensor) and leaf.numel() <= _MOST_ELEMENTS and not leaf.is_complex():
            numbers = leaf.detach().cpu().double().reshape(-1)
            tolerance = 2 * torch.finfo(value.dtype).eps if value.is_floating_point() else 0
            candidates = torch.cat([numbers, 100 * numbers])
            if torch.isclose(candidates, value.detach().cpu().double(), tolerance, 0, equal_nan=True).any():
                return leaf.dtype
    return None


class SharedMetrics:
    """Warns when one metric is logged for several loaders, so that a later value includes an earlier loader's rows."""

    def __init__(self) -> None:
        self._logged: dict[ExactMetric, list[tuple[int, Pass]]] = {}

    def end_loader(self, number: int, origin: Pass, entries: Iterable[Entry], updated: set[ExactMetric]) -> None:
        """`entries` is what was logged for this loader, and `updated` the metrics that it fed."""
        names = {
            metric: entry.name
            for entry in entries
            for metric in (() if entry.metric is None else exact_parts(entry.metric))
            if metric in updated
        }
        for metric, name in names.items():
            earlier = self._logged.setdefault(metric, [])
            held = [other for other, its_pass in earlier if metric._state.number_of(its_pass) is not None]
            earlier.append((number, origin))
            origin.disregard_results(id(metric))  # the warning below says more than the general one
            if held:
                warn(
                    f"{metric._known_as()}: one metric is logged for loaders {held[0]} and {number}. Lightning resets "
                    f"it only after the last, so {name!r} of loader {number} includes the rows of loader {held[0]}. "
                    "Keep a metric for each loader in a ModuleList; or, for one value over all loaders, log it in "
                    "on_validation_epoch_end or on_test_epoch_end."
                )

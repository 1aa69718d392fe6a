"""`Statistic`: one number of `by_slice` or `interval`, as a metric that Lightning can log."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torchmetrics import Metric
from torchmetrics.wrappers import Running

from .._nested import map_leaves
from .._pickles import by_public_name
from ..core import ExactMetric
from ..core.options import one_of
from ..errors import InputError, warn
from .intervals import interval
from .results import Estimate, Slices
from .run import Method, Run
from .slices import by_slice
from .subjects import Subject, View, subjects

_SHOWN = 8  # keys that a warning names


class Statistic(View):
    """A view of an exact metric: one slice's value, the slices' mean, the worst slice, or a bound of an interval.

    It holds no rows. Update the metric, and log or compute the view. The views of one metric share their work, so both
    bounds cost one bootstrap. Give at most one of `where`, `macro` and `worst`; with none, `bound` is that of the
    whole dataset.

    Args:
        metric: an exact metric, which may be a member of a collection.
        where: the value of this slice, such as `{"site": "a"}`. Several names cross.
        macro: the plain mean over the slices of this name, or of several names crossed.
        worst: the value of the worst slice of this name, or of several names crossed.
        bound: `"low"` or `"high"`, for that bound of the value's interval instead of the value.
        level: as for `interval`.
        method: as for `interval`.
        replicates: as for `interval`.
        seed: as for `interval`.
        higher_is_better: as for `by_slice`.
        max_memory: as for `interval`.
        progress: as for `interval`.

    Examples:
        >>> import exactmetrics as em
        >>> accuracy = em.BinaryAccuracy()
        >>> worst_site = em.Statistic(accuracy, worst="site")
        >>> accuracy.update([1, 1, 0, 1], [1, 1, 1, 1], slices={"site": ["a", "a", "b", "b"]})
        >>> worst_site.compute()
        tensor(0.5000, dtype=torch.float64)
    """

    is_differentiable = False

    def __init__(
        self,
        metric: Metric,
        *,
        where: Mapping[str, str | int] | None = None,
        macro: str | Sequence[str] | None = None,
        worst: str | Sequence[str] | None = None,
        bound: Literal["low", "high"] | None = None,
        level: float = 0.95,
        method: Method = "auto",
        replicates: int = 1000,
        seed: int = 0,
        higher_is_better: bool | None = None,
        max_memory: int | str | None = None,
        progress: bool = True,
    ) -> None:
        source = _source_of(metric)
        super().__init__(sync_on_compute=source.sync_on_compute)
        self.metric = metric
        self._bound = one_of(bound, (None, "low", "high"), "bound")
        self._choice, self._names, self._key = _selection(where, macro, worst)
        if self._choice is None and bound is None:
            raise InputError(
                "Statistic needs `where`, `macro`, `worst` or `bound`, as in Statistic(metric, worst='site'). For the "
                "value on the whole dataset, use the metric itself."
            )
        one_of(higher_is_better, (None, False, True), "higher_is_better")
        higher = source.higher_is_better if higher_is_better is None else higher_is_better
        if self._choice == "worst" and higher is None:
            raise InputError(
                f"{source._known_as()} does not say whether higher is better, so no slice is the worst. Pass Statistic "
                "higher_is_better=True or False."
            )
        vars(self)["higher_is_better"] = higher  # TorchMetrics refuses to assign it
        Run("Statistic", level, method, replicates, seed, max_memory)  # checks them now, not after the first epoch
        self._options: dict[str, Any] = {"level": level, "method": method, "replicates": replicates, "seed": seed}
        self._resources: dict[str, Any] = {"max_memory": max_memory, "progress": progress}
        self._was_given_rows = False
        self.to(source.device)

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, so that a collection which holds both the metric and the view counts each row once."""
        self._was_given_rows = True

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> None:
        """As `update`. A statistic has no value for one batch."""
        self.update()

    def compute(self) -> Any:
        """The number for the metric's present rows. Collective. A slice that has no sample gives NaN."""
        source = _source_of(self.metric)
        result, partial = self._analysis(source)
        if self._choice == "worst" and type(result) is dict:  # an entry of several numbers has no worst
            result = {key: each for key, each in result.items() if each._scores is not None} or result
        chosen = map_leaves(lambda each: self._chosen(each, source, partial), result, lambda x: isinstance(x, Slices))
        return map_leaves(lambda each: getattr(each, str(self._bound)) if isinstance(each, Estimate) else each, chosen)

    def reset(self) -> None:
        """Resets the metric, and the members of its collection that share its rows and would hand them back to it."""
        self._was_given_rows = False
        for metric in _source_of(self.metric)._compute_group.members():
            if metric.update_called or metric._state.passes:
                metric.reset()

    def _analysis(self, source: ExactMetric) -> tuple[Any, bool]:
        """Collective. The result of `by_slice` or `interval`, and whether the evaluation was cut short on purpose."""
        state, options = source._state, self._options if self._bound else {}
        passes = [origin for _, origin in state.passes]
        setting = source._owner(), source.sync_on_compute, [origin.status for origin in passes], id(self.metric)
        request = repr([self._names, options, self.higher_is_better, setting])
        known = source._analyses[1] if source._analyses and source._analyses[0] is state else {}
        with source._peers("Statistic", self.extra_repr()) as peers:
            if self._was_given_rows and not source.update_called:
                raise InputError(
                    f"A Statistic was updated, but its {source._known_as()} was not. A Statistic holds no rows: call "
                    "update on the metric itself."
                )
            # One rank's rows may have changed while another's have not, and then all must work the result out again.
            ranks = peers.gather([request in known, any(origin.partial for origin in passes)])
        if all(is_known for is_known, _ in ranks):
            result = known[request]
        else:
            result = self._analysed(**options, **self._resources)
            if source.compute_with_cache:
                others = {} if request in known else known  # if this one was out of date, so are they
                source._set(_analyses=(state, {**others, request: result}))
        return result, any(partial for _, partial in ranks)

    def _analysed(self, **options: Any) -> Any:
        if self._choice is None:
            return interval(self.metric, **options)
        return by_slice(
            self.metric, *self._names, interval=bool(self._bound), higher_is_better=self.higher_is_better, **options
        )

    def _chosen(self, result: Any, source: ExactMetric, partial: bool) -> Any:
        if not isinstance(result, Slices):
            return result
        if result and self._choice != "where":
            return result.macro if self._choice == "macro" else result.worst
        if self._key in result:
            return result[self._key]
        if result and not partial:  # with no samples at all, there has been a warning
            keys = ", ".join(map(repr, list(result)[:_SHOWN])) + ", ..." * (len(result) > _SHOWN)
            warn(
                f"{source._known_as()}: no sample lies in the slice {self._key!r}, so its Statistic is NaN. Pass "
                f"`where` one of the keys that came: {keys}.",
                UserWarning,
            )
        return source._deliver(float("nan"))

    def extra_repr(self) -> str:
        keys = self._key if len(self._names) > 1 else (self._key,)
        selected = dict(zip(self._names, keys, strict=True)) if self._choice == "where" else list(self._names)
        shown = {self._choice: selected} if self._choice else {}
        shown |= {"bound": self._bound, **self._options} if self._bound else {}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return by_public_name(self, super().__reduce_ex__(protocol))


def _source_of(metric: Any) -> ExactMetric:
    """The metric, or the one within a wrapper such as `ClasswiseWrapper`."""
    if isinstance(metric, Metric) and any(isinstance(each, Running) for each in metric.modules()):
        raise InputError("Statistic is a view of a whole evaluation, not of a window. Pass a metric without Running.")
    if not isinstance(subject := subjects(metric, "Statistic"), Subject):
        raise InputError(
            f"Statistic is a view of one metric, got a {type(metric).__name__}. Pass one member, as in "
            f"collection[{next(iter(subject.values())).base_name!r}]."
        )
    return subject.metric


def _selection(where: Any, macro: Any, worst: Any) -> tuple[str | None, tuple[str, ...], Any]:
    """Which of the three was given, its names of slices, and for `where` the key that `by_slice` gives that slice."""
    given = {name: each for name, each in {"where": where, "macro": macro, "worst": worst}.items() if each is not None}
    if len(given) > 1:
        raise InputError(f"A Statistic is one number, got {' and '.join(given)}. Make a Statistic for each.")
    if not given:
        return None, (), None
    ((choice, value),) = given.items()
    if choice != "where":
        names = tuple(value) if isinstance(value, (list, tuple)) else (value,)
        if not names or not all(isinstance(name, str) for name in names):
            raise InputError(f"`{choice}` takes a name from slices=, such as 'site', or a list of them, got {value!r}.")
        return choice, names, None
    items = value.items() if isinstance(value, Mapping) else ()
    if not items or not all(isinstance(name, str) and isinstance(key, (str, numbers.Integral)) for name, key in items):
        raise InputError(
            f"`where` takes names from slices=, each with a string or an integer, as in {{'site': 'a'}}, got {value!r}."
        )
    keys = tuple(value.values())
    return choice, tuple(value), keys if len(keys) > 1 else keys[0]

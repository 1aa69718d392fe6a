"""The bases of our collection and wrappers. Such a container holds no rows, and hands each batch to its metrics."""

import difflib
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers.abstract import WrapperMetric

from .._pickles import by_public_name
from ..distributed.transport import world_size
from ..errors import warn
from .compat.stock_wrappers import HoldsExactMetrics
from .custom.states import exact_part
from .metric import ExactMetric
from .options import takes_any_keyword
from .rows import ROW_KEYWORDS

FOR_STOCK = "Import the metric from exactmetrics instead of torchmetrics, or wrap it in em.Exact."

# Attributes that a copy does not get.
_LOCK, _CHECKED, _REPORTED = _NOT_COPIED = "_container_lock", "_last_checked", "_reported_as_untracked"
_CHANGED_BY_UPDATE = ("_state", "_update_count", "_window", "_num_vals_seen")
_OTHER_NAMES = {"weight": "sample_weight", "weights": "sample_weight", "indices": "index"}


class Container(HoldsExactMetrics, Module):
    """A base of our subclasses of TorchMetrics' collection and wrappers. It comes before the stock class."""

    def _lock(self) -> threading.RLock:
        attributes = vars(self)
        return attributes.get(_LOCK) or attributes.setdefault(_LOCK, threading.RLock())

    @contextmanager
    def _one_batch(self) -> Iterator[None]:
        """Encloses one update, under a lock. If any metric refuses the batch, the exact metrics are rolled back."""
        with self._lock():
            before = [
                (attributes, {name: attributes[name] for name in _CHANGED_BY_UPDATE if name in attributes})
                for attributes in map(vars, _within(self))
            ]
            try:
                yield
            except BaseException:
                for attributes, saved in before:
                    attributes.pop("_state", None)  # a metric that has had no update uses its class's
                    attributes.update(saved)
                raise

    def _checked_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """The keywords to pass on. Warns of those that are misspelt, and of row keywords that a metric would miss."""
        names = [name for name, value in keywords.items() if value is not None]
        metrics = innermost_metrics(self)
        request = (*names, *map(id, metrics))
        if vars(self).get(_CHECKED, (None,))[0] != request:
            vars(self)[_CHECKED] = request, _dropped_row_keywords(self, names), _misspelt_keywords(self, names)
        _, dropped, misspelt = vars(self)[_CHECKED]
        for message in dropped:
            warn(message)
        for wrong, right in misspelt.items():
            warn(
                f"No metric in this {type(self).__name__} has an argument `{wrong}`, so it is dropped. "
                f"Did you mean `{right}`?",
                UserWarning,
            )
        reported = vars(self).get(_REPORTED, ())
        stock = [metric for metric in metrics if exact_part(metric) is None and id(metric) not in reported]
        if stock and world_size() > 1 and any(map(is_tracked, followers_within(self))):
            for name in {type(metric).__name__ for metric in stock}:
                warn(f"The {name} in this {type(self).__name__} is not tracked, so it counts padding. {FOR_STOCK}")
        return {name: value for name, value in keywords.items() if name not in misspelt}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _NOT_COPIED}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return by_public_name(self, super().__reduce_ex__(protocol))


class Wrapper(Container, WrapperMetric):
    """A container that is itself a metric."""

    _is_persistent = False

    def _step_value(self, value: Any) -> Any:
        """Notes the result of `forward`, which Lightning logs on a step, and returns it."""
        vars(self)["_forward_cache"] = value
        return value

    def persistent(self, mode: bool = False) -> None:
        """Whether `state_dict` holds the states of the metrics within."""
        super().persistent(mode)
        vars(self)["_is_persistent"] = mode
        for metric in held_metrics(self):
            metric.persistent(mode)

    def _stored(self) -> dict[str, Tensor]:
        """The wrapper's own entries in a state dict."""
        return {}

    def _restore(self, stored: dict[str, Tensor]) -> None:
        """Takes what `_stored` gave."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._is_persistent:
            destination.update({prefix + name: value for name, value in self._stored().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        names = list(self._stored())
        if names and all(prefix + name in state_dict for name in names):
            self._restore({name: state_dict.pop(prefix + name) for name in names})
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        """The keywords that a collection passes on: those that a metric within takes."""
        if not kwargs or not _passes_keywords_on(self):
            return super()._filter_kwargs(**kwargs)
        return {name: value for metric in held_metrics(self) for name, value in metric._filter_kwargs(**kwargs).items()}


def warn_of_untracked_member(collection: Module, name: str, member: Module) -> None:
    """Warns that `track` cannot follow this member. Our own collection then does not warn again in `update`."""
    warn(f"The collection's {name!r} is not tracked, so it counts padding. {FOR_STOCK}")
    if isinstance(collection, Container):
        vars(collection).setdefault(_REPORTED, set()).update(map(id, innermost_metrics(member)))


def held_metrics(holder: Module) -> Iterator[Metric]:
    """The outermost metrics within `holder`."""
    for child in holder.children():
        yield from [child] if isinstance(child, Metric) else held_metrics(child)


def innermost_metrics(holder: Module) -> list[Metric]:
    """The metrics that keep the states of `holder`, which may be one itself. It does not look into an `Exact`."""
    if isinstance(holder, Metric) and not isinstance(holder, (WrapperMetric, CompositionalMetric)):
        return [holder]
    return [inner for metric in held_metrics(holder) for inner in innermost_metrics(metric)]


def exact_within(holder: Module) -> list[ExactMetric]:
    return [metric for metric in innermost_metrics(holder) if isinstance(metric, ExactMetric)]


def followers_within(holder: Module) -> list[ExactMetric]:
    """What follows a tracked loop in `holder`: its exact metrics, and the recorder of each `exactmetrics.Metric`."""
    return [part for metric in innermost_metrics(holder) if (part := exact_part(metric)) is not None]


def _taken_keywords(holder: Module, names: Collection[str]) -> list[tuple[Metric, set[str]]]:
    """Each metric at which an update's keywords end up, with those of the `names` that it takes."""
    if isinstance(holder, Metric) and not _passes_keywords_on(holder):
        # With every row keyword present, an exact metric has no misspelt one to warn of.
        return [(holder, set(holder._filter_kwargs(**dict.fromkeys([*ROW_KEYWORDS, *names]))) & set(names))]
    return [entry for metric in held_metrics(holder) for entry in _taken_keywords(metric, names)]


def _dropped_row_keywords(holder: Module, names: Collection[str]) -> list[str]:
    """A warning for each row keyword that a stock metric in `holder` would not get."""
    found, has_exact = _taken_keywords(holder, names), bool(exact_within(holder))
    # Among stock metrics alone, a keyword that one of them has an argument for is meant for that one.
    for_all = [name for name in ROW_KEYWORDS if has_exact or not any(name in taken for _, taken in found)]
    return [
        f"The {type(metric).__name__} in this {type(holder).__name__} has no argument `{name}`, so its value takes no "
        f"account of it. {FOR_STOCK}"
        for metric, taken in found
        for name in for_all
        if name in names and name not in taken
    ]


def _misspelt_keywords(holder: Module, names: Collection[str]) -> dict[str, str]:
    """Each of the `names` that no metric takes, and that resembles an optional keyword, with that keyword."""
    found = _taken_keywords(holder, names)
    parameters = [each for metric, _ in found for each in metric._update_signature.parameters.values()]
    optional = sorted({each.name for each in parameters if each.default is not each.empty}.difference(names))
    misspelt = {}
    for name in sorted(set(names).difference(ROW_KEYWORDS, *(taken for _, taken in found))):
        if close := difflib.get_close_matches(_OTHER_NAMES.get(name, name), optional, 1, 0.8):
            misspelt[name] = close[0]
    return misspelt


def is_tracked(metric: ExactMetric) -> bool:
    return metric._cursor is not None and metric._cursor.draw is not None


def _passes_keywords_on(metric: Metric) -> bool:
    return isinstance(metric, (WrapperMetric, CompositionalMetric)) and takes_any_keyword(metric._update_signature)


def _within(holder: Module) -> Iterator[Module]:
    """The exact metrics and the containers in `holder`, itself included."""
    if isinstance(holder, (ExactMetric, Container)):
        yield holder
    if not isinstance(holder, ExactMetric):
        for child in holder._modules.values():
            yield from () if child is None else _within(child)

"""Several metrics that are updated and computed together."""

from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import Metric

from ._mirror import mirror
from .core.compat.adapter import STATE_KEY
from .core.compat.compute_groups import split_changed_groups
from .core.containers import Container

__all__ = ["MetricCollection"]

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
# Attributes of every stock metric that say nothing of what its `update` adds to the states.
_MACHINERY = {
    *vars(torch.nn.Module()),
    *("update", "compute", "_update_signature", "_defaults", "_persistent", "_reductions"),
    *("_computed", "_forward_cache", "_cache", "prefix", "postfix", "_from_collection"),
}


class MetricCollection(Container, torchmetrics.MetricCollection):
    """TorchMetrics' collection, with its arguments and keys, for exact metrics, stock metrics or both.

    Members share an update only if they keep the same statistics, whatever the first batch holds. A keyword that is
    misspelt, and a row keyword that a stock member cannot take, get a warning. Updates are safe from threads, and a
    batch that one member refuses changes no exact member.

    Examples:
        >>> import exactmetrics as em
        >>> errors = MetricCollection({"mae": em.MeanAbsoluteError(), "mse": em.MeanSquaredError()}, prefix="val/")
        >>> errors.update([1.0, 4.0], [1.0, 2.0], sample_weight=[3, 1])
        >>> {name: value.item() for name, value in errors.compute().items()}
        {'val/mae': 0.5, 'val/mse': 1.0}
    """

    def add_module(self, name: str, module: Any) -> None:
        """The names of a nested collection may hold a dot, as "tar@0.001" does, which torch would refuse."""
        if isinstance(name, str) and "." in name and getattr(module, "_collection", None):
            self._modules[name] = module
        else:
            super().add_module(name, module)

    def _load_from_state_dict(self, *args: Any) -> None:
        """torch ends a member's name at the first dot, and so takes the keys of such members for unexpected ones."""
        super()._load_from_state_dict(*args)
        _, prefix, _, _, _, unexpected, _ = args
        dotted = tuple(f"{prefix}{name}." for name in self._modules if "." in name)
        unexpected[:] = [key for key in unexpected if not key.startswith(dotted)]

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Adds a batch. Each member gets all positional arguments, and the keywords that it takes."""
        with self._one_batch():
            split_changed_groups(self)
            super().update(*args, **self._checked_keywords(kwargs))

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Accumulates like `update`, and returns each member's value for this batch."""
        with self._one_batch():
            return super().forward(*args, **self._checked_keywords(kwargs))

    def _compute_groups_create_state_ref(self, copy: bool = False) -> None:
        with self._lock():  # any access to a member comes here, and may do so in the middle of an update
            split_changed_groups(self)
            super()._compute_groups_create_state_ref(copy)

    @staticmethod
    def _equal_metric_states(metric1: Metric, metric2: Metric) -> bool:
        """TorchMetrics takes states that are close after one batch for equal. An exact state's name rules that out."""
        exact = all(name.startswith(STATE_KEY) for name in metric1._defaults)
        alike = exact or _update_alike(metric1, metric2)
        return alike and torchmetrics.MetricCollection._equal_metric_states(metric1, metric2)


def _update_alike(a: Metric, b: Metric) -> bool:
    """Whether two stock metrics run the same `update` with the same settings."""
    if type(a).update is not type(b).update or any(True for each in (a, b) for _ in each.children()):
        return False
    # A user's subclass may override a method that the shared `update` calls.
    if type(a) is not type(b) and not all(type(each).__module__.startswith("torchmetrics.") for each in (a, b)):
        return False
    names = (vars(a).keys() & vars(b).keys()) - _MACHINERY - a._defaults.keys()
    tensors = [{**each._parameters, **each._buffers} for each in (a, b)]
    return _equal(*tensors) and all(_equal(vars(a)[name], vars(b)[name]) for name in names)


def _equal(a: Any, b: Any) -> bool:
    """False where it cannot tell."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return a.device == b.device and torch.equal(a, b)
    if isinstance(a, dict):
        return _equal(list(a.items()), list(b.items()))
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(_equal, a, b))
    return isinstance(a, _PLAIN) and a == b


mirror(globals())

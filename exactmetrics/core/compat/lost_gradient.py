"""Warns when an aggregator's value, which has no gradient, goes into a loss.

`forward` cannot warn by itself: `self.train_loss(loss)` is correct, and passes a tensor that requires grad too.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._nested import map_leaves
from ..._uncompiled import uncompiled
from ...errors import warn

_MESSAGE = (
    "The value of a MeanMetric, SumMetric or other aggregator was combined with a tensor that requires grad, but it "
    "carries no gradient, where TorchMetrics' does. To use it in a loss, build the metric with differentiable=True. If "
    "it is meant as a constant, detach() it, or build the metric with differentiable=False."
)
# What these return would have no gradient in TorchMetrics either.
_DETACHING = frozenset(
    {
        *(Tensor.detach, torch.detach, Tensor.requires_grad_, vars(torch._C.TensorBase)["data"].__get__),
        *(getattr(torch, f"{name}_like") for name in ("zeros", "ones", "full", "empty", "rand", "randn")),
        *(getattr(Tensor, f"new_{name}") for name in ("zeros", "ones", "full", "empty", "tensor")),
        *torch.overrides.get_default_nowrap_functions(),
    }
)
_CASTS = frozenset([Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as])  # they read only the first's values


class WithoutGradient(Tensor):
    """A tensor that would have a gradient in TorchMetrics, as would what is computed from it.

    It prints, pickles and copies as a plain tensor.
    """

    @classmethod
    @uncompiled  # a compiled graph cannot take this class as an input
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():  # private, as in torch's own `Tensor.__torch_function__`
            result = function(*args, **(kwargs or {}))
            if function in _DETACHING or (function in _CASTS and type(args[0]) is not cls):
                return result
            changed = args[0] if function is Tensor.__setitem__ else result
            if type(changed) not in (Tensor, cls) or not torch.is_grad_enabled():
                return result
            if changed.requires_grad:
                if not any(type(each) is cls and each.requires_grad for each in args):
                    warn(_MESSAGE, UserWarning)
                return result
            return result if any(result is each for each in args) else marked(result)

    @uncompiled
    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.detach())

    @uncompiled
    def __format__(self, spec: str) -> str:
        return format(self.detach(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.detach())


def marked(value: Any) -> Any:
    def mark(leaf: Any) -> Any:
        return leaf.as_subclass(WithoutGradient) if type(leaf) is Tensor and leaf.is_floating_point() else leaf

    return map_leaves(mark, value)


class LostGradient:
    """Stands in for the `ForwardGradient` of an aggregator that was not asked for its gradient."""

    def note_update(self, *update: Any) -> None:
        pass

    def run_twin(self) -> None:
        pass

    def attach(self, value: Any) -> Any:
        return marked(value)

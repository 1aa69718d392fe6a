"""Gives the exact value of a batch the gradient that TorchMetrics' value has.

The stock twin runs on the same inputs, and its result is overwritten with ours. Where it does not match our metric,
the value gets a node that raises in `backward`. So a program that only logs the value runs, and none loses a gradient
silently.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric
from torchmetrics.aggregation import BaseAggregator

from ..._nested import Path, leaves, map_leaves
from ...errors import InputError, warn
from ..inputs import as_tensor
from ..masked_arrays import has_masked_entries
from ..rows import ROW_KEYWORDS
from .lost_gradient import LostGradient
from .twins import built_in_class, stock_class

# These were released with a `forward` that has no gradient, so they wait for `differentiable=True`. The other classes
# of that release have no differentiable twin.
_RELEASED_WITHOUT_GRADIENT = frozenset(
    {
        "Exact",
        "ExplainedVariance",
        "MeanAbsoluteError",
        "MeanAbsolutePercentageError",
        "MeanSquaredError",
        "PearsonCorrCoef",
        "Perplexity",
        "R2Score",
    }
)
# Stock classes whose `forward` has a gradient that people train on, although `is_differentiable` denies it.
_UNDECLARED = frozenset(
    {"CLIPScore", "ContinuousRankedProbabilityScore", "DiceScore", "GeneralizedDiceScore", "ProcrustesDisparity"}
)


class NoGradient(Exception):
    """The stock twin cannot supply the gradient for this batch. The message says why."""


class IsDifferentiable:
    """`is_differentiable`: whether `forward` carries a gradient. On a class, whether it does so by default."""

    def __get__(self, metric: Any, cls: type) -> bool:
        if metric is not None and metric._differentiable is not None:
            return metric._differentiable and (_declared(metric) is not False or _has_undeclared_gradient(cls))
        if built_in_class(cls).__name__ in _RELEASED_WITHOUT_GRADIENT:
            return False
        return has_stock_gradient(cls) or (metric is not None and bool(_declared(metric)))


def has_stock_gradient(cls: type) -> bool:
    """Whether TorchMetrics' class of this name is differentiable."""
    return bool(getattr(stock_class(cls), "is_differentiable", False)) or _has_undeclared_gradient(cls)


def _has_undeclared_gradient(cls: type) -> bool:
    return built_in_class(cls).__name__ in _UNDECLARED


@functools.lru_cache(maxsize=1024)
def _is_aggregator(cls: type) -> bool:
    """Stock aggregators have a gradient without declaring one. Most programs use them only to record a loss."""
    return issubclass(stock_class(cls) or object, BaseAggregator)


def _declared(metric: Any) -> bool | None:
    """The twin's `is_differentiable`. That of a collection or wrapper holds if it does for any metric within."""
    if "_twin_declares" not in vars(metric):
        within: list[Any]
        if (stock := stock_class(metric.__class__)) is not None:
            within = [stock]  # no twin is built, since its states can be large
        else:
            twin = metric._stock_twin()
            within = [] if twin is None else [each for each in twin.modules() if isinstance(each, Metric)]
        declared = {each.is_differentiable for each in within}
        metric._set(_twin_declares=True if True in declared else None if None in declared else False)
    return metric._twin_declares


def gradient_of_forward(
    metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> "ForwardGradient | LostGradient | None":
    """None if this call of `forward` carries no gradient. It warns if the user may be counting on one."""
    asked = metric._differentiable
    if asked is False or not torch.is_grad_enabled():
        return None
    if not (asked or _declared(metric) or _has_undeclared_gradient(type(metric))):
        return LostGradient() if _is_aggregator(metric.__class__) and requiring_grad(*args, *kwargs.values()) else None
    if not (sources := requiring_grad(*args, *kwargs.values())):
        return None
    if asked or built_in_class(metric.__class__).__name__ not in _RELEASED_WITHOUT_GRADIENT:
        return ForwardGradient(metric, sources)
    if not metric._warned_of_gradient:
        warn(
            f"{metric._known_as()}: an input requires grad, but the result carries no gradient, where TorchMetrics' "
            "does. To use it in a loss, build the metric with differentiable=True. If it is only reported, "
            "differentiable=False ends this warning.",
            UserWarning,
        )
        metric._set(_warned_of_gradient=True)
    return None


def requiring_grad(*inputs: Any) -> list[Tensor]:
    """The tensors that require grad, also those within lists and dicts."""
    found = []
    for value in inputs:
        if not isinstance(value, Tensor):
            within = (leaf for _, leaf in leaves(value, _holds_no_tensors))
            found += [leaf for leaf in within if isinstance(leaf, Tensor) and leaf.requires_grad]
        elif value.requires_grad:
            found.append(value)
    return found


def _holds_no_tensors(container: Any) -> bool:
    return isinstance(container, (list, tuple)) and bool(container) and isinstance(container[0], (str, numbers.Number))


class Gradient:
    """The gradient of one batch's value: `find` it, then `attach` it.

    Args:
        name: the metric or function, for messages.
        sources: the inputs that require grad.
    """

    def __init__(self, name: str, sources: list[Tensor]) -> None:
        self._name, self._sources = name, sources
        self._stock: dict[Path, Any] = {}
        self._failure: str | None = None

    def find(self, stock_value: Callable[[], Any]) -> None:
        try:
            self._stock = dict(leaves(stock_value()))
        except NoGradient as reason:
            self._failure = str(reason)
        except Exception as error:
            self._failure = f"TorchMetrics fails on this batch ({type(error).__name__}: {error})"

    def attach(self, value: Any) -> Any:
        """`value` with the same bits, and the graph of the stock value."""
        paths = (path for path, _ in leaves(value))
        return map_leaves(lambda leaf: self._attached(leaf, next(paths)), value)

    def _attached(self, exact: Any, path: Path) -> Any:
        if not isinstance(exact, Tensor) or not exact.is_floating_point():
            return exact
        stock = self._stock.get(path)
        if self._failure is None and path in self._stock and not getattr(stock, "requires_grad", False):
            return exact
        if stock is None or stock.numel() != exact.numel():
            message = (
                f"{self._name} has no gradient for this batch, because "
                f"{self._failure or 'the result of TorchMetrics has another shape'}. Write this term of the loss with "
                "torch's own operations, or detach() the value if it is not meant to be trained on."
            )
            return _FailsInBackward.apply(exact, message, *self._sources)
        # Not `exact + (stock - stock.detach())`, which is NaN for an infinite value. A copy's backward reads no values.
        carrier = stock.reshape(exact.shape).to(exact, copy=True)
        carrier.detach().copy_(exact)
        return carrier

    def as_stock_takes(self, inputs: Mapping[str, Any], signature: inspect.Signature) -> dict[str, Any]:
        """The inputs by name, with a tensor of their own wherever `signature` asks for a tensor."""
        wanted = {name for name, each in signature.parameters.items() if each.annotation is Tensor}
        return {name: self._converted(value, name, name in wanted) for name, value in inputs.items()}

    def _converted(self, value: Any, name: str, to_tensor: bool) -> Any:
        if has_masked_entries(value):
            raise NoGradient(f"`{name}` is a masked array, which TorchMetrics does not take")
        if isinstance(value, Tensor):  # some stock metrics need contiguous inputs, and some write to them
            return value.clone(memory_format=torch.contiguous_format)
        if to_tensor and isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
            return torch.stack(list(value))
        if to_tensor or isinstance(value, np.ndarray):
            return as_tensor(value, name).to(self._sources[0].device, copy=True)
        return value


class ForwardGradient(Gradient):
    """The gradient of one `forward`.

    The twin gets what reaches our own class's `update`, and the gradient is attached in our own `compute`. So it is
    also right for a subclass that wraps either of them.
    """

    def __init__(self, metric: Any, sources: list[Tensor]) -> None:
        super().__init__(metric._known_as(), sources)
        self._metric, self._built_in = metric, built_in_class(metric.__class__)
        self._updates: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def note_update(self, update: Callable[..., None], args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if update is self._built_in.update.__wrapped__:
            self._updates.append((args, {name: value for name, value in keywords.items() if value is not None}))

    def run_twin(self) -> None:
        self.find(self._twin_value)

    def _twin_value(self) -> Any:
        if (twin := self._metric._stock_twin()) is None:
            raise NoGradient("TorchMetrics has no such metric")
        if overridden := self._overridden_hooks():
            raise NoGradient(f"its own {overridden[0]}() makes it differ from the metric of TorchMetrics")
        if len(self._updates) != 1:
            raise NoGradient(f"the batch did not reach {self._built_in.__name__}.update in one piece")
        if next(twin.parameters(), None) is None:  # a network is shared with our metric, and must stay where it is
            twin.to(self._sources[0].device)
        args, keywords = self._twin_arguments(twin, *self._updates[0])
        return twin(*args, **keywords)

    def _overridden_hooks(self) -> list[str]:
        """The methods of ours, beyond the interface of TorchMetrics, that a user's subclass replaces."""
        added = (base for base in type(self._metric).__mro__ if base not in self._built_in.__mro__)
        names = (name for base in added for name in vars(base) if not hasattr(Metric, name))
        return [name for name in names if callable(getattr(self._built_in, name, None))]

    def _twin_arguments(self, twin: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        signature = inspect.signature(twin.update)
        named = _named_inputs(twin)
        if "sample_weight" in keywords and "sample_weight" not in named:
            raise NoGradient("TorchMetrics does not take `sample_weight`")
        keywords = {name: value for name, value in keywords.items() if name in named or name not in ROW_KEYWORDS}
        positional = [name for name, each in signature.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        if len(args) > len(positional):  # a collection or wrapper, which only passes them on
            args = tuple(self._converted(value, "an input", False) for value in args)
            return args, self.as_stock_takes(keywords, signature)
        inputs = self.as_stock_takes({**dict(zip(positional, args, strict=False)), **keywords}, signature)
        return (), self._metric._stock_inputs(inputs)


def _named_inputs(twin: Module) -> set[str]:
    metrics = (each for each in twin.modules() if isinstance(each, Metric))
    return {name for each in metrics for name in inspect.signature(each.update).parameters}


class _FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, message: str, *sources: Tensor) -> Tensor:
        ctx.message = message
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise InputError(ctx.message)


def detached(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, value)

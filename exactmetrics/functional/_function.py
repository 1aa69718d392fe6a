"""Makes a function with the signature of a TorchMetrics function out of one of our metric classes."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._uncompiled import uncompiled
from ..core import ExactMetric
from ..core.compat.delivery import delivered
from ..core.compat.gradients import Gradient, has_stock_gradient, requiring_grad
from ..core.inputs import as_tensor
from ..core.options import no_argument, one_of
from ..core.rows import update_listener
from ..core.state import config
from ..detection import MeanAveragePrecision
from ..errors import InputError, warn
from ..text._shared.base import TextMetric
from ._differences import as_function_returns, for_class, input_names
from ._tracing import in_our_dtypes, is_traced

_HASHED_BY_VALUE = frozenset([bool, int, float, str, type(None)])


def function_of(cls: Any, stock: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    """The value of a new `cls` on one batch. `cls` may be a class that picks a variant by `task`."""
    names = list(signature.parameters)
    defaults = {name: each.default for name, each in signature.parameters.items() if each.default is not each.empty}

    def function(*args: Any, **kwargs: Any) -> Any:
        if is_traced((*args, *kwargs.values())):
            unset = {name: defaults[name] for name in names[len(args) :] if name in defaults}
            return in_our_dtypes(stock(*args, **{**unset, **kwargs}))
        return exact(*args, **kwargs)

    @uncompiled
    def exact(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        arguments = defaults | given
        if len(given) != len(args) + len(kwargs) or arguments.keys() != signature.parameters.keys():
            _refuse_call(stock.__name__, signature, args, kwargs)
        variant = _variant(cls, arguments["task"]) if hasattr(cls, "variants") else cls
        inputs = {name: arguments.pop(name) for name in input_names(variant) if name in arguments}
        return _evaluate(cls, variant, stock, inputs, arguments)

    summary = (inspect.getdoc(cls) or "").partition("\n\n")[0]
    function.__name__ = function.__qualname__ = stock.__name__
    function.__annotations__ = dict(stock.__annotations__)
    function.__signature__ = signature  # type: ignore[attr-defined]
    function.__doc__ = (
        f"`{cls.__name__}` of these inputs alone, in this process.\n\n{summary}\n\n"
        f"It takes the arguments of TorchMetrics' `{stock.__name__}`, and has its gradient if it is differentiable. "
        "Results are float64, and counts int64."
    )
    return function


def _refuse_call(name: str, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        unknown = [keyword for keyword in kwargs if keyword not in signature.parameters]
        reason = no_argument(name, unknown[0], list(signature.parameters)) if unknown else f"{name}() {error}"
        raise TypeError(str(reason)) from None


def _variant(wrapper: Any, task: Any) -> Any:
    variants = {variant.task: variant for variant in wrapper.variants}
    task = getattr(task, "value", task)  # TorchMetrics has an enum for it
    return variants[one_of(task.lower() if isinstance(task, str) else task, list(variants), "task")]


def _evaluate(
    cls: type, variant: type[ExactMetric], stock: Callable[..., Any], inputs: dict[str, Any], options: dict[str, Any]
) -> Any:
    of_texts = issubclass(variant, TextMetric)
    takes_lists = of_texts or variant is MeanAveragePrecision
    converted = inputs if takes_lists else {name: _tensor_or_masked(value, name) for name, value in inputs.items()}
    first = next(iter(converted.values()))
    device = first.device if isinstance(first, Tensor) else torch.device("cpu")
    tensors, taken = for_class(variant, converted, options)
    if _HASHED_BY_VALUE.issuperset(map(type, taken.values())):
        metric = _shared_metric(cls, device, **taken)
    else:
        metric = _new_metric(cls, device, **taken)

    listening = update_listener.set(None)
    try:
        value, warnings = metric._value_alone(*tensors)
    except InputError as error:
        error.args = (_with_advice(str(error), variant, options),)
        raise
    finally:
        update_listener.reset(listening)
    for message, category in warnings.items():
        warn(_with_advice(message, variant, options), category)
    if value is None:
        empty = stock([], [], **options) if of_texts else _without_rows(stock, inputs, options)
        return delivered(empty, device, squeeze=False)
    value = as_function_returns(variant, value, getattr(first, "shape", ()), options, device)

    if has_stock_gradient(variant) and torch.is_grad_enabled() and (sources := requiring_grad(*inputs.values())):
        gradient = Gradient(stock.__name__, sources)
        signature = inspect.signature(stock)
        gradient.find(lambda: stock(**metric._stock_inputs(gradient.as_stock_takes(inputs, signature)), **options))
        return gradient.attach(value)
    return value


def _tensor_or_masked(value: Any, name: str) -> Any:
    """A masked array stays one, since some metrics honour its mask."""
    return value if type(value) is Tensor or hasattr(value, "mask") else as_tensor(value, name)


def _without_rows(stock: Callable[..., Any], inputs: dict[str, Any], options: dict[str, Any]) -> Any:
    """TorchMetrics' own result for empty inputs."""
    empty = {name: each if isinstance(each, Tensor) else as_tensor(each, name) for name, each in inputs.items()}
    try:
        return stock(**empty, **options)
    except (IndexError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{stock.__name__} has no value for inputs without rows. Skip the call for an empty batch, or use the "
            "metric's class, whose update takes one."
        ) from error


def _new_metric(cls: type, device: torch.device, /, **arguments: Any) -> Any:
    return cls(**arguments).to(device)


# Building a metric takes longer than a small batch does. One that is shared holds no rows between calls.
_shared_metric = functools.lru_cache(maxsize=256, typed=True)(_new_metric)


def _with_advice(message: str, cls: type[ExactMetric], options: dict[str, Any]) -> str:
    """The class's warning or error, with a note if it advises an argument that the function lacks."""
    of_class = {*config.parameters(cls), *inspect.signature(cls.update).parameters}
    lacking = [name for name in re.findall(r"(\w+)=", message) if name in of_class and name not in options]
    if not lacking:
        return message
    return f"{message} Only the class takes `{lacking[0]}`: call {cls.__name__}(...)(preds, target) instead."

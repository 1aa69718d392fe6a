"""Matches the arguments of a call with the parameters of a wrapped metric's `update`."""

import inspect
from typing import Any

from torchmetrics import Metric

from ...core import ExactMetric
from ...core.inputs import as_tensor
from ...core.options import takes_any_keyword
from ...errors import InputError
from .isolation import metrics_in


def signature_of(metric: Any) -> inspect.Signature:
    return metric._update_signature if isinstance(metric, Metric) else inspect.signature(metric.update)


def by_name(metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    """The arguments by name, however they were passed; by position where the metric gives them no name."""
    signature = signature_of(metric)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters)
        raise InputError(f"{type(metric).__name__}.update takes ({takes}): {error}.") from None
    arguments: dict[Any, Any] = {}
    for name, value in bound.arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments = dict(enumerate(args))
        elif parameter.kind is parameter.VAR_KEYWORD:
            arguments.update(value)
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            arguments[len(arguments)] = value
        else:
            arguments[name] = as_tensor(value, name) if _stands_for_tensor(value, parameter) else value
    return {name: value for name, value in arguments.items() if value is not None or not _omissible(name, signature)}


def has_own_use(metric: Any, keyword: str) -> bool:
    """Whether the metric has an argument of its own with the name of this row keyword."""
    if keyword == "owner":
        return keyword in signature_of(metric).parameters
    return any(_takes_keyword(each, keyword) for each in metrics_in(metric) if not isinstance(each, ExactMetric))


def _takes_keyword(metric: Metric, keyword: str) -> bool:
    """Whether `update` takes this keyword. A wrapper's **kwargs do not count, since it only passes them on."""
    signature = metric._update_signature
    return keyword in signature.parameters or (takes_any_keyword(signature) and len(metrics_in(metric)) == 1)


def _stands_for_tensor(value: Any, parameter: inspect.Parameter) -> bool:
    """Whether this is a list where the metric asks for a tensor."""
    if not isinstance(value, (list, tuple)):
        return False
    wanted = str(parameter.annotation).lower()
    return "tensor" in wanted and not any(word in wanted for word in ("list", "sequence", "tuple", "dict", "iterable"))


def _omissible(name: Any, signature: inspect.Signature) -> bool:
    return name in signature.parameters and signature.parameters[name].default is None

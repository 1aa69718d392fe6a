"""Checks of a metric's options, such as `average` or `num_outputs`, and of the names of its keywords."""

import difflib
import inspect
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import InputError


def one_of(value: Any, options: Sequence[Any], name: str) -> Any:
    """Returns `value` if it is among the `options`."""
    if not any(value is option or (isinstance(value, str) and value == option) for option in options):
        raise InputError(f"`{name}` must be one of {list(options)}, got {value!r}.{suggestion(value, options)}")
    return value


def whole_number(value: Any, name: str, minimum: int = 1) -> int:
    """Returns `value` as an int, if it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"`{name}` must be a whole number from {minimum} up, got {value!r}.")
    return int(value)


def positive_number(value: Any, name: str, or_zero: bool = False) -> float:
    """Returns `value` as a float, if it is finite and above zero."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and 0 <= float(value) < float("inf") and (or_zero or value)):
        raise InputError(f"`{name}` must be a finite number {'from 0 up' if or_zero else 'above 0'}, got {value!r}.")
    return float(value)


def suggestion(word: Any, options: Iterable[Any]) -> str:
    """A sentence that offers the nearest right spelling, if there is one."""
    close = difflib.get_close_matches(str(word).lower(), [o for o in options if isinstance(o, str)], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


class _ArgumentError(InputError, TypeError):
    """Callers may catch the TypeError that Python raises for an unknown keyword, and TorchMetrics for some flags."""


def flag(value: Any, name: str) -> bool:
    """Returns `value` if it is True or False."""
    if not isinstance(value, bool):
        raise _ArgumentError(f"`{name}` must be True or False, got {value!r}.")
    return value


def takes_any_keyword(signature: inspect.Signature) -> bool:
    """Whether the signature has **kwargs."""
    return any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())


def no_argument(callee: str, name: str, known: Sequence[str]) -> InputError:
    """The error for an unknown keyword, with the closest of the `known` ones."""
    last_word = name.rpartition("_")[2]  # the k of top_k, which is too short to look alike
    hint = suggestion(name, known) or (suggestion(last_word, known) if last_word in known else "")
    return _ArgumentError(f"{callee} has no argument `{name}`.{hint}")

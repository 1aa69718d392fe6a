"""The row keywords, which every metric's `update` takes, and what the base class does around each `update`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from .compat.eager import without_compile_or_autocast
from .inputs import no_argument


class RowKeywords(TypedDict, total=False):
    """The keywords of `update` that say which samples its rows are.

    Attributes:
        index: each sample's id, an integer or a string; an id counts once. Not needed under `track`.
        part: an integer or string that tells apart several updates with the same ids.
    """

    index: Any
    part: Any


ROW_KEYWORDS = tuple(RowKeywords.__annotations__)


def pop_row_keywords(keywords: dict[str, Any]) -> Any:
    """Removes the row keywords from those of an `update` that takes any keyword, and returns them."""
    return {name: keywords.pop(name) for name in ROW_KEYWORDS if name in keywords}


def managed(update: Callable[..., None]) -> Callable[..., None]:
    """Wraps a class's `update`: one thread at a time, all of a batch or none of it, and with every row keyword.

    A row keyword that `update` cannot take waits in the metric until `accumulate` picks it up.
    """
    own = inspect.signature(update)
    signature = _with_row_keywords(own)
    variadic = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.parameters.values())
    withheld = () if variadic else tuple(name for name in ROW_KEYWORDS if name not in own.parameters)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    known = None if takes_any else frozenset(signature.parameters)
    # These may also be passed by position, so a waiting value must not be added to the call.
    positional = [name for name, each in own.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]

    def call(metric: Any, /, *args: Any, **keywords: Any) -> None:
        attributes = metric.__dict__
        with attributes["_lock"]:
            outer, before = attributes["_waiting_rows"], metric._state  # `outer` is None unless called by an update
            waiting = _NONE
            if keywords or outer:
                if known is not None and not known.issuperset(keywords):
                    unknown = next(name for name in keywords if name not in known)
                    raise no_argument(f"{type(metric).__name__}.update", unknown, list(signature.parameters)[1:])
                for name, value in (outer or _NONE).items():
                    if keywords.get(name) is None and name not in positional:
                        keywords[name] = value
                waiting = {name: keywords.pop(name) for name in withheld if name in keywords}
            attributes["_waiting_rows"] = waiting
            try:
                update(metric, *args, **keywords)
            except BaseException:
                attributes["_state"] = before
                raise
            finally:
                attributes["_waiting_rows"] = outer
            if outer is None:
                attributes["_update_count"] += 1
                attributes["_derived"] = None

    wrapper: Any = functools.wraps(update)(without_compile_or_autocast(call))
    wrapper.__signature__ = signature
    return wrapper


_NONE: Mapping[str, Any] = {}


def _with_row_keywords(signature: inspect.Signature) -> inspect.Signature:
    """The signature that users see: the row keywords by name, in place of `**rows: Unpack[RowKeywords]`."""
    parameters = [each for each in signature.parameters.values() if RowKeywords.__name__ not in str(each.annotation)]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Any)
        for name in ROW_KEYWORDS
        if name not in signature.parameters
    ]
    return signature.replace(parameters=sorted([*parameters, *added], key=lambda each: each.kind))

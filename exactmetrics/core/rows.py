"""The row keywords, which every metric's `update` takes, and what the base class does around each `update`."""

import functools
import inspect
from collections.abc import Callable, Container, Mapping
from contextvars import ContextVar
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from ..distributed.meshes import any_dtensor, tracked_rows
from ..errors import warn
from ..kernels.dispatch import can_read
from .checks import Postponed, postponed
from .compat.eager import without_compile_or_autocast
from .inputs import RaggedInput
from .merged_rows import computing, gets_merged_rows, taking_merged_rows
from .options import no_argument, takes_any_keyword
from .ragged import update_by_entry
from .state.annotations import ANNOTATIONS


class RowKeywords(TypedDict, total=False):
    """The keywords of `update` that say which samples its rows are, and how they count.

    Attributes:
        index: each sample's id: an integer, string, bytes, UUID or tuple of them. An id counts once.
            Not needed under `track`.
        part: an integer or string that tells apart several updates with the same ids.
        owner: for each row, the position of its sample in the tracked batch, or in `index`. For updates that do not
            have one row for each sample: graph nodes, packed tokens, several generations, filtered or sorted rows.
        sample_weight: each sample's weight, from 0 up. A whole number counts a sample that often, and 0 leaves it out.
        slices: by name, each sample's key (an integer, bool or string), for `by_slice`.
        cluster: each sample's cluster, such as its patient. `interval` and `compare` resample whole clusters.
    """

    index: Any
    part: Any
    owner: Any
    sample_weight: Any
    slices: Any
    cluster: Any


ROW_KEYWORDS = tuple(RowKeywords.__annotations__)

# Called as `listener(metric, args, keywords)` before every update. The Lightning callback sets it during a batch.
update_listener: ContextVar[Callable[..., None] | None] = ContextVar("update_listener", default=None)


def pop_row_keywords(keywords: dict[str, Any], but: Container[str] = ()) -> Any:
    """Removes the row keywords from those of an `update` that takes any keyword, and returns them."""
    return {name: keywords.pop(name) for name in ROW_KEYWORDS if name in keywords and name not in but}


def given_row_keywords(waiting: Mapping[str, Any] | None, passed: Mapping[str, Any]) -> Any:
    """Those that are not None, of the keywords `passed` to `accumulate` and of those `waiting` for it."""
    given = {}
    for name, value in (*waiting.items(), *passed.items()) if waiting else passed.items():
        if name not in ROW_KEYWORDS:
            raise no_argument("accumulate", name, ["preds", "target", "facts", *ROW_KEYWORDS])
        if value is not None:
            given[name] = value
    return given


def has_weight(metric: Any, rows: RowKeywords, size: int) -> np.ndarray:
    """For each of an update's `size` rows, whether its weight is above 0. Without `sample_weight=`, all are."""
    return metric._blanked(rows, torch.ones(size, dtype=torch.bool, device="cpu"))[0].numpy()


def managed(update: Callable[..., None]) -> Callable[..., None]:
    """Wraps a class's `update`, so that it runs under a lock, is undone if it fails, and takes every row keyword.

    A row keyword that `update` cannot take waits in the metric until `accumulate` picks it up. One that goes into
    an `update`'s **kwargs is *unclaimed* until it reaches `accumulate`, or an `update` that has its own use for it.
    """
    own = inspect.signature(update)
    signature = with_row_keywords(own)
    withheld = () if takes_any_keyword(own) else tuple(name for name in ROW_KEYWORDS if name not in own.parameters)
    takes_any = takes_any_keyword(signature)
    known = None if takes_any else frozenset(signature.parameters)
    # These may also be passed by position, so a waiting value must not be added to the call.
    positional = [name for name, each in own.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    first_name = "".join(positional[1:2])
    claims = _own_uses(update, own)

    def call(metric: Any, /, *args: Any, **keywords: Any) -> None:
        attributes = metric.__dict__
        with attributes["_exact_lock"]:
            outer = attributes["_waiting_rows"]  # None unless called by another update
            if outer is None and (listener := update_listener.get()) is not None:
                listener(metric, args, keywords)
            before = metric._state
            waiting = _NONE
            if keywords or outer:
                if known is not None and not known.issuperset(keywords):
                    unknown = next(name for name in keywords if name not in known)
                    raise no_argument(f"{type(metric).__name__}.update", unknown, list(signature.parameters)[1:])
                for name, value in outer.items() if outer else ():
                    if keywords.get(name) is None and name not in positional:
                        keywords[name] = value
                if takes_any and outer is None:
                    attributes["_unclaimed"] = {name for name in ANNOTATIONS if keywords.get(name) is not None}
                if claims:
                    attributes["_unclaimed"] -= claims
                if withheld:
                    waiting = {name: keywords.pop(name) for name in withheld if name in keywords}
            if metric._forward_gradient is not None:
                metric._forward_gradient.note_update(update, args, {**keywords, **waiting})
            if metric._cursor is not None and outer is None and any_dtensor(*args, *keywords.values()):
                args, keywords, waiting = _tracked_dtensors(metric, args, keywords, waiting)
            attributes["_waiting_rows"] = waiting
            first = args[0] if args else keywords.get(first_name)
            on_host = type(first) is Tensor and can_read(first)
            checks = token = None
            # On the host only deferred checks wait. An update within another metric's must not join that one's checks.
            if outer is None and (not on_host or attributes.get("validate_args") == "deferred" or postponed.get()):
                token = postponed.set(checks := Postponed(metric._survives_bad_values))
            try:
                try:
                    update(metric, *args, **keywords)
                except RaggedInput as ragged:
                    if outer is not None:
                        raise
                    attributes["_state"] = before
                    attributes["_waiting_rows"], given = _NONE, {**keywords, **waiting}
                    update_by_entry(metric, call, args, given, pop_row_keywords(given), ragged.entries)
                if checks is not None and checks.waiting:
                    checks.refuse_unread()
                if takes_any and keywords and outer is None and attributes["_state"] is not before:
                    _warn_of_unclaimed(metric)
            except BaseException:
                attributes["_state"] = before
                raise
            finally:
                attributes["_waiting_rows"] = outer
                if token is not None:
                    postponed.reset(token)
            if outer is None:
                attributes["_update_count"] += 1
                attributes["_last_derived"] = None
                if not on_host and type(first) is Tensor and metric._input_device is None:
                    metric._note_input_device(first, had_rows=before.mode is not None)

    def call_with_any_rows(metric: Any, /, *args: Any, **keywords: Any) -> None:
        if computing.get() is None or not gets_merged_rows(metric):
            return call(metric, *args, **keywords)
        with metric._exact_lock, taking_merged_rows(metric):
            return call(metric, *args, **keywords)

    wrapper: Any = functools.wraps(update)(without_compile_or_autocast(call_with_any_rows))
    wrapper.__signature__ = signature
    return wrapper


_NONE: Mapping[str, Any] = {}


def _own_uses(update: Callable[..., None], signature: inspect.Signature) -> set[str]:
    """Which of `ANNOTATIONS` an `update` names, as a parameter or as a key. `Collect` and `Exact` handle all three."""
    if str(getattr(inspect.unwrap(update), "__module__", "")).startswith("exactmetrics.wrappers"):
        return set(ANNOTATIONS)
    return {name for name in ANNOTATIONS if name in signature.parameters or name in constants_in(update)}


def constants_in(function: Callable[..., Any]) -> tuple[Any, ...]:
    """The literals in a function's code, such as the "owner" of `kwargs["owner"]`."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_consts", ())


def _warn_of_unclaimed(metric: Any) -> None:
    for name in sorted(metric._unclaimed):
        warn(
            f"{type(metric).__name__}.update took `{name}` into its **kwargs, and did not pass it on, so it has no "
            "effect. Pass **kwargs to accumulate() or super().update(), or leave them out of the signature."
        )


def _tracked_dtensors(metric: Any, args: tuple[Any, ...], keywords: dict[str, Any], waiting: Mapping[str, Any]) -> Any:
    """The arguments, with this rank's rows in place of each DTensor that holds a tracked batch from every rank."""
    if keywords.get("index", waiting.get("index")) is not None or (samples := metric._tracked_samples()) is None:
        return args, keywords, waiting
    named = ({name: tracked_rows(value, samples) for name, value in each.items()} for each in (keywords, waiting))
    return tuple(tracked_rows(value, samples) for value in args), *named


def with_row_keywords(signature: inspect.Signature) -> inspect.Signature:
    """The signature that users see: the row keywords by name, in place of `**rows: Unpack[RowKeywords]`."""
    parameters = [each for each in signature.parameters.values() if RowKeywords.__name__ not in str(each.annotation)]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Any)
        for name in ROW_KEYWORDS
        if name not in signature.parameters
    ]
    return signature.replace(parameters=sorted([*parameters, *added], key=lambda each: each.kind))

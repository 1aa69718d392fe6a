"""What a rank sends to the others when a user's `Metric` is computed, and how it travels."""

import functools
import pickle
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._nested import leaves, map_leaves
from ...distributed import Peers
from ...errors import InputError
from ...kernels.dispatch import is_host
from ..state import config
from . import ordering
from .recorder import Recorder, spelt
from .states import attributes_of, states_of

_PICKLED = "pickled by exactmetrics"  # the one key of a dict that stands for an object which the codec cannot send


class Share(NamedTuple):
    """What one rank sends. A replica sends none, and nor does a rank without rows."""

    states: dict[str, Any]  # by path
    on_host: list[str]  # those whose tensors are on the CPU
    layouts: dict[str, Any]  # see `ordering.layout`
    updates: dict[str, int]  # of each stock part
    settings: dict[str, Any]  # the attributes that only the first update set
    findings: dict[str, list[str]]  # by kind, the states, attributes or arguments that are in doubt


def share_of(parts: dict[str, Any], recorder: Recorder | None, partly_replica: bool) -> Share:
    states = states_of(parts)
    values = {path: held.value for path, held in states.items()}
    on_host = [path for path, value in values.items() if _device_of(value) is None]
    share = Share(values, on_host, {}, {prefix: part.update_count for prefix, part in parts.items()}, {}, {})
    if recorder is None:
        return share
    history, changes = recorder.history, recorder.history.changes
    share.layouts.update(
        {path: ordering.layout(path, values[path], history.updates) for path in ordering.lengths(states)}
    )
    attributes = {prefix + name: value for prefix, part in parts.items() for name, value in attributes_of(part).items()}
    # After a single update, a number that it has changed may be a total as well as a setting.
    totals = {path for path, had_value in changes.first_set.items() if had_value and changes.updates == 1}
    accumulating = (changes.accumulating | totals) & attributes.keys()
    settings = (changes.first_set.keys() & attributes.keys()) - accumulating
    share.settings.update({path: attributes[path] for path in settings if _is_setting(attributes[path])})
    share.findings.update(
        settings=[f"{path} {config.describe(attributes[path])}" for path in sorted(settings)],
        accumulating=sorted(accumulating),
        foreign=sorted(changes.foreign),
        fractional=changes.fractional(),
        beside_padding=sorted(spelt(path, parts[""]) for path in history.beside_padding),
        cut_in_doubt=sorted(spelt(path, parts[""]) for path in history.settings.cut_in_doubt),
        arguments=[f"{digest} {spelt(path, parts[''])}" for path, digest in history.settings.digests().items()],
        not_by_row=sorted(spelt(path, parts[""]) for path in history.not_by_row()),
        partly_replica=[""] * partly_replica,
        repeats=[""] * history.repeats,
        restarted=[path for path, held in states.items() if history.merges_batches and held.is_sum_from_nonzero],
    )
    return share


def _is_setting(value: Any) -> bool:
    """Whether another rank could take this value over as it is."""
    kinds = (type(None), str, Number, torch.dtype)
    return all(isinstance(leaf, kinds) for _, leaf in leaves(value))


def _device_of(value: Any) -> torch.device | None:
    """The accelerator that holds a state, if any."""
    first = value[:1] if isinstance(value, list) else value
    return next(
        (leaf.device for _, leaf in leaves(first) if isinstance(leaf, Tensor) and not is_host(leaf.device)), None
    )


def gathered(share: Share | None, parts: dict[str, Any], peers: Peers) -> list[Share]:
    """Collective. The shares of the ranks that have one, on this rank's devices."""
    packed = None
    if share is not None:
        packed = list(share._replace(states=_packed(share.states), settings=_packed(share.settings)))
    shares = [Share(*fields) for fields in peers.gather(packed) if fields is not None]
    own = states_of(parts)
    for each in shares:
        for path, value in each.states.items():
            on_host = all(path in other.on_host for other in shares)
            device = "cpu" if on_host else (path in own and _device_of(own[path].value)) or parts[""].device
            each.states[path] = _unpacked(value, device)
        each.settings.update({path: _unpacked(value, "cpu") for path, value in each.settings.items()})
    return shares


def _packed(values: dict[str, Any]) -> dict[str, Any]:
    """Plain data stays as it is. Any other object is pickled, so that it arrives with its own type."""

    def pack(path: str, leaf: Any) -> Any:
        if type(leaf) in (type(None), str, bool, int, float) or (
            type(leaf) is np.ndarray and leaf.dtype.kind in "biufcU"
        ):
            return leaf
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided:
            return leaf
        try:
            return {_PICKLED: pickle.dumps(leaf)}
        except Exception as error:
            raise InputError(
                f"The state `{path}` holds a {type(leaf).__name__}, which cannot be sent to the other ranks ({error}). "
                "Keep tensors, arrays, numbers or strings in it, in lists, tuples or dicts."
            ) from error

    def is_special(container: Any) -> bool:
        return type(container) not in (list, tuple, dict)

    return {path: map_leaves(functools.partial(pack, path), value, is_special) for path, value in values.items()}


def _unpacked(value: Any, device: Any) -> Any:
    def unpack(leaf: Any) -> Any:
        if isinstance(leaf, dict):
            return pickle.loads(leaf[_PICKLED])
        return leaf.to(device) if isinstance(leaf, Tensor) else leaf

    return map_leaves(unpack, value, lambda container: isinstance(container, dict) and _PICKLED in container)


def state_tensor(path: str, value: Any) -> Tensor:
    if not isinstance(value, (Tensor, np.ndarray, np.generic, Number)):
        raise InputError(f"The state `{path}` has become a {type(value).__name__}; expected a tensor or a list.")
    return value if isinstance(value, Tensor) else torch.as_tensor(np.asarray(value))

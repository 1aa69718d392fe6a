"""The stored form of a state, shared by snapshots, state dicts and pickles.

Version 1 is one row of bytes: the SHA-256 of the rest, then `codec.encode` of a dict with the version, the
metric's name and configuration, and the shares. Every later release opens it; tests/fixtures holds one of each.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...distributed import Peers, codec
from ...errors import InputError
from ..identity.cursor import Pass, Source
from ..identity.reconcile import Ledger
from . import columns
from .state import State, Stream, StreamState
from .totalling import Spec

FORMAT = "exactmetrics"
VERSION = 1
_SEAL = 32
_PLAIN = ("mode", "stream", "rows", "padding", "checksum", "evidence", "totals", "restored")


def dump(state: State, metric: str, config: dict[str, str], holder: int = 0) -> Tensor:
    """`holder` keeps apart the states of two ranks that happen to be equal."""
    body = codec.encode(
        {
            "version": VERSION,
            "metric": metric,
            "config": config,
            "holder": holder,
            "mode": state.mode,
            "specs": state.specs,
            "facts": state.facts,
            "passes": state.passes,
            "closed": [_plain(share) for share in state.closed],
            "live": [_plain(share) for share in state.live.values()],
        }
    )
    return torch.from_numpy(np.concatenate([np.frombuffer(hashlib.sha256(body.data).digest(), np.uint8), body]))


def load(stored: Any, owner: tuple[str, dict[str, str]] | None = None, shared: bool = False) -> State:
    """Opens what `dump` made, if it is whole and of the `owner`'s name and configuration.

    If `shared`, other ranks may open it too, and it will count once.
    """
    if isinstance(stored, bytearray):
        raw = np.frombuffer(stored, np.uint8).copy()
    elif isinstance(stored, Tensor) and stored.dtype == torch.uint8 and stored.ndim == 1:
        raw = columns.host(stored).copy()
    else:
        raise _damaged("its state is not a row of bytes")
    seal, body = raw[:_SEAL].tobytes(), raw[_SEAL:]
    if hashlib.sha256(body.data).digest() != seal:
        raise _damaged("its checksum does not match")
    content = codec.decode(body)
    _check_version(content["version"])
    if owner is not None:
        _check_metric(content["metric"], content["config"], *owner)
    closed, live = ([_revive(share) for share in content[key]] for key in ("closed", "live"))
    if shared:
        name = seal.hex()[:16]
        closed = [share._replace(restored=share.restored or f"{name}/{n}") for n, share in enumerate(closed + live)]
        live = []
    specs = {name: Spec(*spec) for name, spec in content["specs"].items()}
    streams = {share.stream: share for share in live}
    return State(content["mode"], specs, content["facts"], tuple(closed), streams, content["passes"])


def whole_job(ledger: Ledger, peers: Peers) -> State:
    """Collective. One state with the rows that all ranks own."""
    shares = [_revive(share) for rank in peers.gather([_plain(s) for s in ledger.shares]) for share in rank]
    if ledger.mode != "tracked":  # tracked shares stay apart, each with its proof of coverage
        streams: dict[Stream, StreamState] = {}
        for share in shares:
            held = streams.get(share.stream)
            streams[share.stream] = share if held is None else held.plus(share, ledger.specs)
        shares = list(streams.values())
    passes = 1 + max(share.stream[0] for share in shares) if ledger.mode == "tracked" else 0
    marks = {"unguarded"} if ledger.unguarded else set()  # so that the warning outlives the ranks
    closed = tuple(share._replace(restored="", marks=share.marks | marks) for share in shares)
    return State(ledger.mode, ledger.specs, ledger.facts, closed, {}, passes)


def wrap(stored: Tensor) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "state": stored}


def unwrap(snapshot: Any) -> Any:
    if not isinstance(snapshot, dict) or snapshot.get("format") != FORMAT:
        found = f"a dict with the keys {list(snapshot)[:5]}" if isinstance(snapshot, dict) else type(snapshot)
        raise InputError(f"restore() takes the dict that snapshot() returns, got {found}.")
    _check_version(snapshot.get("version"))
    return snapshot.get("state")


def _plain(share: StreamState) -> dict[str, Any]:
    origin = share.origin
    return {
        **{field: getattr(share, field) for field in _PLAIN},
        "totals": share.sums(),
        "chunks": list(columns.pack(share.chunks)),
        "marks": sorted(share.marks),
        "origin": None if origin is None else [origin.finished, origin.source],
    }


def _revive(plain: dict[str, Any]) -> StreamState:
    origin = plain["origin"] and Pass(finished=plain["origin"][0], source=Source(*plain["origin"][1]))
    share = StreamState(**{field: plain[field] for field in _PLAIN}, marks=frozenset(plain["marks"]), origin=origin)
    return share.holding(plain["chunks"])


def _check_version(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise _damaged(f"its version is {version!r}")
    if version > VERSION:
        raise InputError(
            f"This state has format version {version}, newer than the {VERSION} that this release reads. "
            "Upgrade exactmetrics."
        )


def _check_metric(stored: str, stored_config: dict[str, str], metric: str, config: dict[str, str]) -> None:
    if stored != metric:
        raise InputError(f"This is the state of a {stored}, not of a {metric}.")
    # An argument that a later release adds is not in the stored configuration, and is not compared.
    for name, value in stored_config.items():
        if config.get(name) != value:
            raise InputError(
                f"This state is of another configuration: it has {name}={value}, but this {metric} has "
                f"{name}={config.get(name)}. Build the metric with the same arguments."
            )


def _damaged(reason: str) -> InputError:
    return InputError(f"The stored state is damaged: {reason}. Nothing was changed; load an intact copy.")

"""The stored form of a state, shared by snapshots, state dicts and pickles.

It is one row of bytes: the SHA-256 of the rest, then `codec.encode` of a dict with the version, the metric's name and
configuration, its passes and its streams. `upgrades.py` brings older versions up to date, and tests/fixtures holds
states of each. A field that this release does not know is refused, never ignored. So a state with weights has the
field "weighted": a release that knows no weights refuses it, and still reads all others. So it is with "reference"
and "invalid".
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._nested import map_leaves
from ...distributed import Peers, codec
from ...errors import InputError
from ...kernels import floats
from ...kernels.arrays import host
from ..checks import failed
from ..identity.cursor import Pass, Source
from ..identity.fingerprints import Evidence
from ..identity.marks import Mark
from ..identity.reconcile import Reconciled
from ..identity.scalars import Scalars
from . import columns
from .state import State
from .streams import Stream, StreamState
from .totalling import Spec
from .upgrades import UPGRADES

FORMAT = "exactmetrics"
VERSION = 2
_SEAL = 32
_TOP_FIELDS = ("version", "metric", "config", "holder", "mode", "specs", "facts", "begun", "passes", "closed", "live")
_PASS_FIELDS = ("start", "status", "steps", "handed", "filtered")  # these, and the next, are stored as they are
_STREAM_FIELDS = ("mode", "key", "rows", "samples", "padding", "covered", "checksum", "restored")
_CONVERTED_FIELDS = ("totals", "chunks", "marks", "origin", "evidence", "scalars")


def dump(state: State, metric: str, config: dict[str, str], holder: int = 0) -> Tensor:
    """`holder` keeps apart the states of two ranks that happen to be equal."""
    body = codec.encode({"version": VERSION, "metric": metric, "config": config, "holder": holder, **_plain(state)})
    return torch.from_numpy(np.concatenate([np.frombuffer(hashlib.sha256(body.data).digest(), np.uint8), body]))


def load(stored: Any, check: Callable[[str, dict[str, str]], None] | None = None, shared: bool = False) -> State:
    """Opens what `dump` made, if it is whole and `check` accepts the name and configuration of its metric.

    If `shared`, other ranks may open it too, and it will count once.
    """
    if isinstance(stored, bytearray):
        raw = np.frombuffer(stored, np.uint8).copy()
    elif isinstance(stored, Tensor) and stored.dtype == torch.uint8 and stored.ndim == 1:
        raw = host(stored).copy()
    else:
        raise _damaged("its state is not a row of bytes")
    seal, body = raw[:_SEAL].tobytes(), raw[_SEAL:]
    if hashlib.sha256(body.data).digest() != seal:
        raise _damaged("its checksum does not match")
    content = codec.decode(body)
    _check_version(content["version"])
    for version in range(content["version"], VERSION):
        content = UPGRADES[version](content)
    _check_fields(content)
    if check is not None:
        check(content["metric"], content["config"])
    return _loaded(_revived(content), seal.hex()[:16] if shared else None)


def _loaded(state: State, name: str | None) -> State:
    state = state.from_elsewhere()._replace(reference=state.reference and _loaded(state.reference, name))
    if name is None:
        return state
    named = (each._replace(restored=each.restored or f"{name}/{n}") for n, each in enumerate(state.streams))
    return state._replace(closed=tuple(named), live={})


def whole_job(state: State, job: Reconciled, peers: Peers) -> State:
    """Collective. One state with the rows that all ranks own."""
    ledger = job.ledger
    passes = tuple(
        (each.number, state.passes[place][1]) for rank, place, each in job.summary.passes if rank == peers.rank
    )
    own = State(ledger.mode, ledger.specs, ledger.facts, tuple(ledger.owned), {}, passes)
    states = [_revived(content) for content in peers.gather(_plain(own))]
    streams = [stream for each in states for stream in each.closed]
    if ledger.mode != "tracked":  # tracked streams stay apart, each with its proof of coverage
        joined: dict[Stream, StreamState] = {}
        for stream in streams:
            held = joined.get(stream.key)
            joined[stream.key] = stream if held is None else held.plus(stream, ledger.specs)
        streams = list(joined.values())
    # Of the passes without rows, one of each kind is enough: every rank may hold copies from an earlier snapshot.
    fed = {id(stream.origin) for stream in streams}
    distinct = {
        id(origin) if id(origin) in fed else (number, str(_plain_pass(number, origin))): (number, origin)
        for each in states
        for number, origin in each.passes
    }
    found = job.marks - {mark for stream in streams for mark in stream.marks} - {Mark.TRAINING}  # to outlive the ranks
    closed = tuple(stream._replace(restored="", marks=stream.marks | found) for stream in streams)
    begun = 1 + max((number for number, _ in distinct.values()), default=-1)
    return own._replace(closed=closed, passes=tuple(distinct.values()), begun=begun)


def wrap(stored: Tensor) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "state": stored}


def unwrap(snapshot: Any) -> Any:
    if not isinstance(snapshot, dict) or snapshot.get("format") != FORMAT:
        found = f"a dict with the keys {list(snapshot)[:5]}" if isinstance(snapshot, dict) else type(snapshot)
        raise InputError(f"restore() takes the dict that snapshot() returns, got {found}.")
    _check_version(snapshot.get("version"))
    return snapshot.get("state")


def _plain(state: State) -> dict[str, Any]:
    places = {(number, id(origin)): place for place, (number, origin) in enumerate(state.passes)}
    sums = [name for name, spec in state.specs.items() if spec.kind not in ("count", "max")]

    def stream(each: StreamState) -> dict[str, Any]:
        return {
            **{field: getattr(each, field) for field in _STREAM_FIELDS},
            "totals": _normalized(each.sums(), sums),
            "chunks": [_normalized(chunk, [f"{n}.totals" for n in sums]) for chunk in columns.pack(each.chunks)],
            "marks": sorted(each.marks - {Mark.DISTRIBUTED, Mark.MERGED}),
            "origin": each.origin and places[each.key[0], id(each.origin)],
            "evidence": each.evidence,
            "scalars": each.scalars and [sorted(each.scalars.pairs()), each.scalars.beside_padding],
        }

    return {
        "mode": state.mode,
        "specs": state.specs,
        "facts": state.facts,
        "begun": state.begun,
        "passes": [_plain_pass(*entry) for entry in state.passes],
        "closed": list(map(stream, state.closed)),
        "live": list(map(stream, state.live.values())),
        **({"weighted": True} if any(Mark.WEIGHTED in each.marks for each in state.streams) else {}),
        **({"invalid": found} if (found := failed(state.invalid)) else {}),
        **({} if state.reference is None else {"reference": _plain(state.reference)}),
    }


def _normalized(named: dict[str, Any], sums: list[str]) -> dict[str, Any]:
    """So that the bytes do not depend on which version of a kernel has spread the exact sums over their limbs."""
    return {name: map_leaves(floats.normalized, item) if name in sums else item for name, item in named.items()}


def _plain_pass(number: int, origin: Pass) -> dict[str, Any]:
    return {"number": number, "source": origin.source, **{field: getattr(origin, field) for field in _PASS_FIELDS}}


def _revived(content: dict[str, Any]) -> State:
    passes = tuple(
        (each["number"], Pass(source=each["source"] and Source(*each["source"]), **{f: each[f] for f in _PASS_FIELDS}))
        for each in content["passes"]
    )

    def stream(each: dict[str, Any]) -> StreamState:
        scalars = each["scalars"]
        return StreamState(
            **{field: each[field] for field in _STREAM_FIELDS},
            totals=each["totals"],
            step=-1,
            marks=frozenset(each["marks"]),
            origin=None if each["origin"] is None else passes[each["origin"]][1],
            evidence=each["evidence"] and Evidence(*each["evidence"]),
            scalars=scalars and Scalars(frozenset(scalars[0]), beside_padding=scalars[1]),
        ).holding(each["chunks"])

    specs = {name: Spec(*spec) for name, spec in content["specs"].items()}
    closed, live = tuple(map(stream, content["closed"])), {each["key"]: stream(each) for each in content["live"]}
    reference = _revived(content["reference"]) if "reference" in content else None
    form = content["mode"], specs, content["facts"]
    return State(*form, closed, live, passes, content["begun"], reference, content.get("invalid"))


def _check_version(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise _damaged(f"its version is {version!r}")
    if version > VERSION:
        raise InputError(
            f"This state has format version {version}, newer than the {VERSION} that this release reads. "
            "Upgrade exactmetrics."
        )


def _check_fields(content: dict[str, Any]) -> None:
    """So a later release can add a field, where it uses one, without this release misreading such a state."""
    if "reference" in content:
        _check_fields(content["reference"])
    unknown = set(content) - {*_TOP_FIELDS, "weighted", "reference", "invalid"}
    unknown.update(*(set(each) - {"number", "source", *_PASS_FIELDS} for each in content["passes"]))
    unknown.update(*(set(each) - {*_STREAM_FIELDS, *_CONVERTED_FIELDS} for each in content["closed"] + content["live"]))
    if unknown:
        raise InputError(f"This state holds {sorted(unknown)}, which this release cannot read. Upgrade exactmetrics.")


def check_metric(stored: str, stored_config: dict[str, str], metric: str, config: dict[str, str]) -> None:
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

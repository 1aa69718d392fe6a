"""Adds up the totals of all ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...distributed import Peers
from .columns import WEIGHT, on_host
from .streams import StreamState
from .totalling import EXTRA_WEIGHT, Spec, by_place, stored_total


def reduced(
    owned: list[StreamState],
    specs: Mapping[str, Spec],
    weighted: bool,
    counts: list[int],
    peers: Peers,
    announced: bool = False,
) -> tuple[dict[str, Any], list[int]]:
    """Collective. The totals of every rank's `owned` streams, and the sums of their `counts`.

    If `weighted`, every total but a maximum is a dict by place, and the one named `WEIGHT` joins them. `announced` is
    as for `Peers.reduce`.
    """
    specs = {**specs, WEIGHT: EXTRA_WEIGHT} if weighted else specs
    own = {name: by_place(total) for name, total in local_totals(owned, specs).items()}
    places = [0]
    if weighted:
        places = sorted(set().union(*peers.gather([place for total in own.values() for place in total])))
    sums = {
        (name, place): own[name][place] if place in own[name] else spec.identity()
        for name, spec in specs.items()
        if spec.kind != "max"
        for place in places
    }
    if peers.size > 1:
        arrays = [np.array(counts, np.int64), *sums.values()]
        flat = peers.reduce(np.concatenate([array.ravel() for array in arrays]), announced=announced)
        pieces = np.split(flat, np.cumsum([array.size for array in arrays[:-1]], dtype=int))
        counts = pieces[0].tolist()
        sums = {key: piece.reshape(array.shape) for (key, array), piece in zip(sums.items(), pieces[1:], strict=True)}
    totals: dict[str, Any] = {}
    for name, spec in specs.items():
        if spec.kind == "max":
            totals[name] = peers.reduce(own[name][0], "max", announced=True)
        else:
            totals[name] = {place: sums[name, place] for place in places} if weighted else sums[name, 0]
    return totals, counts


def local_totals(streams: list[StreamState], specs: Mapping[str, Spec]) -> dict[str, Any]:
    """In NumPy. A stream that has no running total, such as an indexed one, is totalled from its rows."""
    totals = {}
    for name, spec in specs.items():
        total = None
        for stream in streams:
            own = (
                [stream.totals[name]] if name in stream.totals else (stored_total(name, spec, c) for c in stream.chunks)
            )
            for part in own:
                total = part if total is None else spec.combine(total, part)
        totals[name] = spec.identity() if total is None else on_host(total)
    return totals

"""The states of single updates, joined into the state of a window of them."""

from collections.abc import Iterable

from ..identity.marks import Mark
from .state import State
from .streams import StreamState


def joined(updates: Iterable[State]) -> State:
    """One state with the rows of all the `updates`, oldest first. It claims to cover no dataset."""
    window = State()
    for update in updates:
        if update.invalid:
            window = window.with_invalid(update.invalid)
        if update.mode is None:
            continue
        window = window.admit(update.mode, update.specs, update.facts)
        for stream in map(_in_a_window, update.streams):
            if stream.origin is not None:
                window = window if window.number_of(stream.origin) is not None else window.begin(stream.origin)
                stream = stream._replace(key=(window.number_of(stream.origin), *stream.key[1:]))
            if stream.restored:
                window = window._replace(closed=(*window.closed, stream))
            else:
                held = window.live.get(stream.key)
                window = window.with_stream(stream if held is None else held.plus(stream, window.specs))
    return window


def _in_a_window(stream: StreamState) -> StreamState:
    """Rows without ids count as they came, as in training. One number for a whole batch is what a window is for."""
    if stream.mode == "anonymous":
        return stream._replace(marks=stream.marks | {Mark.TRAINING})
    scalars = stream.scalars if stream.scalars and stream.scalars.beside_padding else None
    # The probes are for checks that compare rows with the first of a pass, which a window may have lost.
    return stream._replace(marks=stream.marks | {Mark.PARTIAL, Mark.WINDOW}, probes=(), scalars=scalars)

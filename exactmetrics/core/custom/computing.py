"""`compute` and `sync` of a user's `Metric`, where its rows are tracked or there are several ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..._uncompiled import uncompiled
from ...distributed.transport import world_size
from ...errors import ExactMetricsError, warn
from . import merging
from .merging import Merged
from .recorder import Recorder
from .states import exact_part, exact_parts, stock_parts, syncs_by_itself

Compute = Callable[[], Any]  # the user's `compute`, in the stock wrapper


@uncompiled
def value_of(metric: Any, recorder: Recorder, compute: Compute) -> Any:
    """Collective. Runs `compute` on the whole job's states. If it fails on one rank, it fails on all."""
    if recorder.within is not None or metric._is_synced:  # the value of a batch, or of states that have been merged
        return _as_it_is(metric, compute)
    is_alone = not metric.sync_on_compute or recorder._transport().size == 1
    if is_alone and metric._computed is not None:
        return metric._computed
    with recorder._peers("compute") as peers:
        merged = merging.merged(metric, recorder, peers)
    try:
        with recorder.running("compute"):
            value = _merged_value(metric, recorder, merged, compute)
    except ExactMetricsError:  # from the collectives of a metric within this one, and so raised on every rank
        raise
    except Exception:
        with recorder._peers("compute", "at its end"):
            raise
    with recorder._peers("compute", "at its end"):
        recorder._set(_last=(value, ()))
    if is_alone and metric.compute_with_cache and metric.update_called:  # `compute` may have called `reset`
        vars(metric)["_computed"] = value
    _warn(recorder, merged)
    return value


def sync(metric: Any, recorder: Recorder) -> None:
    """Collective. Gives the metric the whole job's states, or within `forward` those of every rank's batch."""
    with recorder._peers("sync") as peers:
        merged = merging.merged_batch(metric, peers) if recorder.within else merging.merged(metric, recorder, peers)
    attributes = {**merged.attributes, **merging.as_synced(merged.attributes, metric)}
    if recorder.within:  # `forward` and `Running` put this rank's states back by themselves
        vars(metric).update({name: value for name, value in attributes.items() if name in metric._defaults})
        return
    _take(metric, recorder, merged._replace(attributes=attributes))
    vars(metric).update(_is_synced=True, _cache={})
    _warn(recorder, merged)


@contextmanager
def states_as_they_are(metric: Any) -> Iterator[None]:
    """For `Running`, which fills the states by itself. They are merged by their reductions, without any warning."""
    recorder = exact_part(metric)
    with recorder.running("window") if isinstance(recorder, Recorder) else nullcontext():
        yield


def _as_it_is(metric: Any, compute: Compute) -> Any:
    to_sync = metric._to_sync
    vars(metric)["_to_sync"] = to_sync and not metric._is_synced and metric._exact_part().within != "compute"
    try:
        return compute()
    finally:
        vars(metric)["_to_sync"] = to_sync


def _merged_value(metric: Any, recorder: Recorder, merged: Merged, compute: Compute) -> Any:
    if syncs_by_itself(metric) or (not metric.sync_on_compute and world_size() > 1):
        vars(metric)["_computed"] = None
        return compute()
    try:
        return _value_with(metric, recorder, merged, compute)
    except (AttributeError, TypeError):
        # Code that has only ever run in a process group may expect the one tensor that the stock sync makes of a list.
        synced = merging.as_synced({**metric.metric_state, **merged.attributes}, metric)
        if not synced or len(exact_parts(metric)) > 1:  # the collectives of inner metrics must not be repeated
            raise
        return _value_with(metric, recorder, merged._replace(attributes={**merged.attributes, **synced}), compute)


def _value_with(metric: Any, recorder: Recorder, merged: Merged, compute: Compute) -> Any:
    _take(metric, recorder, merged)
    try:
        return compute()
    finally:
        recorder.swap.undo()


def _take(metric: Any, recorder: Recorder, merged: Merged) -> None:
    for prefix, part in stock_parts(metric).items():
        below = {
            path.removeprefix(prefix): value for path, value in merged.attributes.items() if path.startswith(prefix)
        }
        own = {name: value for name, value in below.items() if "." not in name}
        recorder.swap.put(part, own, merged.updates.get(prefix, part.update_count))


def _warn(recorder: Recorder, merged: Merged) -> None:
    if merged.warnings:
        warn(f"{recorder._known_as()}: {' '.join(message[0].upper() + message[1:] for message in merged.warnings)}")

"""`update` and `forward` of a user's `Metric`, where its rows are tracked or there are several ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ..._uncompiled import uncompiled
from ...errors import InputError
from ..merged_rows import gets_merged_rows, taking_merged_rows
from ..options import takes_any_keyword
from ..rows import ROW_KEYWORDS, constants_in, update_listener
from .recorder import Admitted, Recorder
from .states import holds_metrics, saved_states, set_aside

Keywords = dict[str, Any]

HONOURED = ("owner", "part")  # the other row keywords need each sample's inputs


def pop_honoured_keywords(metric: Any, kwargs: Keywords) -> Keywords:
    """Takes out the row keywords that `update` has no argument for, and refuses those that cannot be honoured."""
    if kwargs.keys().isdisjoint(ROW_KEYWORDS):
        return {}
    signature = metric._update_signature
    ours = [name for name in ROW_KEYWORDS if name in kwargs and name not in signature.parameters]
    if takes_any_keyword(signature):  # all go to its **kwargs, except an `owner` that its code never mentions
        ours = [name for name in ours if name == "owner" and name not in constants_in(type(metric).update)]
    taken = {name: kwargs.pop(name) for name in ours}
    rows = {name: value for name, value in taken.items() if value is not None}
    if refused := [name for name in rows if name not in HONOURED]:
        raise InputError(
            f"{type(metric).__name__} adds whole batches to its own states, so it cannot honour `{refused[0]}=`. Use "
            "em.Exact(metric, reduce=True) if its states are sums, and otherwise em.Exact(metric)."
        )
    return rows


@uncompiled
def update(
    metric: Any, recorder: Recorder, stock: Callable[..., Any], args: Any, kwargs: Keywords, rows: Keywords
) -> None:
    """Calls the `stock` update with the real rows, if there are any."""
    with _admitted(metric, recorder, args, kwargs, rows) as admitted:
        if admitted.counts:
            admitted.passed_to(stock)


@uncompiled
def forward(
    metric: Any, recorder: Recorder, stock: Callable[..., Any], args: Any, kwargs: Keywords, rows: Keywords
) -> Any:
    """As `update`. The value is that of the real rows, or of the padding where the batch has nothing else."""
    with _admitted(metric, recorder, args, kwargs, rows) as admitted:
        # The stock forward would feed the metrics within this one twice, or empty them along with it.
        if admitted.counts and not holds_metrics(metric):
            before = saved_states(metric)
            try:
                value = admitted.passed_to(stock)
            except BaseException:  # it would have lost the states, and left syncing switched off
                vars(metric).update(before)
                raise
            recorder.history.merges_batches |= metric.full_state_update is False and not metric.dist_sync_on_step
        else:
            with set_aside(metric):
                admitted.passed_to(metric.update)
                vars(metric)["_to_sync"] = metric.dist_sync_on_step
                value = metric.compute()
            if admitted.counts:
                admitted.passed_to(metric.update)
    vars(metric)["_forward_cache"] = value
    recorder._remember_step(value)
    return value


@contextmanager
def _admitted(metric: Any, recorder: Recorder, args: Any, kwargs: Keywords, rows: Keywords) -> Iterator[Admitted]:
    arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    with recorder._exact_lock:
        if recorder.within is not None:  # the outer call has recorded these rows
            yield Admitted(arguments)
            return
        if (listener := update_listener.get()) is not None:
            listener(recorder, args, {**kwargs, **rows})
        with (
            taking_merged_rows(recorder) if gets_merged_rows(recorder) else nullcontext(),
            recorder.running("update"),
            recorder.admitting(metric, arguments, rows) as admitted,
        ):
            yield admitted

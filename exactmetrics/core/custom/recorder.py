"""The exact metric that follows a tracked loop for a user's `Metric`, and notes which rows that metric was given."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._nested import Path
from ...distributed import ALONE, Peers
from ...distributed.transport import world_size
from ...errors import ExactMetricsError, InputError
from ..identity.cursor import Cursor
from ..identity.fingerprints import Fingerprints, fingerprints
from ..identity.placing import USE_TRIM
from ..inputs import as_owner
from ..metric import ExactMetric
from ..state.append import appended
from ..state.batch import Batch, Given
from ..state.fast_append import continued
from ..terms import Count
from .cutting import Call
from .history import History
from .settings import Settings
from .states import Swap, exact_parts


class Admitted(NamedTuple):
    """The arguments that the user's `update` will get, with the padding cut out."""

    arguments: Mapping[Any, Any]  # by position, then by name
    counts: bool = True  # False if the batch is all padding, which is then left as it came

    def passed_to(self, function: Callable[..., Any]) -> Any:
        named = {name: value for name, value in self.arguments.items() if isinstance(name, str)}
        return function(*(self.arguments[place] for place in range(len(self.arguments) - len(named))), **named)


class Recorder(ExactMetric):
    """It keeps no inputs and has no value. It is not a submodule of its metric, so find it with `exact_part`."""

    def __init__(self, title: str, **options: Any) -> None:
        super().__init__(**options)
        self._set(_title=title, history=History(), within=None, swap=Swap())

    history: History
    within: str | None  # the call of the user's metric that is running
    swap: Swap  # holds this rank's own states while the metric has the whole job's
    _title: str

    def reset(self) -> None:
        super().reset()
        self._set(history=History())

    def depends_on_order(self) -> bool:
        return bool(self.history.updates)

    def _known_as(self) -> str:
        return self._title

    def _peers(self, call: str, arguments: str = "") -> Peers:
        transport = self._transport() if self.sync_on_compute or call != "compute" else ALONE
        transport.roll_call()
        return Peers(transport, f"{self._title}.{call}({arguments})")

    @contextmanager
    def running(self, call: str) -> Iterator[None]:
        outer = self.within
        self._set(within=call)
        try:
            yield
        finally:
            self._set(within=outer)

    @contextmanager
    def admitting(self, metric: Any, arguments: Mapping[Any, Any], rows: Mapping[str, Any]) -> Iterator[Admitted]:
        """Encloses the metric's own update. If that fails, its rows are not recorded. `rows` are the row keywords."""
        before, cursor = self._state, self._cursor
        try:
            if cursor is None or cursor.draw is None:
                self._append(Call({}, 1, {}), 1, {}, None, cursor)
                yield Admitted(arguments)
            else:
                yield from self._admit_tracked(metric, arguments, rows, cursor)
        except BaseException:
            self._set(_state=before)
            raise

    def _admit_tracked(
        self, metric: Any, arguments: Mapping[Any, Any], rows: Mapping[str, Any], cursor: Cursor
    ) -> Iterator[Admitted]:
        placement = cursor.placement()
        owner = None if rows.get("owner") is None else as_owner(rows["owner"], None)
        size = len(placement.indices) if owner is None else len(owner)
        call, settings = Call(arguments, size, self.history.lists), self.history.settings
        is_mixed = placement.real is not None and len(placement.positions) > 0  # both real rows and padding
        if cursor.plan.padded and not cursor.plan.trimmed:
            if len(call.columns) + len(call.numbers) > 1:  # an argument on its own holds the samples
                self._find_settings(call, size)
            _check_can_cut(call, size, is_mixed, settings, metric)
        lengths = [len(column) for column in call.columns.values()]
        is_scalar = owner is None and not (call.columns or call.opaque)
        lines_up = not is_scalar and (size in lengths or not lengths)
        # On several ranks, a float for each batch gets the warning that it would get from an aggregator.
        is_batch_value = is_scalar and world_size() > 1 and any(map(_is_float, call.numbers.values()))
        if is_batch_value:
            self._append(call, 1, rows, "number", cursor)
        elif is_scalar:
            self._append(call, 1, rows, None, cursor.without_padding())
        else:
            self._append(call, size if lines_up or owner is not None else lengths[0], rows, None, cursor)
        if not len(placement.positions):
            yield Admitted(arguments, counts=False)
            return

        self.history.note_arguments(call, size, is_scalar, has_padding=is_mixed and not is_batch_value)
        places = np.arange(size) if owner is None else owner
        in_doubt = []
        if is_mixed and not is_scalar:
            in_doubt = [path for path in call.columns if settings.is_constant(path)]
            real = np.flatnonzero(np.isin(places, placement.real))  # type: ignore[arg-type]
            arguments, places = call.cut(real), places[real]
        pass_number = self._state.number_of(cursor.origin) or 0
        with (
            self.history.watching(metric, cursor, pass_number, places if lines_up or size == 1 else None),
            _seeing_real_rows(metric, cursor, is_scalar),
            _explaining_failure(metric, in_doubt, call.settings if is_mixed else []),
        ):
            yield Admitted(arguments)
        settings.cut_in_doubt.update(in_doubt)

    def _find_settings(self, call: Call, size: int) -> None:
        settings = self.history.settings
        settings.note(call.columns, size)
        call.keep_whole(settings.shown(call.columns, size))
        if mistaken := settings.taken_for_rows.intersection(call.settings):
            # The earlier rows' fingerprints hold its entries, so they would not match those of the rows' copies.
            settings.taken_for_rows -= mistaken
            for stream in self._state.live.values():
                self._set(_state=self._state.with_stream(stream._replace(probes=())))
        settings.taken_for_rows.update(path for path, column in call.columns.items() if len(column) == size)

    def _append(self, call: Call, size: int, rows: Mapping[str, Any], given: Given, cursor: Cursor | None) -> None:
        terms = {"rows": _one_for_each(size)}
        state = None if rows or given or not size else continued(self._state, terms, None, None, cursor)
        if state is None:
            state = appended(self._state, _Rows(call, terms, rows, given), cursor, False, False, id(self))
        self._set(_state=state)


class _Rows(Batch):
    """The rows of an update. Their fingerprints, which few updates need, are made from all its arguments."""

    __slots__ = ("_call", "_order")

    def __init__(self, call: Call, terms: Any, rows: Mapping[str, Any], given: Given) -> None:
        self._call, self._order = call, np.arange(len(terms["rows"].elements))
        super().__init__(terms, None, None, None, rows, {}, given)

    def _sort(self, order: np.ndarray) -> None:
        super()._sort(order)
        self._order = order

    def fingerprints(self, rows: np.ndarray | None) -> Fingerprints:
        first, *others = self._call.inputs(self.size, self._order if rows is None else self._order[rows])
        labels = (each for each in others if isinstance(each, Tensor) and each.ndim == 1 and not _is_float(each))
        return fingerprints([first, *others], next(labels, None), None)


@functools.lru_cache(maxsize=4)
def _one_for_each(rows: int) -> Count:
    return Count(torch.from_numpy(np.zeros(rows, np.int64)), 1)


def _is_float(number: Any) -> bool:
    return number.is_floating_point() if isinstance(number, Tensor) else np.asarray(number).dtype.kind == "f"


def _check_can_cut(call: Call, size: int, is_mixed: bool, settings: Settings, metric: Any) -> None:
    """Refuses arguments whose padding could not be cut: if possible in the first batches, so that all ranks do."""
    odd = {path: len(column) for path, column in call.columns.items() if len(column) != size}
    refused = [path for path in odd if is_mixed or not settings.is_constant(path)]  # the rest may yet be settings
    if call.opaque:
        path, value = next(iter(call.opaque.items()))
        fault = f"is a {type(value).__name__}, whose rows cannot be cut"
    elif refused and len(odd) < len(call.columns):  # if none lines up, the core refuses the update
        path, fault = refused[0], f"has {odd[refused[0]]} rows where the other arguments have {size}"
    elif call.ambiguous and is_mixed:
        path, fault = call.ambiguous[0], f"has {size} items of {size} rows each, and either could be the samples"
    else:
        return
    raise InputError(
        f"In {type(metric).__name__}.update, `{spelt(path, metric)}` {fault}, so the sampler's padding cannot be "
        f"told from the samples. {USE_TRIM}."
    )


@contextmanager
def _explaining_failure(metric: Any, cut: list[Path], whole: list[Path]) -> Iterator[None]:
    """Encloses an update in which a setting may have been `cut`, or a constant column kept `whole`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ExactMetricsError) or not (cut or whole):
            raise
        names = "`, `".join(spelt(path, metric) for path in cut or whole)
        done = "cut the padding from `{}`, which may be a setting" if cut else "kept `{}` whole, as a setting"
        raise InputError(
            f"{type(metric).__name__}.update failed ({type(error).__name__}: {error}) on a batch that is partly "
            f"padding, after tracking had {done.format(names)}. {USE_TRIM}."
        ) from error


def spelt(path: Path, metric: Any) -> str:
    name, *keys = path
    if isinstance(name, int):
        named = [each.name for each in metric._update_signature.parameters.values() if each.kind < each.VAR_POSITIONAL]
        name = named[name] if name < len(named) else f"args[{name - len(named)}]"
    return name + "".join(f"[{key!r}]" for key in keys)


@contextmanager
def _seeing_real_rows(metric: Any, cursor: Cursor, is_whole: bool) -> Iterator[None]:
    """Has the exact metrics within `metric` follow a batch that has lost its padding."""
    is_cut = metric._modules and cursor.plan.padded and not cursor.plan.trimmed and not is_whole
    inner = [part for part in exact_parts(metric)[1:] if part._cursor is cursor] if is_cut else []
    trimmed = cursor.without_padding() if inner else None
    for part in inner:
        part._set(_cursor=trimmed)
    try:
        yield
    finally:
        for part in inner:
            part._set(_cursor=cursor)

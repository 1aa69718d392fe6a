"""Exactness for any TorchMetrics metric."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics import MaxMetric, Metric, MetricCollection, MinMetric
from torchmetrics.retrieval.base import RetrievalMetric

from .._nested import leaves
from ..core import Data, ExactMetric, Job, Units
from ..core.compat.plotting import require_matplotlib
from ..core.compat.stock_wrappers import warn_if_follows_batches
from ..core.hints import EXTREME
from ..core.identity.hashing import digest
from ..core.inputs import as_part, as_tensor
from ..core.options import whole_number
from ..core.repetition import check_whole
from ..core.rows import ROW_KEYWORDS, pop_row_keywords
from ..core.state import columns
from ..core.state.annotations import ANNOTATIONS
from ..core.state.columns import Chunk
from ..distributed import codec
from ..errors import InputError
from ._shared import replay, stock_states
from ._shared.arguments import Arguments, Path, as_facts, kinds_in, nested, path_of, plain_copy, spelt
from ._shared.isolation import fresh_copy, metrics_in, one_thread, repeatable

_SETTINGS = "settings"  # a column: each row's per-call arguments, encoded
_STATES = "states"  # with replay=False, the one column, of one item
_TENSOR, _LIST, _PER_CALL = "a tensor", "a list", "set of per-call arguments"  # in facts
_CHUNK_ELEMENTS, _NETWORK_ROWS = 2**23, 64
_INHERITED = ("higher_is_better", "plot_lower_bound", "plot_upper_bound", "plot_legend_name")


class Exact(ExactMetric):
    """Makes any TorchMetrics metric exact, by keeping its inputs and replaying the distinct samples in id order.

    `update` takes what the metric's own takes. Tensors, arrays, lists and dicts of them have a row per sample;
    anything else, such as FID's `real=`, holds for the whole call. In `compute`, rank 0 feeds a fresh copy of the
    metric, on one thread and with seeded random generators, and shares the result. That has the same bits for any
    split, and the metric's own precision. The metric sees its inputs, and can refuse them, only then.

    Args:
        metric: a stock metric or collection. It serves as a template, and is never updated itself.
        replay: if False, padding is dropped and the other rows go straight into the metric's own states. For
            inputs too large to keep, under tracking: the right samples, but the last bits may vary.
        chunk_size: the rows in one replayed update. By default 64 for a metric that holds a network, else as
            many as make 2**23 elements.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> from torchmetrics.text import WordErrorRate
        >>> rate = Exact(WordErrorRate())
        >>> rate.update(["a cat", "a dog"], ["a cat", "the dog"], index=[0, 1])
        >>> rate.compute()
        tensor(0.2500, dtype=torch.float64)
    """

    def __init__(
        self, metric: Metric | MetricCollection, replay: bool = True, *, chunk_size: int | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(metric, (Metric, MetricCollection)) or not (inner := metrics_in(metric)):
            raise InputError(
                f"Exact takes an instance of a torchmetrics.Metric, got {metric!r}. For a function, use EpochMetric."
            )
        if not isinstance(replay, bool):
            raise InputError(f"`replay` must be True or False, got {replay!r}.")
        if not replay and kwargs.get("keep_samples"):
            raise InputError("With replay=False no row is kept. Leave out either that or keep_samples=True.")
        if not replay and any(isinstance(each, ExactMetric) for each in inner):
            raise InputError("This metric is exact already, and drops its padding under tracking. Use it unwrapped.")
        super().__init__(**{"process_group": inner[0].process_group, "compute_with_cache": False, **kwargs})
        warn_if_follows_batches(inner)
        self.to(inner[0].device)
        self.metric, self.replay = metric, replay
        self.chunk_size = None if chunk_size is None else whole_number(chunk_size, "chunk_size")
        ignored = getattr(inner[0], "ignore_index", None)
        self.ignore_index = ignored if isinstance(ignored, int) else None
        self._set(**{name: getattr(metric, name, None) for name in _INHERITED})

    # Accumulating.

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Adds a batch, given as to the metric's own `update`. It also takes the `RowKeywords`.

        Those that the wrapped metric has arguments for go to it. Otherwise `sample_weight=` repeats the rows.
        """
        rows = pop_row_keywords(
            kwargs, but=[name for name in ("owner", *ANNOTATIONS) if name in kwargs and self._passes_on(name)]
        )
        if given := [name for name in ANNOTATIONS if rows.get(name) is not None]:
            if not self.replay:
                raise InputError(
                    f"With replay=False no row is kept, so `{given[0]}` cannot be honoured. Leave replay=True."
                )
            if "sample_weight" in given:
                check_whole(rows["sample_weight"], self)
        index = rows.get("index")
        if index is not None and not self.replay:
            raise InputError(
                "With replay=False no row is kept, so copies cannot be found by index=. Loop over em.track(loader, "
                "metric) instead, or leave replay=True."
            )
        call = Arguments.of(self._by_name(args, kwargs))
        chunk = call.chunk()
        facts = as_facts({name: _TENSOR if isinstance(column, Tensor) else _LIST for name, column in chunk.items()})
        if call.settings:
            chunk[_SETTINGS] = [codec.encode(call.settings).tobytes()] * columns.length(chunk)
            facts[_PER_CALL] = ", ".join(map(spelt, call.settings))
        # A real and a generated image may share an id. A number, such as a batch's size, may differ between copies.
        roles = {spelt(path): value for path, value in call.settings.items() if isinstance(value, (bool, str))}
        if roles and (index is not None or (self.replay and self._tracked_samples() is not None)):
            rows["part"] = f"{as_part(rows.get('part'))!r} {roles}"
        self.accumulate(chunk, target=call.target(), facts=facts, **rows)
        if not self.replay:
            self._drain()

    def _passes_on(self, keyword: str) -> bool:
        """Whether the wrapped metric has an argument of its own with the name of this row keyword."""
        if keyword == "owner":
            return keyword in self._signature().parameters
        return any(
            _takes_keyword(each, keyword) for each in metrics_in(self.metric) if not isinstance(each, ExactMetric)
        )

    def _stock_twin(self) -> Any:
        return fresh_copy(self.metric)

    def _why_no_interval(self) -> str | None:
        if any(isinstance(each, (MaxMetric, MinMetric)) for each in metrics_in(self.metric)):
            return EXTREME
        if any(isinstance(each, RetrievalMetric) for each in metrics_in(self.metric)):
            return "copies of a query's rows would merge into one query. Use the retrieval class of exactmetrics"
        return None

    def _kept_target(self, chunk: Chunk) -> Tensor | None:
        columns_by_path = {path_of(name): chunk[name] for name in chunk if name.startswith("[")}
        target = Arguments(columns_by_path, {}).target()
        return None if target is None else digest(target, self.ignore_index)

    def _signature(self) -> inspect.Signature:
        return (
            self.metric._update_signature if isinstance(self.metric, Metric) else inspect.signature(self.metric.update)
        )

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
        """The arguments by name, however they were passed; by position where the metric gives them no name."""
        signature = self._signature()
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            takes = ", ".join(signature.parameters)
            raise InputError(f"{type(self.metric).__name__}.update takes ({takes}): {error}.") from None
        arguments: dict[Any, Any] = {}
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                arguments = dict(enumerate(args))
            elif parameter.kind is parameter.VAR_KEYWORD:
                arguments.update(value)
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                arguments[len(arguments)] = value
            else:
                arguments[name] = as_tensor(value, name) if _stands_for_tensor(value, parameter) else value
        return {
            name: value for name, value in arguments.items() if value is not None or not _omissible(name, signature)
        }

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        """A collection would pass every keyword to an `update` with **kwargs."""
        ours: dict[str, Any] = {name: kwargs.pop(name) for name in ROW_KEYWORDS if name in kwargs}
        return {**(self.metric._filter_kwargs(**kwargs) if isinstance(self.metric, Metric) else kwargs), **ours}

    def _drain(self) -> None:
        """Replaces the rows that have just come with the metric's states after seeing them."""
        for stream in self._state.live.values():
            arrived = [chunk for chunk in stream.chunks if _STATES not in chunk]
            if not arrived:
                continue
            worker = fresh_copy(self.metric)
            if held := _held(stream.chunks):
                stock_states.write(worker, stock_states.merged(worker, held))
            with repeatable(self.device, seed=(stream.checksum + stream.rows) % 2**32):  # not one seed for all batches
                for chunk in arrived:
                    self._feed(worker, chunk, np.arange(columns.length(chunk)), self._state.facts)
            drained = stream.holding([{_STATES: [stock_states.read(worker, self.metric)]}])
            self._set(_state=self._state.with_stream(drained))

    def update_key(self) -> tuple[Any, ...] | None:
        parameters = self._signature().parameters.values()
        if not self.replay or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return None
        return "inputs", [str(parameter) for parameter in parameters], self.ignore_index

    def depends_on_order(self) -> bool:
        return True

    # Computing.

    def derive(self, job: Job) -> Units:
        if self.replay or job.is_batch:
            names = [*kinds_in(job.facts), *([_SETTINGS] if _PER_CALL in job.facts else [])]
            rows, held = replay.all_rows(job, names), []
        else:
            rows, held = (
                None,
                [each for rank in job.peers.on_first_rank(_held(job.chunks())) for each in rank],
            )
        value = None
        if job.peers.rank == 0:
            with repeatable(self.device), nullcontext() if job.is_batch else one_thread():
                worker = fresh_copy(self.metric)
                if rows is None:
                    stock_states.write(worker, stock_states.merged(worker, columns.moved(held, self.device)))
                else:
                    self._feed(worker, *rows, job.facts)
                value = self._deliver(worker.compute())
        return Units(facts={"value": job.peers.from_first_rank(value)})

    def finish(self, data: Data) -> Any:
        return copy.deepcopy(data.facts["value"])

    def _feed(self, worker: Any, rows: Chunk, order: np.ndarray, facts: dict[str, Any]) -> None:
        kinds = kinds_in(facts)
        tensors = {name: replay.of_one_dtype(rows[name]) for name, kind in kinds.items() if kind == _TENSOR}
        for settings, group in _by_settings(rows, order):
            for run in replay.runs_of_one_shape(list(tensors.values()), group):
                size = self._rows_per_chunk([rows[name][run[0]] for name in kinds])
                for chunk in np.split(run, range(size, len(run), size)):
                    values = {
                        path_of(name): replay.stacked(tensors[name], chunk).to(self.device)
                        if name in tensors
                        else plain_copy(columns.take(rows[name], chunk), name, self.device)
                        for name in kinds
                    }
                    named = nested({**values, **plain_copy(settings, _SETTINGS, self.device)})
                    unnamed = [named.pop(place) for place in sorted(name for name in named if isinstance(name, int))]
                    worker.update(*unnamed, **named)

    def _rows_per_chunk(self, first_row: list[Any]) -> int:
        """Large, so that a metric that looks at its whole batch sees a small dataset as one."""
        if self.chunk_size is not None:
            return self.chunk_size
        if next(self.metric.parameters(), None) is not None:
            return _NETWORK_ROWS
        return max(1, _CHUNK_ELEMENTS // max(1, _elements(first_row)))

    def plot(self, val: Any = None, ax: Any = None, **options: Any) -> Any:
        """Draws a value, by default the last result, as the metric itself would."""
        if not isinstance(self.metric, Metric) or type(self.metric).plot is Metric.plot:
            return super().plot(val, ax)
        require_matplotlib()
        return self.metric.plot(columns.moved(self._to_plot() if val is None else val, "cpu"), ax=ax, **options)


def _takes_keyword(metric: Metric, keyword: str) -> bool:
    """A wrapper takes any keyword, but only to pass it on."""
    parameters = metric._update_signature.parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return keyword in parameters or (takes_any and len(metrics_in(metric)) == 1)


def _stands_for_tensor(value: Any, parameter: inspect.Parameter) -> bool:
    """Whether this is a list where the metric asks for a tensor."""
    if not isinstance(value, (list, tuple)):
        return False
    wanted = str(parameter.annotation).lower()
    return "tensor" in wanted and not any(word in wanted for word in ("list", "sequence", "tuple", "dict", "iterable"))


def _omissible(name: Any, signature: inspect.Signature) -> bool:
    return name in signature.parameters and signature.parameters[name].default is None


def _held(chunks: list[Chunk]) -> list[stock_states.StockStates]:
    return [held for chunk in chunks for held in chunk.get(_STATES, ())]


def _by_settings(rows: Chunk, order: np.ndarray) -> Iterator[tuple[dict[Path, Any], np.ndarray]]:
    """The rows that share their per-call arguments, each group in id order."""
    if _SETTINGS not in rows:
        yield {}, order
        return
    groups: dict[Any, list[int]] = {}
    for row in order.tolist():
        groups.setdefault(rows[_SETTINGS][row], []).append(row)
    for encoded, group in groups.items():
        yield codec.decode(np.frombuffer(encoded, np.uint8).copy()), np.array(group)


def _elements(value: Any) -> int:
    sizes = (
        leaf.numel() if isinstance(leaf, Tensor) else len(leaf) if isinstance(leaf, str) else 1
        for _, leaf in leaves(value)
    )
    return sum(sizes)

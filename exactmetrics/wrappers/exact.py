"""`Exact`, which makes any TorchMetrics metric exact. `_shared/` has a file for each of its three modes."""

import copy
from collections.abc import Container
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics import MaxMetric, Metric, MetricCollection, MinMetric
from torchmetrics.retrieval.base import RetrievalMetric

from ..core import Data, ExactMetric, Job, RowKeywords, Units
from ..core.compat.plotting import require_matplotlib
from ..core.compat.stock_wrappers import warn_if_follows_batches
from ..core.evaluation import own_job
from ..core.hints import EXTREME, SAMPLEWISE
from ..core.identity.hashing import digest
from ..core.options import flag, one_of, takes_any_keyword, whole_number
from ..core.reference import part_with_roles, updating_reference
from ..core.repetition import check_whole
from ..core.rows import ROW_KEYWORDS, has_weight, pop_row_keywords
from ..core.state import columns
from ..core.state.annotations import ANNOTATIONS
from ..core.state.batch import Batch
from ..core.state.columns import Chunk
from ..core.state.state import State
from ..core.units import kept_rows
from ..errors import InexactWarning, InputError
from ..kernels.threads import one_thread
from ._shared import reducing, replay, stock_classes, stock_states, streaming
from ._shared.arguments import Arguments, path_of, spelt
from ._shared.forwarding import Forwarding
from ._shared.isolation import fresh_copy, metrics_in, repeatable
from ._shared.signatures import by_name, has_own_use, signature_of

_NETWORK_ROWS, _ALL_ROWS = 64, 2**62
_CHECKED_UPDATES = 3  # of a class that is reduced without being listed in `stock_classes.py`
INHERITED = ("higher_is_better", "plot_lower_bound", "plot_upper_bound", "plot_legend_name")


class Exact(Forwarding):
    """Makes any TorchMetrics metric exact: its value has the same bits for any split.

    `update` takes what the metric's own takes. Tensors, arrays, lists and dicts of them have a row per sample;
    anything else, such as FID's `real=`, holds for the whole call. The metric runs on one thread and with seeded
    random generators. Its attributes can be read and set through the wrapper.

    By default the inputs are kept, and in `compute` rank 0 replays the distinct samples, in id order, into a fresh copy
    of the metric. That is right for any metric. It sees its inputs, and can refuse them, only then.

    Args:
        metric: a stock metric or collection. It serves as a template, and is never updated itself.
        replay: if False, padding is dropped and the other rows go straight into the metric's own states. For
            inputs too large to keep, under tracking: the right samples, but the last bits may vary.
        reduce: feed the metric each sample alone, on the rank that has it, add up exactly what that does to its states,
            and drop the inputs. For a metric whose states are sums, extremes or lists, and whose `update` treats each
            sample by itself.
        chunk_size: the rows in one replayed update. By default 64 for a metric that holds a network, else as
            many as make 2**23 elements.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> from torchmetrics.text import WordErrorRate
        >>> rate = Exact(WordErrorRate(), reduce=True)
        >>> rate.update(["a cat", "a dog"], ["a cat", "the dog"], index=[0, 1])
        >>> rate.compute()
        tensor(0.2500, dtype=torch.float64)
    """

    reduce = False
    _replayed_elements = 2**23  # in one update, by default

    def __init__(
        self,
        metric: Metric | MetricCollection,
        replay: bool = True,
        *,
        reduce: bool = False,
        chunk_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(metric, (Metric, MetricCollection)) or not (inner := metrics_in(metric)):
            raise InputError(
                f"Exact takes an instance of a torchmetrics.Metric, got {metric!r}. For a function, use EpochMetric."
            )
        flag(replay, "replay")
        if one_of(reduce, (False, True), "reduce") and (not replay or chunk_size is not None):
            raise InputError("A metric that is reduced sees one sample at a time. Leave out `replay` and `chunk_size`.")
        if not replay and kwargs.get("keep_samples"):
            raise InputError("With replay=False no row is kept. Leave out either that or keep_samples=True.")
        if (reduce or not replay) and any(isinstance(each, ExactMetric) for each in inner):
            raise InputError("This metric is exact already, and drops its padding under tracking. Use it unwrapped.")
        if reduce and any(each.update_called and not getattr(each, "reset_real_features", True) for each in inner):
            raise InputError("This metric holds real features, which reducing would lose. Wrap it before any update.")
        super().__init__(**{"process_group": inner[0].process_group, "compute_with_cache": False, **kwargs})
        warn_if_follows_batches(inner)
        self.to(inner[0].device)
        ignored = getattr(inner[0], "ignore_index", None)
        self.ignore_index = ignored if isinstance(ignored, int) else None
        self.replay, self.reduce = replay, reduce
        self.chunk_size = None if chunk_size is None else whole_number(chunk_size, "chunk_size")
        self.metric = metric
        self._set(**{name: getattr(metric, name, None) for name in INHERITED})

    # Accumulating.

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Adds a batch, given as to the metric's own `update`. It also takes the `RowKeywords`.

        Those that the wrapped metric has arguments for go to it. A replay honours `sample_weight=` by repeating rows.
        """
        its_own = [name for name in ("owner", *ANNOTATIONS) if name in kwargs and has_own_use(self._template, name)]
        rows = pop_row_keywords(kwargs, but=its_own)
        self._check_row_keywords(rows)
        call = self._read_call(by_name(self._template, args, kwargs), rows)
        # A real and a generated image may share an id. A number, such as a batch's size, may differ between copies.
        roles = {spelt(path): value for path, value in call.settings.items() if isinstance(value, (bool, str))}
        if roles and (rows.get("index") is not None or (self.replay and self._tracked_samples() is not None)):
            rows["part"] = part_with_roles(rows.get("part"), roles)
        with self._state_for(call):
            if self.reduce:
                self._reduce(call, rows)
                return
            chunk, facts = replay.kept(call)
            self.accumulate(chunk, target=call.target(), facts=facts, **rows)
            if not self.replay:
                self._set(_state=streaming.drained(self._state, self._template, self._chunking(), self.device))

    def _check_row_keywords(self, rows: RowKeywords) -> None:
        given = [name for name in ANNOTATIONS if rows.get(name) is not None]
        if given and not self.replay:
            raise InputError(
                f"With replay=False no row is kept, so `{given[0]}` cannot be honoured. Leave replay=True."
            )
        if "sample_weight" in given and self.depends_on_order():
            check_whole(rows["sample_weight"], self)
        if rows.get("index") is not None and not self.replay:
            raise InputError(
                "With replay=False no row is kept, so copies cannot be found by index=. Loop over em.track(loader, "
                "metric) instead, or leave replay=True."
            )

    def _read_call(self, named: dict[Any, Any], rows: RowKeywords) -> Arguments:
        return Arguments.of(stock_classes.with_a_row_per_sample(self._template, named) if self.reduce else named)

    def _with_weight(self, call: Arguments, rows: RowKeywords) -> Arguments:
        """The call with its rows of weight 0 overwritten. They may hold anything, so the metric must not see them."""
        return call.only(has_weight(self, rows, call.size))

    def _reduce(self, call: Arguments, rows: RowKeywords) -> None:
        if not call.size:
            self.accumulate(call.chunk(), **rows)
            return
        fed = self._with_weight(call, rows)
        terms, facts = reducing.contributions(self._template, fed, self.device)
        if self.update_count < _CHECKED_UPDATES and not stock_classes.is_reducible(self._template):
            self._check_batch(fed if fed.size > 1 else fed.take(np.zeros(2, np.int64)))
        self.accumulate(terms, preds=call.inputs(), target=call.target(), facts=facts, **rows)

    def _check_batch(self, call: Arguments) -> None:
        terms, facts = reducing.contributions(self._template, call, self.device)
        batch = Batch(terms, None, None, None, {}, facts)
        reducing.warn_if_batch_matters(self._template, call, lambda: self._batch_value([batch]), self.device)

    @property
    def _has_reference(self) -> bool:  # type: ignore[override]
        return any("reset_real_features" in vars(each) for each in metrics_in(self._template))

    @property
    def _holds_rows(self) -> bool:  # type: ignore[override]
        return self.replay

    def _state_for(self, call: Arguments) -> AbstractContextManager[None]:
        """Real images go to the state's reference, unless an earlier release has stored some among its other rows."""
        is_real = call.settings.get(("real",), call.settings.get((1,))) and self._has_reference
        if not is_real or any("'real': True" in str(stream.key) for stream in self._state.streams):
            return nullcontext()
        return updating_reference(self)

    def _keeps_reference(self) -> bool:
        flags = [vars(each).get("reset_real_features") for each in metrics_in(self._template)]
        return False in flags and True not in flags

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        """The row keywords and the wrapped metric's own. A collection would pass all, since `update` has **kwargs."""
        ours: dict[str, Any] = {name: kwargs.pop(name) for name in ROW_KEYWORDS if name in kwargs}
        template = self._template
        return {**(template._filter_kwargs(**kwargs) if isinstance(template, Metric) else kwargs), **ours}

    def update_key(self) -> tuple[Any, ...] | None:
        signature = signature_of(self._template)
        if self.reduce or not self.replay or takes_any_keyword(signature):
            return None
        reference = [self._keeps_reference()] if self._has_reference else []
        return "inputs", list(map(str, signature.parameters.values())), self.ignore_index, *reference

    def depends_on_order(self) -> bool:
        return not self.reduce or reducing.has_lists(self._template)

    # Computing.

    @property
    def _derives(self) -> bool:
        return not self.reduce

    def derive(self, job: Job) -> Units:
        if self.reduce:
            return kept_rows(job)
        facts, is_first = None, job.peers.rank == 0
        with ExitStack() as isolation:
            if is_first:
                isolation.enter_context(repeatable(self.device))
            if is_first and not job.is_batch:
                isolation.enter_context(one_thread())
            worker, parts = self._fed(job)
            with job.peers.uneven_work():
                if is_first:
                    facts = {"value": self._deliver(worker.compute())}
                    facts["order matters"] = streaming.depends_on_order(
                        self._template, parts, facts["value"], self.device
                    )
        return Units(facts=job.peers.from_first_rank(facts))

    def _fed(self, job: Job) -> tuple[Any, list[Any]]:
        """Collective. On rank 0, a copy of the metric that has seen all rows, and any states that it has merged."""
        if self.replay or job.is_batch:
            worker = None if job.peers.rank else fresh_copy(self._template)
            if stock_classes.takes_range_from_inputs(self._template):
                data_range = replay.data_range(job)
                if worker is not None:
                    worker.data_range = data_range
            replay.feed(worker, job, self._chunking(), self.device)
            return worker, []
        parts = [each for rank in job.peers.on_first_rank(streaming.held(job.chunks())) for each in rank]
        return None if job.peers.rank else streaming.filled(self._template, parts, self.device), parts

    def _chunking(self) -> replay.Chunking:
        has_network = next(self._template.parameters(), None) is not None
        rows = self.chunk_size or (_NETWORK_ROWS if has_network else None)
        takes_all = any(map(stock_classes.takes_one_update, metrics_in(self._template)))
        return replay.Chunking(_ALL_ROWS if takes_all else rows, self._replayed_elements)

    def finish(self, data: Data) -> Any:
        value = reducing.value(self._template, data, self.device) if self.reduce else self._replayed_value(data)
        return stock_classes.with_nan_for_absent(self._template, value) if data._strict else value

    def _replayed_value(self, data: Data) -> Any:
        if data.facts["order matters"]:
            data.warn(
                f"{self._known_as()}: the value of this {type(self._template).__name__} depends on the order of its "
                "samples, which with replay=False depends on the ranks. Use reduce=True instead, or leave replay=True.",
                InexactWarning,
            )
        return copy.deepcopy(data.facts["value"])

    def _filled(self) -> Any:
        stock_states.check_readable(self)
        if (job := own_job(self, self._state)) is None:
            return fresh_copy(self._template)
        if self.reduce:
            return reducing.as_stock(self._template, Data(job, kept_rows(job)), self.device)
        with repeatable(self.device):
            return self._fed(job)[0]

    def _replays_earlier_rows(self) -> bool:
        return self.replay and not self.reduce and any(stream.rows for stream in self._state.streams)

    def _set_by_update(self) -> Container[str]:
        return reducing.changed_attributes(self._state.facts)

    def _stock_twin(self) -> Any:
        return fresh_copy(self._template)

    def _load(self, stored: Any, shared: bool = True) -> State:
        state = super()._load(stored, shared)
        if state.mode is not None and (reducing.REDUCED in state.facts) != self.reduce:
            raise InputError(f"This state is of another configuration. Build the metric with reduce={not self.reduce}.")
        return state

    def _why_no_interval(self) -> str | None:
        inner = metrics_in(self._template)
        if any(isinstance(each, (MaxMetric, MinMetric)) for each in inner):
            return EXTREME
        if any(isinstance(each, RetrievalMetric) for each in inner):
            return "copies of a query's rows would merge into one query. Use the retrieval class of exactmetrics"
        if self.reduce and any(vars(each).get("reduction", "") in (None, "none") for each in inner):
            return SAMPLEWISE
        return None

    def _kept_target(self, chunk: Chunk) -> Tensor | None:
        columns_by_path = {path_of(name): chunk[name] for name in chunk if name.startswith("[")}
        target = Arguments(columns_by_path, {}).target()
        return None if target is None else digest(target, self.ignore_index)

    def plot(self, val: Any = None, ax: Any = None, **options: Any) -> Any:
        """Draws a value, by default the last result, as the metric itself would."""
        template = self._template
        if not isinstance(template, Metric) or type(template).plot is Metric.plot:
            return super().plot(val, ax)
        require_matplotlib()
        return template.plot(columns.moved(self._to_plot() if val is None else val, "cpu"), ax=ax, **options)

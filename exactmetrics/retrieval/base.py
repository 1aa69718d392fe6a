"""TorchMetrics' retrieval classes, which sort given scores. They share their formulas with `RetrievalMetrics`."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torchmetrics.retrieval import base as stock
from typing_extensions import Unpack

from ..core import Data, ExactMetric, Job, RowKeywords, Units
from ..core.checks import ValidateArgs, check
from ..core.compat.relatives import related_as_in_stock
from ..core.hints import EXTREME, UnitValues
from ..core.identity.ids import as_id, id_kind, listed_ids, numbered
from ..core.inputs import as_ids, as_integers, as_strings, as_tensor, check_nan
from ..core.options import one_of, whole_number
from ..core.state import columns, config
from ..core.state.columns import ID, WEIGHT
from ..errors import InexactWarning, InputError
from ..kernels.arrays import host, native
from ..kernels.dispatch import widest_float
from ..metric import Metric
from ._engine import averages, formulas
from ._engine.formulas import EMPTY_ACTIONS, Hits
from ._engine.packed_ids import numbered_integers
from ._engine.scored_rows import ScoredRows
from ._engine.ties import ORDER_DECIDES, TIES, TieCheck, Ties, trec_order

Aggregation = Literal["mean", "median", "min", "max"] | Callable[..., Any]

_WHICH_ID = (
    "`indexes` says which query a row belongs to, as in TorchMetrics, and repeats. `index` is the row's own id, by "
    "which copies are dropped, and does not."
)


class RetrievalMetric(stock.RetrievalMetric, Metric):
    """TorchMetrics' base for a subclass with its own `_metric`, as a `Metric`: exact, or else with a warning."""

    __subclasshook__: Any = classmethod(related_as_in_stock)


def _asks_for_indexes(update: Callable[..., None]) -> Callable[..., None]:
    """Keeps TorchMetrics' signature, yet explains the mix-up that Python would report as a missing argument."""

    @functools.wraps(update)
    def checked(self: ExactMetric, *args: Any, **kwargs: Any) -> None:
        if (args[2] if len(args) > 2 else kwargs.get("indexes")) is None:
            raise InputError(f"`indexes` is missing. {_WHICH_ID}")
        update(self, *args, **kwargs)

    return checked


class ScoreMetric(ExactMetric):
    """Orders the rows of each query by score, highest first. A query's rows may lie on several ranks.

    Scores of 0 or below are sorted like any other score.

    Args:
        empty_target_action: a query without a positive counts as 0 (`"neg"`), as 1 (`"pos"`), not at all
            (`"skip"`), or is an error (`"error"`).
        ignore_index: rows with this target are left out.
        top_k: how many rows of each query to look at; by default all.
        aggregation: over the queries: `"mean"`, `"median"` (the lower one), `"min"`, `"max"`, or a function of
            their values and `dim`.
        ties: equal scores go to the lower id (`"index"`), to the higher id compared as text (`"trec"`), against the
            relevant rows (`"pessimistic"`) or for them (`"optimistic"`). By default they go to the lower id, with a
            warning if they decide the values of more than 5% of the queries; in nDCG they share their discounts.
        **kwargs: the keywords of every `ExactMetric`, and `validate_args`.
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    ties: Ties | None = None
    _graded = False
    _formula: Callable[[Hits, Any], np.ndarray]

    def __init__(
        self,
        empty_target_action: str = "neg",
        ignore_index: int | None = None,
        top_k: int | None = None,
        aggregation: Aggregation = "mean",
        *,
        ties: Ties | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.empty_target_action = one_of(empty_target_action, EMPTY_ACTIONS, "empty_target_action")
        self.ignore_index = None if ignore_index is None else whole_number(ignore_index, "ignore_index", -(2**63))
        self.top_k = None if top_k is None else whole_number(top_k, "top_k")
        named = ("mean", "median", "min", "max")
        self.aggregation = aggregation if callable(aggregation) else one_of(aggregation, named, "aggregation")
        self.ties = one_of(ties, (None, *TIES), "ties")
        self.validate_args = validate_args

    def _check_owner(self, name: str, arguments: dict[str, str]) -> None:
        """A state can go on under another order of ties, which the warning about them may have asked for."""
        super()._check_owner(name, {key: value for key, value in arguments.items() if key != "ties"})

    @_asks_for_indexes
    def update(self, preds: Any, target: Any, indexes: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds scored rows. Note that `index=`, as for every metric, is the *sample* id of each of the N rows.

        Args:
            preds: scores, of shape (N, ...).
            target: whether each is relevant, or for nDCG its grade; of the same shape.
            indexes: the *query* that each belongs to, of the same shape: integers or, for (N,), any kind of id.
        """
        preds, target = as_tensor(preds, "preds"), as_tensor(target, "target")
        listed = listed_ids(indexes, "indexes", len(preds)) if preds.ndim and preds.shape[1:].numel() == 1 else None
        queries = listed or as_strings(indexes) or as_integers(indexes, "indexes", self.validate_args)
        shapes = [x.shape if isinstance(x, Tensor) else torch.Size([len(x)]) for x in (preds, target, queries)]
        if not all(shapes) or len({(shape[0], *(n for n in shape[1:] if n != 1)) for shape in shapes}) > 1:
            raise InputError(
                f"`preds`, `target` and `indexes` must have one shape (N, ...), got {[tuple(s) for s in shapes]}."
            )
        flat = (len(preds), shapes[0][1:].numel())
        preds, target = preds.reshape(flat), target.reshape(flat)
        preds, target = self._blanked(rows, preds, target)
        if self.validate_args:
            self._validate(preds, target, queries, None if rows.get("owner") is not None else rows.get("index"))
        kept = {
            "preds": preds,
            "target": target,
            "queries": queries.reshape(flat) if isinstance(queries, Tensor) else queries,
        }
        self.accumulate(kept, target=target, facts={"kind of query id": id_kind(queries)}, **rows)

    def _validate(self, preds: Tensor, target: Tensor, queries: Any, index: Any) -> None:
        wide = widest_float(target.device) if target.is_floating_point() else torch.int64
        counted = None if self.ignore_index is None else target.to(wide) != self.ignore_index
        check_nan(self.validate_args, native(preds), "preds", counted)
        if self._graded:
            check(self.validate_args, ~target.isfinite(), target, "`target` must be finite")
        elif target.dtype != torch.bool:
            bad = (target != 0) & (target != 1)
            fix = "Only RetrievalNormalizedDCG takes grades; `ignore_index` leaves rows out."
            check(self.validate_args, bad if counted is None else bad & counted, target, "`target` must be 0 or 1", fix)
        if index is not None and preds.shape[1] == 1 and id_kind(ids := as_ids(index, len(preds))) == id_kind(queries):
            own, asked = (x.flatten().tolist() if isinstance(x, Tensor) else x for x in (ids[:64], queries[:64]))
            # A sample may be a query of one row, and padding may repeat it; but then with the same score.
            if own == asked and len(set(own)) < len(set(zip(own, preds[:64, 0].tolist(), strict=False))):
                raise InputError(
                    f"`index` holds the query ids, so all but one row of each would be dropped. {_WHICH_ID}"
                )

    def update_key(self) -> tuple[Any, ...]:
        return "scored rows", self._graded, self.ignore_index, self.validate_args

    def _depth(self, sizes: np.ndarray, positives: np.ndarray) -> Any:
        return self.top_k or math.inf

    def derive_key(self) -> tuple[Any, ...]:
        return self.empty_target_action, self.ties

    def derive(self, job: Job) -> Units:
        """Sorts once, and gives each metric its value for every query."""
        return self._queries(job, with_members=False)

    def derive_per_unit(self, job: Job) -> Units:
        """Weights, slices and replicates select whole queries."""
        return self._queries(job, with_members=True)

    def _queries(self, job: Job, with_members: bool) -> Units:
        rows = job.ordered("preds", "target", "queries")
        preds, target, queries = (_flat(column) for column in rows.values())
        scores, grades = host(preds), host(target)
        spelt, codes = numbered(queries) if isinstance(queries, list) else (None, host(queries))
        counted = slice(None) if self.ignore_index is None else grades != self.ignore_index
        scores, grades = scores[counted], grades[counted]
        names, query = numbered_integers(codes[counted])
        sizes = np.bincount(query, minlength=len(names))
        ranking, ties = ScoredRows(query, scores, grades, sizes), self.ties or ("share" if self._graded else "index")
        ideal = ScoredRows(query, grades, grades, sizes).hits("index") if self._graded else None
        empty = ranking.positives == 0

        @functools.cache
        def values_under(ties: str) -> np.ndarray:
            hits = ranking.hits(_trec_places(job, rows["preds"])[counted] if ties == "trec" else ties)
            hits.ideal = ideal
            with np.errstate(invalid="ignore", divide="ignore"):
                return np.stack([type(m)._formula(hits, m._depth(sizes, hits.positives)) for m in job.metrics], 1)

        ids = torch.from_numpy(names) if spelt is None else [spelt[name] for name in names.tolist()]
        members, refused = None, empty
        if with_members:
            members = _row_numbers(rows["preds"])[counted], query
            if job.weighted:
                refused = empty & (np.bincount(query, host(job.ordered(WEIGHT)[WEIGHT])[members[0]], len(names)) > 0)
        if self.empty_target_action == "error" and refused.any() and not job.is_batch:
            raise formulas.no_positive(as_id(ids[int(np.argmax(refused))], "indexes"))
        values = formulas.fill_empty(values_under(ties), empty[:, None], self.empty_target_action)
        terms = {metric._term_name(): own.copy() for metric, own in zip(job.metrics, values.T, strict=True)}
        check = TieCheck(ranking.tied, lambda some, ties: values_under(ties)[some])
        order_decides = check.order_decides(job, ties)
        if self.ties is None and not self._graded and not order_decides:
            check.warn_if_decisive(job, ~empty, ", ".join(dict.fromkeys(m._known_as() for m in job.metrics)))
        return Units(terms, ids, {"order decides": order_decides}, int(np.isnan(values[:, 0]).sum()), members)

    def _term_name(self) -> str:
        return config.call(*self._owner())

    def finish(self, data: Data) -> Any:
        if data.facts["order decides"]:
            data.warn(f"{type(self).__name__}: {ORDER_DECIDES}", InexactWarning)
        rows, weights = data.weighted(name := self._term_name())
        values = host(rows[name])
        counted = ~np.isnan(values)
        if not counted.any():
            return data.undefined(0.0)
        if callable(self.aggregation):
            repeated: Any = data.ordered(name)[name]
            return self.aggregation(repeated[~repeated.isnan()], dim=None)
        values, kept = values[counted], None if weights is None else host(weights)[counted]
        if self.aggregation in ("min", "max"):
            return values.min() if self.aggregation == "min" else values.max()
        return averages.mean(values, kept) if self.aggregation == "mean" else averages.middle(values, kept)[0]

    def _why_no_interval(self) -> str | None:
        return EXTREME if self.aggregation in ("min", "max") else None

    def _closed_form(self) -> str | None:
        return "wilson" if type(self)._formula is formulas.hit and self.aggregation == "mean" else None

    def _unit_values(self, data: Data) -> UnitValues:
        return UnitValues(host(data.ordered(name := self._term_name())[name]))


def _row_numbers(column: Any) -> np.ndarray:
    """For each entry of `_flat`, the row that it came from."""
    return np.repeat(np.arange(len(column)), column.shape[1] if isinstance(column, Tensor) else [*map(len, column)])


def _flat(column: Any) -> Any:
    if isinstance(column, Tensor):
        return column.reshape(-1)
    if all(isinstance(row, Tensor) for row in column):
        return columns.join(column)
    return [each for row in column for each in (row.tolist() if isinstance(row, Tensor) else [row])]


def _trec_places(job: Job, preds: Any) -> np.ndarray:
    """Collective. For each entry of `_flat`, the place of its sample's id in trec_eval's order."""
    ids = job.ordered(ID)[ID] if job.has_ids else np.arange(len(preds))
    return np.argsort(trec_order(ids))[_row_numbers(preds)]

"""Retrieval metrics by name, from a run: the scores that any retriever or reranker gave to pairs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from ..core import Data, Job, RowKeywords, Units
from ..core.checks import ValidateArgs
from ..core.hints import FEW_ROWS, UnitValues
from ..core.identity.cursor import Placement
from ..core.identity.ids import id_kind
from ..core.inputs import as_ids, as_owner, as_sample_ids, check_nan, same_rows
from ..core.members import with_weights
from ..core.options import one_of, positive_number
from ..core.rows import given_row_keywords
from ..core.state import columns
from ..core.state.annotations import annotations
from ..core.state.columns import CLUSTER, ID, SLICE, WEIGHT, Chunk, Column
from ..core.subjobs import job_of
from ..errors import InputError, warn
from ..kernels.arrays import host, native
from ..kernels.dispatch import send
from ._engine import averages, packed_ids, run_rows
from ._engine.formulas import Measure, hit, judged
from ._engine.named import NamedMetric, NamedMetrics
from ._engine.positives import runs_of
from ._engine.run_inputs import ScoredPairs, as_scored_pairs
from ._engine.run_ranking import LARGE_TIE, RunQrels, RunRanking
from ._engine.run_rows import DOCUMENT, NO_DOCUMENT, PADDING, QUERY, SCORE, SCORED, STATUS
from ._engine.ties import MANY, TIES, Ties

_KINDS = ("kind of query id", "kind of document id")  # facts
_ENOUGH_QUERIES = 10  # for a doubt about a run's ids, which in fewer could be chance


class _Evaluated(NamedTuple):
    """What one rank found for its queries."""

    queries: np.ndarray  # the places of the judged ones in `qrels.queries`
    values: np.ndarray  # a row for each name
    unjudged: int
    answered: int  # this and the next three count queries; see `RunRanking`
    collapsed: int
    saturated: int
    found_themselves: int
    found_judged: bool  # whether any retrieved a document that is judged for it
    first_query: list[Any]  # for messages, one id
    a_document: list[Any]  # one id, or none
    near_miss: tuple[Any, Any] | None  # as in `Matches`


class RunMetric(NamedMetric):
    """One named metric of a run: a member of `RunMetrics`, which describes the arguments."""

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _without_copies = staticmethod(run_rows.without_copies)

    def __init__(
        self,
        measure: str,
        *,
        qrels: Mapping[Any, Any],
        relevance_level: float = 1,
        complete: bool | None = None,
        ties: Ties | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.measure, self.qrels, self.validate_args = measure, _as_qrels(qrels), validate_args
        self.relevance_level = positive_number(relevance_level, "relevance_level")
        self.complete = one_of(complete, (None, False, True), "complete")
        self.ties = one_of(ties, (None, *TIES), "ties")
        _check_measure(measure, self.qrels, self.relevance_level)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__({**attributes, "qrels": _as_qrels(attributes["qrels"])})

    def _described_arguments(self) -> dict[str, str]:
        return {"qrels": repr(self.qrels), "complete": repr(bool(self.complete)), "ties": repr(self.ties or "trec")}

    def _check_owner(self, name: str, arguments: dict[str, str]) -> None:
        """No argument has a part in what is stored."""
        super()._check_owner(name, {})

    def update(self, query_ids: Any, doc_ids: Any = None, scores: Any = None, **rows: Unpack[RowKeywords]) -> None:
        """Stores scored pairs. Ids are strings or integers, as in `qrels`, and a higher score is better.

        The arguments hold N pairs; or (Q,) queries with (Q, K) documents and scores, which may be lists of different
        lengths; or one query with its documents and scores, which may be empty. Or `query_ids` alone is a dict,
        `{query id: {document id: score}}`. `sample_weight`, `slices` and `cluster` have a value for each query id
        that is given. `index` and `part` have no effect, since the pair says which row it is.
        """
        pairs, keywords = as_scored_pairs(query_ids, doc_ids, scores), given_row_keywords(None, rows)
        owner, samples = keywords.get("owner"), None
        if "index" in keywords:
            samples = len(as_sample_ids(keywords["index"], owner, len(pairs.queries)))
        if owner is not None:
            same_rows(query_ids=pairs.queries, owner=(owner := as_owner(owner, samples)))
        if not len(pairs.queries):
            return
        self._check_kinds(
            packed_ids.kind(pairs.queries), packed_ids.kind(pairs.documents) if len(pairs.scores) else None
        )
        given = {
            QUERY: pairs.queries,
            STATUS: torch.from_numpy(self._statuses(len(pairs.queries), owner)),
            **annotations(keywords, len(pairs.queries), owner, samples),
        }
        if len(pairs.scores):
            chunk = {name: pairs.for_each_pair(column) for name, column in given.items()}
            self._store(chunk, pairs.documents, self._checked_scores(pairs, chunk))
        if pairs.sizes is not None and (empty := np.flatnonzero(pairs.sizes == 0)).size:
            chunk, zeros = columns.take_all(given, empty), torch.zeros(len(empty), dtype=torch.int64, device="cpu")
            documents = packed_ids.packed([""] * len(empty)) if isinstance(self.qrels.documents[0], str) else zeros
            self._store({**chunk, STATUS: (zeros + NO_DOCUMENT).byte()}, documents, zeros.bool())

    def _placement(self) -> Placement | None:
        """The samples of the tracked batch, if any. It notes the pass, so that `compute` checks that it was whole."""
        if (cursor := self._cursor) is None or cursor.draw is None:
            return None
        try:
            placement = cursor.placement()
        except InputError:  # the pairs do not need a loader that can be tracked
            return None
        cursor.origin.fed.update(map(id, self._siblings()))
        if cursor.step == 0 and self._state.number_of(cursor.origin) is None:  # reset since the loop began
            self._set(_state=self._state.begin(cursor.origin))
        return placement

    def _statuses(self, count: int, owner: np.ndarray | None) -> np.ndarray:
        """Marks the padding of a tracked batch; or, where the rows do not line up with it, all that may be padding."""
        if (placement := self._placement()) is None or placement.real is None:
            return np.full(count, SCORED, np.uint8)
        if owner is None and count != len(placement.indices):
            return np.full(count, PADDING, np.uint8)
        is_real = np.isin(np.arange(count) if owner is None else owner, placement.real)
        return np.where(is_real, SCORED, PADDING).astype(np.uint8)

    def _checked_scores(self, pairs: ScoredPairs, chunk: Chunk) -> Tensor:
        scores, weights = pairs.scores, chunk.get(WEIGHT)
        if isinstance(weights, Tensor) and not weights.all():
            scores = scores.masked_fill(send(weights == 0, scores.device), 0)
        if self.validate_args:
            check_nan(self.validate_args, native(scores), "scores")
        return scores

    def _store(self, chunk: Chunk, documents: Column, scores: Tensor) -> None:
        slices = {name.removeprefix(SLICE): keys for name, keys in chunk.items() if name.startswith(SLICE)}
        # With `index=` the core does not track the rows, and leaves their copies to `_without_copies`.
        one_id = torch.zeros(1, dtype=torch.int64, device="cpu").expand(len(scores))
        self.accumulate(
            {QUERY: chunk[QUERY], DOCUMENT: documents, SCORE: scores, STATUS: chunk[STATUS]},
            facts=dict(zip(_KINDS, map(packed_ids.kind, (chunk[QUERY], documents)), strict=True)),
            index=one_id,
            sample_weight=chunk.get(WEIGHT),
            slices=slices or None,
            cluster=chunk.get(CLUSTER),
        )

    def _check_kinds(self, *kinds: str | None) -> None:
        """Takes the kinds of the run's query ids and document ids, as far as they are known."""
        for side, kind, ids in zip(
            ("query", "document"), kinds, (self.qrels.queries, self.qrels.documents), strict=True
        ):
            if kind not in (None, id_kind(ids)):
                to = ["int" if (each or kind) == "integers" else "str" for each in kinds]
                raise InputError(
                    f"The {side} ids in `qrels` are {id_kind(ids)} (such as {ids[0]!r}), but those of the run are "
                    f"{kind}, so none can match. Convert one to the other, as in {{{to[0]}(q): {{{to[1]}(d): grade "
                    "for d, grade in grades.items()} for q, grades in qrels.items()}."
                )

    def derive_key(self) -> tuple[Any, ...]:
        return self.qrels, self.relevance_level, self.complete, self.ties

    def derive(self, job: Job) -> Units:
        """Each rank ranks its own queries. The units are the judged queries that count, and have their weights."""
        self._check_kinds(*(job.facts[kind] for kind in _KINDS))
        job, is_whole = job.with_weights(), not (job.is_batch or job.partial)
        chunks = [columns.moved(chunk, "cpu") for chunk in job.chunks()]
        if job.is_batch:
            chunks = run_rows.distinct_pairs(chunks, self.duplicates == "first")
        names = list(dict.fromkeys(metric.measure for metric in job.metrics))
        own, few_rows = self._evaluate(chunks, names) if chunks else (None, [])
        parts = [_Evaluated(*part) for part in job.gather(own) if part]
        arrived = np.concatenate([part.queries for part in parts])
        missing = np.setdiff1d(self.qrels.query, arrived) if is_whole else arrived[:0]
        doubts = self._doubts(parts, len(arrived), missing) if is_whole else []

        counted = np.sort(arrived)
        if self.complete and len(missing):
            if job.weighted:
                raise InputError(
                    f"With complete=True the query {self.qrels.queries[missing[0]]!r} counts, but it never came, so it "
                    "has no weight. Pass each such query with no documents: update(query_id, [], [], sample_weight=w)."
                )
            counted = np.union1d(arrived, missing)
            few_rows += [] if job.peers.rank else [{ID: torch.from_numpy(missing)}]
        values = np.zeros((len(names), len(counted)))
        values[:, counted.searchsorted(arrived)] = np.concatenate([part.values for part in parts], 1)
        ids = as_ids(columns.take(self.qrels.queries, counted))
        units = Units(dict(zip(names, values, strict=True)), ids, {}, sum(part.unjudged for part in parts))
        if not len(counted):
            return units._replace(terms={}, ids=None)
        few = job_of(job, [run_rows.stream_of(few_rows)] if few_rows else [], job.peers).with_weights()
        query = counted.searchsorted(host(few.ordered(ID)[ID]))
        facts = {FEW_ROWS: few._ledger, "doubts": doubts}
        return with_weights(units._replace(facts=facts, members=(range(len(query)), query)), few)

    def _evaluate(self, chunks: list[Chunk], names: list[str]) -> tuple[_Evaluated, list[Chunk]]:
        """The values of this rank's queries, and the rows that stand for them."""
        ids, query, documents, given, status = run_rows.Rows.of(chunks)
        known, asked, near_miss = self.qrels.query_ids.match(ids)
        is_judged = runs_of(asked, self.qrels.query)[1] > 0
        known, asked = known[is_judged], asked[is_judged]
        renumbered = np.full(len(ids), -1)
        renumbered[known] = np.arange(len(known))
        query, scores = renumbered[query], host(given)
        few_rows = run_rows.few_rows(chunks, query, asked)
        if np.isnan(scores).any():
            raise InputError("`scores` must not be NaN. With validate_args=True, update names the first such row.")
        if not (ranks := (query >= 0) & (status != NO_DOCUMENT)).all():
            query, documents, scores = query[ranks], documents[ranks], scores[ranks]
        ranking = RunRanking(self.qrels, asked, query, documents, scores, self.relevance_level, self.ties or "trec")
        hits = ranking.hits
        # The scores of a query of weight 0 were stored as zeros, and are no sign of a collapse.
        weightless = [host(few[ID])[columns.weights(few) == 0] for few in few_rows]
        counts = ~np.isin(asked, np.concatenate([asked[:0], *weightless]))
        evaluated = _Evaluated(
            queries=asked,
            values=np.stack([np.where(each.empty(hits), 0.0, each(hits)) for each in map(Measure.named, names)]),
            unjudged=len(ids) - len(asked),
            answered=int(counts[ranking.answered].sum()),
            collapsed=int(counts[ranking.collapsed].sum()),
            saturated=int(counts[ranking.saturated].sum()),
            found_themselves=ranking.found_themselves,
            found_judged=bool(hits.judged and len(hits.judged.query)),
            first_query=packed_ids.unpacked(ids[:1]),
            a_document=packed_ids.unpacked(documents[:1]),
            near_miss=near_miss or ranking.near_miss,
        )
        return evaluated, few_rows

    def _doubts(self, parts: list[_Evaluated], arrived: int, missing: np.ndarray) -> list[str]:
        """Warnings about a whole run. One that has none of the judged queries is refused."""
        qrels, doubts = self.qrels, []
        if not arrived:
            raise InputError(
                f"No query of the run (such as {min(part.first_query for part in parts)[0]!r}) is judged in `qrels` "
                f"(which has {qrels.queries[0]!r}). Use the same ids in both, and the qrels of this split."
            )
        if near_misses := [part.near_miss for part in parts if part.near_miss]:
            judged_id, run_id = min(near_misses)
            doubts.append(
                f"the run's id {run_id!r} is not judged, but nearly matches {judged_id!r} in `qrels`. Strip the ids, "
                'and open text files with encoding="utf-8-sig", as read_run and read_qrels do.'
            )
        if self.complete is None and len(missing):
            doubts.append(
                f"{len(missing):,} of the {len(missing) + arrived:,} judged queries, such as "
                f"{qrels.queries[missing[0]]!r}, are not in the run, so the value is that of the other {arrived:,}. "
                "Check their ids. If the run lacks them on purpose, pass complete=True to score them 0, or "
                "complete=False to leave them out."
            )
        if 2 * (found_themselves := sum(part.found_themselves for part in parts)) > max(arrived, _ENOUGH_QUERIES):
            doubts.append(
                f"{found_themselves:,} of the {arrived:,} queries retrieved their own id first, so they seem to be in "
                "the corpus. Drop those rows, as BEIR does; or, if they are meant to count, judge them in `qrels`."
            )
        retrieved = [each for part in parts for each in part.a_document]
        if arrived >= _ENOUGH_QUERIES and retrieved and not any(part.found_judged for part in parts):
            doubts.append(
                f"none of the documents that {arrived:,} queries retrieved is judged. Check that the run names them "
                f"({retrieved[0]!r}) as `qrels` does ({qrels.documents[0]!r}), and not by their position in an index."
            )
        collapsed, answered = sum(part.collapsed for part in parts), sum(part.answered for part in parts)
        if self.ties is None and 2 * collapsed > answered:
            doubts.append(
                f"in {collapsed:,} of the {answered:,} queries that retrieved a positive, it has the same score as "
                "nearly all other documents, so their ids decide the value. Check the scores, which are compared as "
                'float32. To accept that, pass ties="trec"; ties="pessimistic" gives a lower bound.'
            )
        elif self.ties is None and (saturated := sum(part.saturated for part in parts)) > MANY * answered:
            doubts.append(
                f"in {saturated:,} of the {answered:,} queries that retrieved a positive, it shares the top score in a "
                f"tie of {LARGE_TIE} or more documents, so their ids decide the value. If a sigmoid has saturated, "
                'pass the logits. To accept the ties, pass ties="trec"; ties="pessimistic" gives a lower bound.'
            )
        return doubts

    def finish(self, data: Data) -> float:
        if self.measure not in data:
            return math.nan
        for doubt in data.facts["doubts"]:
            data.warn(f"{self._known_as()}: {doubt}")
        rows, weights = data.weighted(self.measure)
        values = host(rows[self.measure])
        return averages.mean(values, None if weights is None else host(weights)) if len(values) else math.nan

    def _closed_form(self) -> str | None:
        return "wilson" if Measure.named(self.measure).formula.value is hit else None

    def _unit_values(self, data: Data) -> UnitValues | None:
        return UnitValues(host(data.ordered(self.measure)[self.measure])) if self.measure in data else None


class RunMetrics(NamedMetrics):
    """Any number of metrics of a run, equal to trec_eval's. The results' keys are the names as given.

    A row is identified by its (query, document) pair, and counts once however often and wherever it arrives, so this
    needs neither `track` nor `index=`. The value is the mean over the queries that are in both the run and `qrels`.
    A query without a positive scores 0. See `RunMetric.update` for the forms of a batch.

    Args:
        names: such as `"map"`, `"ndcg@10"`, `"ir_recall@1000"`, or trec_eval's `"P_10"`.
        qrels: `{query id: {document id: grade}}`, as `read_qrels` returns it.
        relevance_level: the least grade of a positive. nDCG uses the grades themselves.
        complete: judged queries that are not in the run score 0 (True), or are left out (False). By default they are
            left out with a warning.
        ties: equal scores go to the higher document id as a string, and scores are compared as float32 (`"trec"`);
            or to the lower id (`"index"`); against the positives (`"pessimistic"`) or for them (`"optimistic"`). The
            default is `"trec"`, with a warning if the scores have collapsed or saturated.
        prefix: put before each key, as in any `MetricCollection`.
        postfix: put after each key.
        **kwargs: `validate_args`, and the keywords of every `ExactMetric`. Two scores for one pair that differ by more
            than rounding are an error, unless `duplicates="first"` keeps the one that ranks first.

    Examples:
        >>> metrics = RunMetrics(["map", "P@1"], qrels={"q1": {"a": 1, "b": 1}, "q2": {"c": 1}})
        >>> metrics.update(["q1", "q1", "q2", "q2"], ["a", "c", "a", "c"], [2.0, 1.0, 0.9, 0.3])
        >>> {name: value.item() for name, value in metrics.compute().items()}
        {'map': 0.5, 'P@1': 0.5}
        >>> metrics.per_query()["P@1"]
        tensor([1., 0.], dtype=torch.float64)
    """

    def __init__(
        self,
        names: Sequence[str],
        qrels: Mapping[Any, Any],
        *,
        relevance_level: float = 1,
        complete: bool | None = None,
        ties: Ties | None = None,
        prefix: str | None = None,
        postfix: str | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"qrels": _as_qrels(qrels), "relevance_level": relevance_level, "complete": complete, "ties": ties}
        members = {name: RunMetric(name, **kwargs) for name in self._names(names, ["map", "ndcg@10"])}
        super().__init__(members, prefix, postfix)

    def per_query(self) -> dict[str, Tensor | list[str]]:
        """The last `compute` for each query that counted, in id order: `"index"`, and a column per name."""
        return self._members()[0]._per_query()


def _as_qrels(qrels: Any) -> RunQrels:
    return qrels if isinstance(qrels, RunQrels) else RunQrels(qrels)


def _check_measure(name: str, qrels: RunQrels, level: float) -> None:
    measure = Measure.named(name, has_qrels=True)
    if measure.percent or measure.formula.is_position:
        raise InputError(f"{name!r} needs the ranking of the whole corpus, which a run lacks. Use mrr or hit_rate@k.")
    if (best := qrels.grade.max()) < level and not (measure.formula.graded or measure.formula.value is judged):
        warn(
            f"No grade in `qrels` reaches relevance_level={level:g}, so {name} is 0. The highest is {best:g}.",
            UserWarning,
        )

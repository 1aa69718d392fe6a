"""Nearest neighbours, and classification by their votes."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..core import Data, Job, Units
from ..core.compat.eager import without_compile_or_autocast
from ..core.hints import UnitValues
from ..core.memory import default_memory
from ..core.options import one_of, positive_number, whole_number
from ..errors import InputError
from ..kernels.dispatch import where_float64_works, widest_float
from ..search import (
    BACKENDS,
    DISTANCES,
    NO_EXCLUSIONS,
    Exclusions,
    PackedBits,
    Pairs,
    Space,
    Vectors,
    check_backend,
    choose_backend,
    nearest,
)
from ..search.pairs import places
from ..search.vectors import spans
from ._engine.inputs import as_embeddings, as_packed_bits
from ._engine.placement import GalleryPlacement
from ._engine.relevance import Relevance
from ._engine.table import Table
from .queries import QueryMetric, Scores


class KNNAccuracy(QueryMetric):
    """The fraction of queries whose k nearest gallery rows vote for their label.

    A tied vote goes to the lowest label. A query whose label is not in the gallery has no positive, so it is
    skipped; `empty_target_action="neg"` counts it as wrong, as scikit-learn does.

    Args:
        k: how many neighbours vote; all, if the gallery has fewer.
        temperature: None for equal votes; else a vote weighs `exp(similarity / temperature)`. Under `"l2"` the
            similarity is minus the distance.
        **options: those of `QueryMetric`, without `radius` and `qrels`.

    Examples:
        >>> KNNAccuracy(k=1)([[0.0], [1.0], [3.0], [7.0]], [0, 0, 1, 1])
        tensor(0.7500, dtype=torch.float64)
    """

    def __init__(self, k: int = 20, temperature: float | None = None, **options: Any) -> None:
        for name in ("radius", "qrels"):
            if options.get(name) is not None:
                raise InputError(f"KNNAccuracy votes by label, so it takes no `{name}`. Use RetrievalMetrics.")
        super().__init__(**options)
        self.k = whole_number(k, "k")
        self.temperature = None if temperature is None else positive_number(temperature, "temperature")

    def _needs_labels(self) -> str:
        return "KNNAccuracy"

    def _units(self, job: Job, relevance: Relevance, table: Table, scores: Scores) -> Units:
        return self._queries({"correct": self._filled(scores.values[:, 0])}, relevance, table)

    def finish(self, data: Data) -> float:
        return self._averaged(data, "correct")

    def _closed_form(self) -> str | None:
        return "wilson" if self.average == "query" else None

    def _unit_values(self, data: Data) -> UnitValues | None:
        return self._query_values(data, "correct")

    def _score(
        self, job: Job, relevance: Relevance, placement: GalleryPlacement, chosen: np.ndarray, ties: str
    ) -> Scores:
        assert relevance.labels is not None
        own, labels = relevance.labels
        k, (right, tied) = min(self.k, relevance.size), (outcome := np.zeros((2, len(own))))

        def only(positive: bool) -> Exclusions:
            excluded = relevance.exclusions.holds
            return Exclusions(lambda q, g: excluded(q, g) | ((own[q] == labels[g]) != positive), relevance.size)

        # To break ties by label, the nearest rows with the query's label and without it are searched separately.
        rules = [relevance.exclusions] if ties == "index" else [only(True), only(False)]
        for queries, found in placement.neighbours(chosen, k + 1, *rules):
            if ties != "index":
                late = (own[queries[found.query]] == labels[found.row]) == (ties == "pessimistic")
                found = found.take(found.order(late * relevance.size + found.row))
            beyond = np.flatnonzero(places(found.query) == k)
            tied[queries[found.query[beyond]]] = found.key[beyond] == found.key[beyond - 1]
            found = found.take(places(found.query) < k)
            weights = np.ones(len(found.row))
            if self.temperature is not None:
                similarity = placement.distance.similarity(found.key)
                best = similarity[np.arange(len(weights)) - places(found.query)]
                weights = np.exp((similarity - best) / self.temperature)  # relative to the best, to avoid overflow
            classes, label = np.unique(labels[found.row], return_inverse=True)
            ballots, ballot = np.unique(found.query * len(classes) + label, return_inverse=True)
            votes = np.bincount(ballot, weights)
            winners = Pairs(*np.divmod(ballots, max(1, len(classes))), -votes).best(1)
            right[queries[winners.query]] = own[queries[winners.query]] == classes[winners.row]
        right, tied = placement.pool(outcome)[:, chosen]
        right[relevance.counts(chosen, placement.memory // 512) == 0] = np.nan
        return Scores(right[:, None], tied > 0)


@without_compile_or_autocast
def nearest_neighbors(
    queries: Any,
    gallery: Any,
    k: int,
    distance: Literal["l2", "cosine", "dot", "hamming"] = "l2",
    backend: Literal["auto", "kdtree", "faiss", "torch"] = "auto",
) -> tuple[Tensor, Tensor]:
    """The k nearest gallery rows of each query, decided in float64; ties go to the lower row. Not collective.

    Returns:
        Distances (`"l2"`, not squared; `"hamming"`) or similarities (`"cosine"`, `"dot"`) as float64, and row
        numbers as int64, best first, both of shape (queries, min(k, gallery rows)) and on the queries' device.

    Examples:
        >>> nearest_neighbors([[0.0, 0.0]], [[3.0, 4.0], [1.0, 0.0], [0.0, 1.0]], k=2)
        (tensor([[1., 1.]], dtype=torch.float64), tensor([[1, 2]]))
    """
    one_of(distance, list(DISTANCES), "distance")
    check_backend(one_of(backend, BACKENDS, "backend"))
    kind, same = PackedBits if distance == "hamming" else Vectors, gallery is queries
    if kind is PackedBits:
        (queries, dtype), (gallery, other) = as_packed_bits(queries, "queries"), as_packed_bits(gallery, "gallery")
        if dtype and other and dtype != other:
            raise InputError(f"The bits of `queries` are {dtype} but those of `gallery` {other}. Pack both in one way.")
    left = as_embeddings(queries, "queries")
    right = left if same else as_embeddings(gallery, "gallery")
    if not len(right):
        raise InputError("The gallery is empty, so no query has a neighbour.")
    if len(left) and left.shape[1] != right.shape[1]:
        raise InputError(f"`queries` have {left.shape[1]} dimensions but `gallery` has {right.shape[1]}.")
    k, device = min(whole_number(k, "k"), len(right)), left.device
    rows = kind([where_float64_works(right)])
    asked = rows if left is right else kind([left.to(rows.device)])
    metric = DISTANCES[distance]([(*side.extent, side.signs_only) for side in (asked, rows)])
    memory = default_memory(rows.device)
    chosen = choose_backend(backend, len(left), len(right), rows.dim, k, distance, rows.device)
    found = Pairs.join(
        [
            nearest(
                Space(asked if len(span) == len(asked) else asked.subset(span), rows, metric, memory, rows.device),
                k,
                NO_EXCLUSIONS,
                chosen,
            )
            for span in spans(len(asked), max(1, memory // (160 * k)))
        ]
    )
    values = torch.from_numpy(metric.measure(found.key)).to(widest_float(device))
    return values.view(-1, k).to(device), torch.from_numpy(found.row).view(-1, k).to(device)

"""One update's contributions, checked and sorted into terms and columns."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...kernels.arrays import allocate, beside, is_large
from ...kernels.histograms import add_by_bin
from ..checks import Invalid
from ..identity.fingerprints import Fingerprints, fingerprints
from ..identity.hashing import digest, mix
from ..identity.marks import Mark
from ..inputs import as_ids, as_owner, as_part, as_sample_ids, common_rows, same_rows
from . import columns
from .annotations import annotations
from .columns import DIGEST, ID, SUBROW, WEIGHT, Chunk, Column
from .streams import StreamState
from .totalling import EXTRA_WEIGHT, Spec, Term, Total, extra_weight, stored_total

# What an aggregator was given: a number without any dimension, or a tensor.
Given = Literal["number", "tensor"] | None

_UNMARKED, _WEIGHTED = frozenset[str](), frozenset([Mark.WEIGHTED])


class Batch:
    """What the rows of one update contribute, and what the user said of who they are.

    Attributes:
        size: the number of rows.
        ids: those of `index=`: one for each row, or with `owner` one for each sample.
        owner: for each row, the position of its sample. The rows have been sorted by it.
        annotations: the columns of `sample_weight=`, `slices=` and `cluster=`.
        keeps_samples: whether the state is to keep what each row adds to the totals.
        invalid: in a `forward`, the counts of its deferred checks.
    """

    __slots__ = (
        "annotations",
        "columns",
        "facts",
        "given",
        "ids",
        "ignore",
        "invalid",
        "keeps_samples",
        "owner",
        "part",
        "preds",
        "size",
        "specs",
        "target",
        "terms",
    )

    def __init__(
        self,
        contributions: Mapping[str, Term | Column],
        preds: Column | None,
        target: Column | None,
        ignore: int | None,
        rows: Mapping[str, Any],
        facts: dict[str, Any],
        given: Given = None,
        keeps_samples: bool = False,
    ) -> None:
        self.annotations: Chunk = {}
        self.invalid: Invalid | None = None
        self.keeps_samples = keeps_samples
        self.terms: dict[str, Term] = {}
        self.columns: Chunk = {}
        self.specs: dict[str, Spec] = {}
        self.preds, self.target, self.ignore, self.facts, self.given = preds, target, ignore, facts, given
        index, part, owner = rows.get("index"), rows.get("part"), rows.get("owner")
        self.part = None if part is None else as_part(part)
        inputs: list[Any] = [target]
        for name, item in contributions.items():
            if isinstance(item, Term):
                self.terms[name], self.specs[name] = item, item.spec
                inputs.append(item.elements)
            elif isinstance(item, (Tensor, list)):
                self.columns[name] = item
                inputs.append(item)
            else:
                raise InputError(f"{name!r} is a {type(item).__name__}; contribute a Sum, a Count or a tensor.")
        size = common_rows(inputs)
        self.owner: np.ndarray | None = None
        if owner is None:
            self.ids = ids = None if index is None else as_ids(index, size)
            fits = ids is None or size == (len(ids) if type(ids) is list else ids.shape[0])  # type: ignore[union-attr]
            self.size = size if size and fits else self._checked_size(contributions)
            return
        self.ids = None if index is None else as_sample_ids(index, owner, size)
        self.owner = as_owner(owner, None if self.ids is None else len(self.ids))
        self.size = size if size and len(self.owner) == size else self._checked_size(contributions)
        if (self.owner[1:] < self.owner[:-1]).any():
            self._sort(np.argsort(self.owner, kind="stable"))

    def annotate(self, rows: Mapping[str, Any], tracked_samples: int | None) -> None:
        """Takes in `sample_weight=`, `slices=` and `cluster=`."""
        samples = tracked_samples if self.ids is None else len(self.ids)
        self.annotations = annotations(rows, self.size, self.owner, samples)
        if WEIGHT in self.annotations:
            self.terms = {name: term.weighted_by(self.annotations[WEIGHT]) for name, term in self.terms.items()}

    @property
    def marks(self) -> frozenset[str]:
        return _WEIGHTED if WEIGHT in self.annotations else _UNMARKED

    @property
    def keeps_rows(self) -> bool:
        return self.keeps_samples or bool(self.columns)

    def _checked_size(self, contributions: Mapping[str, Term | Column]) -> int:
        named = {f"the batch's {name}": item for name, item in contributions.items()}
        size = same_rows(target=self.target, **named, owner=self.owner)
        if self.owner is None and self.ids is not None and size not in (-1, len(self.ids)):
            raise InputError(
                f"This update has {size} rows but `index` has {len(self.ids)}. Pass an id for each row or, where a "
                "sample has several rows, one for each sample and also owner=, the position in `index` of each row's "
                "sample."
            )
        return max(size, 0)

    def _sort(self, order: np.ndarray) -> None:
        assert self.owner is not None
        self.owner, self.columns = self.owner[order], columns.take_all(self.columns, order)
        self.terms = {name: term.take(order) for name, term in self.terms.items()}
        self.preds, self.target = (
            None if each is None else columns.take(each, order) for each in (self.preds, self.target)
        )

    def samples(self) -> int:
        return self.size if self.owner is None else int(np.count_nonzero(np.diff(self.owner, prepend=-1)))

    def subrows(self) -> np.ndarray:
        """Each row's number within its sample."""
        assert self.owner is not None
        return np.arange(self.size) - np.searchsorted(self.owner, self.owner)

    def keys(self) -> Chunk:
        """The column that says who the rows are, by `index=`."""
        if self.ids is None:
            return {}
        return {ID: self.ids if self.owner is None else columns.take(self.ids, self.owner)}

    def totals(self, rows: np.ndarray | None = None) -> dict[str, Total]:
        totals = {}
        for name, term in self.terms.items():
            totals[name] = (term if rows is None else term.take(rows)).deferred()
        if self.annotations and (weights := self.annotations.get(WEIGHT)) is not None:
            totals[WEIGHT] = extra_weight(weights if rows is None else columns.take(weights, rows))  # type: ignore[arg-type]
        return totals

    def kept(self) -> Chunk:
        """What a state keeps of each row. These are copies without a graph, since the caller may reuse its buffers."""
        chunk = {name: _owned(column) for name, column in self.columns.items()}
        if self.keeps_samples:
            for name, term in self.terms.items():
                chunk.update(term.stored(name))
            if self.target is not None:
                digests = digest(self.target, self.ignore)
                chunk[DIGEST] = digests if self.owner is None else _digests_of_samples(digests, self.subrows())
        if self.owner is not None:
            chunk[SUBROW] = torch.from_numpy(self.subrows())
        chunk.update(self.annotations)
        return chunk

    def fingerprints(self, rows: np.ndarray | None) -> Fingerprints:
        """Where `accumulate` was not given the predictions, the contributions stand in for them."""
        same_rows(preds=self.preds, **{"the batch": range(self.size)})
        kept = [column for name, column in self.columns.items() if name != columns.ROLE]
        inputs = [*(term.elements for term in self.terms.values()), *kept] if self.preds is None else [self.preds]
        detached = [each.detach() if isinstance(each, Tensor) else each for each in inputs]
        return fingerprints(detached, self.target, self.ignore, rows)

    def as_given(self) -> StreamState:
        """These rows alone, padding and all."""
        totals = {name: term.total() for name, term in self.terms.items()}
        if marks := self.marks:
            totals[WEIGHT] = stored_total(WEIGHT, EXTRA_WEIGHT, self.annotations)
        fresh = ({**self.kept(), **self.keys()},) if self.columns else ()
        return StreamState(self.size, self.size, totals, 0, 0, -1, "anonymous", (), 0, (), fresh, marks)


def _owned(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.detach() if value.requires_grad else value
        if is_large(value):
            return allocate(value.shape, value.dtype, value.device).copy_(value)
        return value.clone() if value.is_contiguous() else value.contiguous()
    return [_owned(row) if isinstance(row, Tensor) else row for row in value]


def _digests_of_samples(digests: Tensor, subrows: np.ndarray) -> Tensor:
    """At each sample's first row, a digest of all its rows. A sample of one row keeps that row's."""
    weights = np.where(subrows == 0, 1, mix(subrows).view(np.int64) | 1)
    first_rows = beside(np.arange(len(subrows)) - subrows, digests)
    return add_by_bin(torch.zeros_like(digests)[None], first_rows, digests * beside(weights, digests))[0]

"""A metric's value on each unit alone, without its weight. Every function here is collective."""

import itertools
import warnings
from collections.abc import Iterable, Iterator

import numpy as np
from torch import Tensor

from ..core import Data
from ..core.evaluation import derived_units
from ..core.hints import UnitValues
from ..core.state import columns
from ..core.state.columns import SUBROW, Chunk
from ..core.state.totalling import Term, stored_term
from ..core.subjobs import job_of
from ..distributed import ALONE, Peers
from ..kernels.arrays import host
from .population import DerivedUnits, Population, trusts
from .values import UNDEFINED_ERRORS, Layout


def known_values(population: Population) -> UnitValues | None:
    """The values of `population.units`, on every rank, if the metric has its own way to them."""
    metric, job = population.metric, population.job
    one_row_each = isinstance(population, DerivedUnits) or (job.keeps_rows and population.size == job.samples)
    if not (one_row_each and trusts(metric, "_unit_values")) or (units := population.units) is None:
        return None
    return metric._unit_values(Data(job, units))


def own_values(population: Population, layout: Layout) -> Iterator[np.ndarray]:
    """The rows of the values of this rank's samples or units, some at a time. Iterating is not collective."""
    metric, job = population.metric, population.job
    if isinstance(population, DerivedUnits):
        alone = (population.subset(np.array([row])) for row in range(len(population.rows.keys)))
        return (layout.strict_row(metric, unit.data)[None] for unit in alone)
    if not job.keeps_rows and (units := population.units) is not None and not units.terms:
        data, known = Data(job, units), dict[bytes, np.ndarray]()
        return itertools.chain.from_iterable(_from_totals(data, chunk, layout, known) for chunk in job.chunks())
    return _replayed(population, layout)


def _from_totals(data: Data, chunk: Chunk, layout: Layout, known: dict[bytes, np.ndarray]) -> Iterator[np.ndarray]:
    """`known` remembers the values of samples with one small contribution each, of which few differ as a rule."""
    metric = data._job.metrics[0]
    terms = {name: stored_term(name, spec, chunk) for name, spec in data._specs.items()}

    def value(start: int, end: int) -> np.ndarray:
        totals = {name: host(term.take(slice(start, end)).total()) for name, term in terms.items()}
        return layout.strict_row(metric, data._replicate(totals, end - start, None))

    parts = [part for term in terms.values() for part in term.parts if part is not None]
    spans = _spans(chunk)
    if len(spans) - 1 == columns.length(chunk) and has_one_element_each(terms.values()):
        if trusts(metric, "_element_values") and (values := metric._element_values(terms)) is not None:
            yield values[:, None]
            return
        if not any(part.is_floating_point() for part in parts):
            table = np.column_stack([host(part).reshape(-1).astype(np.int64) for part in parts])
            rows = table[:, 0] if len(parts) == 1 else table.view(f"V{table[0].nbytes}")[:, 0]
            _, firsts, places = np.unique(rows, return_index=True, return_inverse=True)
            for first in firsts.tolist():
                if (content := table[first].tobytes()) not in known:
                    known[content] = value(first, first + 1)
            yield np.stack([known[table[first].tobytes()] for first in firsts])[places]
            return
    yield from (value(start, end)[None] for start, end in itertools.pairwise(spans))


def has_one_element_each(terms: Iterable[Term]) -> bool:
    return all(not term.is_wide and term.elements.numel() == len(term) for term in terms)


def _replayed(population: Population, layout: Layout) -> Iterator[np.ndarray]:
    metric, job = population.metric, population.job
    for stream in job._ledger.owned:
        for chunk in stream.chunks:
            for start, end in itertools.pairwise(_spans(chunk)):
                sample: Chunk = {name: column[start:end] for name, column in chunk.items()}
                alone = job_of(job, [stream.holding([sample])], Peers(ALONE))
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")
                        row = layout.strict_row(metric, Data(alone, derived_units(metric, alone)))
                except UNDEFINED_ERRORS:
                    row = layout.row(None)
                yield row[None]


def _spans(chunk: Chunk) -> list[int]:
    """Where each sample's rows begin, and where the last ones end."""
    subrows, rows = chunk.get(SUBROW), columns.length(chunk)
    return [*np.flatnonzero(host(subrows) == 0).tolist(), rows] if isinstance(subrows, Tensor) else [*range(rows + 1)]

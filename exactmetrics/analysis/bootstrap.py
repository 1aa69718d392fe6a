"""A metric's value on bootstrap replicates of its units.

A replicate has the bits of the metric on physically repeated rows. Where one `derive` serves all replicates, only the
totals change, and the ranks share the calls of `finish`. Any other metric is replayed on rank 0.
"""

import functools
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..core import Count, Data, Job, Units
from ..core.compat.stock_wrappers import stock_warnings_on_every_rank
from ..core.evaluation import derived_units
from ..core.hints import EXTREME, SAMPLEWISE
from ..core.repetition import repeats
from ..core.state import columns
from ..core.state.columns import WEIGHT
from ..core.state.streams import StreamState
from ..core.state.totalling import EXTRA_WEIGHT, Term, by_place, stored_term
from ..core.subjobs import job_of, selected
from ..core.totals import total_weight
from ..distributed import ALONE, Peers
from ..errors import InputError
from . import draws
from .matrix import Replicates, TotalsMatrix
from .population import DerivedUnits, Population, trusts
from .run import Run
from .values import UNDEFINED_ERRORS, Layout

_MOST_BYTES = 2**30  # of the replicates' values, unless `max_memory` allows more
_STACKED_CELLS = 2**11  # larger totals take longer than the call of `finish` does

Result = np.ndarray  # a row for each replicate: its number, then the row of its value


def check_resamplable(population: Population, run: Run) -> None:
    metric = population.metric
    reason = metric._why_no_interval()
    if metric.lists_samples():
        reason = SAMPLEWISE
    elif any(spec.kind == "max" for spec in population.data._specs.values()):
        reason = EXTREME
    if reason is not None:
        raise InputError(f"{run.caller}() can give no interval for {metric._known_as()}: {reason}.")


def replicate_values(population: Population, layout: Layout, run: Run) -> np.ndarray:
    """Collective. The value's row for each replicate, with NaN where it is undefined."""
    if 8 * layout.size * run.replicates > max(run.memory, _MOST_BYTES):
        raise InputError(
            f"{run.replicates:,} replicates of a value of {layout.size:,} numbers take "
            f"{8 * layout.size * run.replicates / 1e9:.1f} GB. Ask for fewer `replicates`, or raise `max_memory`."
        )
    keys, units, peers = population.draw_keys(run), population.units, population.job.peers
    if units is None:
        work: Iterable[Iterator[Result]] = [_replayed(population, keys, layout, run)]
    else:
        work = _Reweighting(population, units, keys, layout, run).blocks()
    own = np.concatenate([np.zeros((0, 1 + layout.size)), *(each for some in work for each in run.paced(some, peers))])
    numbered = np.concatenate(peers.gather(own))
    return numbered[np.argsort(numbered[:, 0]), 1:]


def _numbered(number: int, row: np.ndarray) -> Result:
    return np.append(number, row)[None]


class _Reweighting:
    """Collective. Replicates from one `derive`, of which each rank finishes its share."""

    def __init__(self, population: Population, units: Units, keys: np.ndarray, layout: Layout, run: Run) -> None:
        job = population.job
        self._population, self._metric, self._layout, self._run = population, population.metric, layout, run
        self._unit_keys = population.per_unit(keys) if units.terms else keys[:0]
        self._data = Data(job, units)
        self._data._clusters = None if population.clusters is None else self._unit_keys
        self._matrices = _matrices(population, units, keys, self._unit_keys)
        self._share = slice(job.peers.rank, None, job.peers.size)

    def blocks(self) -> Iterator[Iterator[Result]]:
        """Collective. This rank's results, for as many replicates at a time as `max_memory` allows."""
        run, metric = self._run, self._metric
        each = sum(matrix.bytes_per_replicate for matrix in self._matrices) + len(self._unit_keys)
        step = min(draws.BLOCK, 1 << max(0, (run.memory // 3 // max(each, 1)).bit_length() - 1))
        small = sum(math.prod(spec.shape) for spec in self._data._specs.values()) <= _STACKED_CELLS
        stacks = small and metric._finishes_stacks() and trusts(metric, "_finishes_stacks")
        for start in range(0, run.replicates, step):
            numbers = range(start, min(start + step, run.replicates))
            totals = [matrix.totals(run.seed, numbers) for matrix in self._matrices]
            yield self._together(numbers, totals[0]) if stacks else self._one_by_one(numbers, totals)

    def _one_by_one(self, numbers: range, totals: list[Replicates]) -> Iterator[Result]:
        drawn = functools.cache(lambda: draws.counts(self._unit_keys, self._run.seed, numbers))  # few metrics need it
        for place in range(len(numbers))[self._share]:
            found = {name: total for block in totals for name, total in block[place].items()}

            def counts(place: int = place) -> np.ndarray:
                return drawn()[:, place]

            if isinstance(self._population, DerivedUnits):
                samples = self._population.weight_of(counts())
            else:
                samples = total_weight(by_place(found.pop(WEIGHT)), 0)[0]
            data = self._data._replicate(found, samples, counts)
            yield _numbered(
                numbers[place], self._layout.strict_row(self._metric, data) if samples else self._layout.row(None)
            )

    def _together(self, numbers: range, totals: Replicates) -> Iterator[Result]:
        if own := numbers[self._share]:
            found = totals[self._share]
            is_empty = ~np.any([total[0, 0] for total in by_place(found.pop(WEIGHT)).values()], 0)
            stack = self._data._replicate(found, math.nan, None)
            stack._is_stack = True
            rows = np.reshape(self._metric.finish(stack), (len(own), self._layout.size))
            yield np.column_stack([np.array(own), np.where(is_empty[:, None], np.nan, rows)])


def _matrices(population: Population, units: Units, keys: np.ndarray, unit_keys: np.ndarray) -> list[TotalsMatrix]:
    """Collective. One for the terms of the rows, which stay on their ranks, and one for those that `derive` made."""
    job, matrices = population.job, []
    weights = units.terms.get(WEIGHT)
    terms = {name: item.weighted_by(weights) for name, item in units.terms.items() if isinstance(item, Term)}
    if job._specs or not units.terms:
        blocks = (
            {
                **{name: stored_term(name, spec, chunk) for name, spec in job._specs.items()},
                WEIGHT: _ones(columns.length(chunk), chunk.get(WEIGHT)),
            }
            for chunk in job.chunks()
        )
        matrices.append(TotalsMatrix({**job._specs, WEIGHT: EXTRA_WEIGHT}, blocks, keys, job.weighted, job.peers))
    elif not isinstance(population, DerivedUnits):
        terms[WEIGHT] = _ones(len(unit_keys), weights)
    if terms:
        specs = {name: term.spec for name, term in terms.items()}
        matrices.append(TotalsMatrix(specs, [terms], unit_keys, weights is not None, Peers(ALONE)))
    return matrices


def _ones(rows: int, weights: Any) -> Term:
    """A term whose total is the number of rows, or their weight."""
    return Count(torch.zeros(rows, dtype=torch.uint8, device="cpu"), 1).weighted_by(weights)


def _replayed(population: Population, keys: np.ndarray, layout: Layout, run: Run) -> Iterator[Result]:
    """Collective when it is called, not when it is iterated. Rank 0 gets all results."""
    job = population.job
    own = [(stream.key, columns.moved(stream.chunks, "cpu")) for stream in job._ledger.owned]
    ranks = job.peers.on_first_rank([own, keys])
    if not ranks:
        return iter(())
    mode: Any = job._ledger.mode
    streams = [StreamState.of(mode, key, 0, 0, {}).holding(chunks) for rank, _ in ranks for key, chunks in rank]
    return _replays(job, streams, np.concatenate([keys for _, keys in ranks]), layout, run)


def _replays(job: Job, streams: list[StreamState], keys: np.ndarray, layout: Layout, run: Run) -> Iterator[Result]:
    """Derives and finishes each replicate anew. An error, or a warning that the whole data lacks, means undefined."""
    metric = job.metrics[0]

    def replay(counts: np.ndarray) -> tuple[Any, set[str]]:
        with warnings.catch_warnings(record=True) as caught, stock_warnings_on_every_rank():
            warnings.simplefilter("always")
            drawn = job_of(job, selected(streams, repeats(counts)), Peers(ALONE))
            value = metric._value_of(Data(drawn, derived_units(metric, drawn))._strictly())
        return value, {str(warning.message) for warning in caught}

    usual, misfits = replay(np.ones(len(keys), np.int64))[1], 0
    for number in range(run.replicates):
        counts = draws.counts(keys, run.seed, range(number, number + 1))[:, 0]
        try:
            value, said = replay(counts) if counts.any() else (None, set())
        except UNDEFINED_ERRORS:
            value, said = None, set()
        misfits += value is not None and not layout.fits(value)
        if misfits > 5 + number / 2:
            raise InputError(
                f"{run.caller}() can give no interval for {metric._known_as()}: the shape of its value changes with "
                "the samples, as that of a curve does."
            )
        yield _numbered(number, layout.row(value if said <= usual else None))


def percentiles(values: np.ndarray, level: float) -> tuple[np.ndarray, ...]:
    """For each column, the lower bound, median, upper bound and standard deviation of its values that are not NaN."""
    ordered, counts = np.sort(values, 0), np.count_nonzero(~np.isnan(values), 0)  # NaN sorts last

    def quantile(share: float) -> np.ndarray:
        position = share * np.maximum(counts - 1, 0)
        below, above = (np.take_along_axis(ordered, f(position).astype(int)[None], 0)[0] for f in (np.floor, np.ceil))
        return np.where(below == above, below, below + (above - below) * (position % 1))

    with np.errstate(all="ignore"):
        median = quantile(0.5)
        deviations = ordered - median  # so that equal values give exactly 0
        deviations -= np.nansum(deviations, 0) / counts
        stderr = np.sqrt(np.nansum(deviations**2, 0) / (counts - 1))
        defined = (counts > 1) & ~np.isinf(ordered).any(0)
        return quantile((1 - level) / 2), median, quantile((1 + level) / 2), np.where(defined, stderr, np.nan)

"""The positions of many given pairs, found by sorting the whole gallery for each query."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..kernels import extension
from ..kernels.arrays import Array, allocate, beside, host, native, tensor
from ..kernels.dispatch import is_host, tuned
from ..kernels.sorting import flat_nonzero, sort_rows
from ..kernels.threads import available_threads, in_threads
from .clumps import find_clumps
from .estimates import Estimator, Operand
from .marked_pairs import Block, Marked, by_estimates, by_keys, decided, rows_between, skipped
from .matrices import KeyMatrices
from .pairs import Exclusions, Pairs
from .space import Space
from .tiles import Tile
from .vectors import CACHE, on, spans


def positions_by_sorting(space: Space, marked: Marked, exclusions: Exclusions, ties: str) -> Iterator[Block]:
    """Yields blocks of this part's queries and, per marked pair, its query's place in the block and its position.

    Last comes, for each query, whether two rows may have equal keys.

    Args:
        marked: gives the pairs of interest for a block of queries, none excluded, as (place in the block, gallery row).
        ties: among equal keys, marked rows come by number ("index"), first ("optimistic") or last ("pessimistic").
    """
    own, size = space.own_queries(), len(space.gallery)
    sorter = _Sorter(space, ties)
    step = max(1, space.memory // (64 * size))
    for span in spans(len(own), tuned(space.tuned_for, host=min(step, 512), accelerator=step)):
        queries = own[span]
        yield from sorter.blocks(queries, marked, exclusions)
        space.advance(len(queries) / len(own))


class Shards(Protocol):
    """Those who hold the shards of a gallery, and make the same calls together."""

    rank: int
    size: int

    def reduce(self, values: np.ndarray, reduction: Any = "sum") -> np.ndarray:
        """The "sum" or "max" of their int64 arrays."""


def positions_across_shards(
    space: Space, marked: Marked, exclusions: Exclusions, shards: Shards, step: int
) -> Iterator[Block]:
    """As `positions_by_sorting`, where `space` has one shard of the gallery and `marked` gives -1 for rows of others.

    The shards pool the estimates of the marked pairs, `step` queries at a time, and each counts its own rows between
    those. A query is yielded in one shard. It is left out if estimates cannot decide it, and so are all later ones once
    most are.
    """
    size = len(space.gallery)
    half = dataclasses.replace(space, memory=space.memory // 2)  # the rest is for the pooled pairs
    sorter = _Sorter(half, "index") if size else None
    for queries in spans(len(space.queries), step):
        place, rows = marked(queries)
        own = np.flatnonzero(rows >= 0)
        at, values, slack = place[own] * size + rows[own], np.empty((len(queries), 0)), np.zeros(len(queries))
        if sorter:  # in the units of the keys, since each shard has its own centre and zoom
            estimator, (found, slack) = sorter.estimator, sorter.estimates(queries)
            values, slack = host(found.div_(estimator.zoom**2).add_(estimator.shift)), slack / estimator.zoom**2
        estimates = np.zeros(len(rows))
        estimates[own] = values.take(at)
        # As integers, the bits of a float add up with zeros to the same bits, and positive floats keep their order.
        estimates = shards.reduce(estimates.view(np.int64)).view(np.float64)
        slack = shards.reduce(slack.view(np.int64), "max").view(np.float64)
        counts = shards.reduce(rows_between(values, skipped(exclusions, queries, size, at), slack, place, estimates))
        mostly_unsure = 2 * np.count_nonzero(counts[:, -1]) > len(queries)
        space.advance(np.count_nonzero(counts[:, -1] == 0) / len(space.queries))
        counts[queries % shards.size != shards.rank, -1] = 1
        yield decided(queries, place, counts)
        if mostly_unsure:
            return


def suits_sorting(space: Space) -> bool:
    """False for sparse or clumped rows on a host without the C extension, where sorting would rescore most pairs."""
    if not is_host(space.tuned_for) or extension.level:
        return True
    return KeyMatrices(space).zero_key is None and not find_clumps(space)


class _Sorter:
    """Replaces the lowest bits of each key with its row's number and mark, so that one integer sort orders all."""

    def __init__(self, space: Space, ties: str) -> None:
        self.space, self.ties = space, ties
        size = len(space.gallery)
        self.bits = size.bit_length() + 1
        self.row_shift = int(ties == "index")
        self.mark: int = 1 if ties == "index" else 2 ** (self.bits - 1)
        self.inverted = ties == "optimistic"
        self.tags = on(space.device, np.arange(size) << self.row_shift | self.mark * self.inverted)
        self.rows, self.stand_in = space.gallery.distinct(np.arange(size))
        self.estimator, self.matrices = Estimator(space), KeyMatrices(space)
        self.compiled = is_host(space.device) and extension.level is not None
        self.counts_estimates = self.compiled  # until they leave most queries in doubt
        self.crowded = False  # once so many estimates are close that all true keys are computed
        self.block = max(16, space.memory // (32 * (space.dim + 2)))

    @functools.cached_property
    def first_operand(self) -> Operand:
        """The first block of the gallery, which is often all of it. There is room to keep only one block prepared."""
        return self.estimator.operand("gallery", self.rows[: self.block], torch.float64)

    def values(self, queries: np.ndarray) -> tuple[Tensor, np.ndarray | None]:
        """The true keys if those are fast to compute, or needed. Otherwise estimates and their slack."""
        size = len(self.space.gallery)
        if self.crowded:
            blocks = spans(size, self.block // 4)  # the formula makes several copies of the rows
            return _side_by_side([self.matrices.by_formula(queries, rows) for rows in blocks]), None
        matrices = (self.matrices(queries, rows) for rows in spans(size, self.block))
        parts = list(itertools.takewhile(lambda keys: keys is not None, matrices))
        if len(parts) * self.block >= size:
            return _side_by_side(parts), None
        return self.estimates(queries)

    def estimates(self, queries: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Estimates, which are equal for equal rows, and their slack."""
        space = self.space
        left = self.estimator.operand("queries", queries, torch.float64)
        tiles = [Tile.of(left, self.first_operand)]
        for span in itertools.islice(spans(len(self.rows), self.block), 1, None):
            tiles.append(Tile.of(left, self.estimator.operand("gallery", self.rows[span], torch.float64)))
        values = _side_by_side([tile.values for tile in tiles])
        if space.gallery.first_equal is not None:
            values = values.index_select(1, on(space.device, self.stand_in))
        return values, np.max([tile.slack() for tile in tiles], axis=0)

    def blocks(self, queries: np.ndarray, marked: Marked, exclusions: Exclusions) -> Iterator[Block]:
        """With the C extension, counting comes first, and only what it leaves in doubt is sorted."""
        values, slack = self.values(queries)
        if slack is not None and self.counts_estimates:
            counted = _in_parts(functools.partial(by_estimates, marked, exclusions), queries, values.numpy(), slack)
            yield from (block for block in counted if len(block[0]))
            rest = np.flatnonzero(~np.isin(queries, np.concatenate([block[0] for block in counted])))
            self.counts_estimates = 2 * len(rest) <= len(queries)
            queries, values, slack = queries[rest], values[rest], slack[rest]
        if slack is not None and self.compiled and not self.counts_estimates and self._are_crowded(values, slack):
            self.crowded = True
            values, slack = self.values(queries)
        if slack is None and self.compiled:
            yield from _in_parts(functools.partial(by_keys, marked, exclusions, self.ties), queries, values.numpy())
        elif len(queries):
            yield queries, *self._by_sorting(queries, values, slack, marked, exclusions)

    def _are_crowded(self, values: Tensor, slack: np.ndarray) -> bool:
        """Whether sorting would have to rescore so many pairs that it is faster to compute every true key."""
        ordered = np.sort(values.numpy()[::64, self.rows])
        close = np.diff(ordered) <= (self._lost_to_tags(np.ptp(ordered, 1)) + slack[::64])[:, None]
        return bool(close.sum() > ordered.size / 8)

    def _lost_to_tags(self, span: Array) -> Array:
        """The most by which replacing their lowest bits changes values from 0 to `span`."""
        return span * 2.0 ** (self.bits - 50) + 2.0**-1000

    def _by_sorting(
        self, queries: np.ndarray, values: Tensor, slack: np.ndarray | None, marked: Marked, exclusions: Exclusions
    ) -> Block:
        size, device = values.shape[1], values.device
        # Positive floats order as their bits do. Excluded rows go to infinity, and come last with any tag.
        low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        shifted = values - low if slack is None else values.sub_(low)
        if exclusions.test is not None:
            shifted.masked_fill_(on(device, exclusions.test(queries[:, None], np.arange(size))), torch.inf)
        packed = shifted.view(torch.int64).bitwise_and_(-(2**self.bits)).bitwise_or_(self.tags)
        place, rows = marked(queries)
        packed.view(-1)[on(device, place * size + rows)] ^= self.mark
        # Adjacent values are in their true order unless they are closer than the slack plus the replaced bits.
        tolerance = self._lost_to_tags(high - low)
        tolerance = native(tolerance if slack is None else tolerance + on(device, slack)[:, None])
        ordered, tied = sort_rows(packed), native(torch.zeros(len(queries), dtype=torch.bool, device=device))

        def finish(part: slice) -> np.ndarray:
            rows, floats = native(ordered[part]), native(ordered[part].view(torch.float64))
            with np.errstate(invalid="ignore"):
                close = _flat_places(floats[:, 1:] - floats[:, :-1] <= tolerance[part])
            if len(close):
                tied[part][close // (size - 1)] = True
                keys = None if slack is not None else native(values[part]).reshape(-1)
                self._reorder(queries[part], rows.reshape(-1), close + close // (size - 1), keys)
            return flat_nonzero(tensor((rows & self.mark) != self.mark * self.inverted)) + part.start * size

        # On the host, a few rows at a time stay in the cache, and NumPy releases the GIL for them.
        step = max(1, tuned(device, host=CACHE // size, accelerator=(len(queries) + 1) // 2))
        parts = [slice(start, start + step) for start in range(0, len(queries), step)]
        found = in_threads(finish, parts) if is_host(device) else [*map(finish, parts)]
        place, position = np.divmod(np.concatenate(found), size)
        return place, position + 1, host(tensor(tied))

    def _row(self, packed: Array) -> Array:
        return (packed >> self.row_shift) & (2 ** (self.bits - 1) - 1)

    def _reorder(self, queries: np.ndarray, flat: Array, close: Array, known: Array | None) -> None:
        """Puts runs of close values in their true order. `close` has the index of the first of each close pair."""
        size = len(self.space.gallery)
        first, second = self._row(flat[close]), self._row(flat[close + 1])
        if known is None:
            stand_in = beside(self.stand_in, flat)
            differs = stand_in[first] != stand_in[second]
        else:
            differs = known[close // size * size + first] != known[close // size * size + second]
        if not differs.any():  # true ties, which the tags have put in order
            return
        close, run = _runs_that_differ(tensor(close), tensor(differs))
        members, where = np.unique(np.concatenate([close, close + 1]), return_index=True)
        at, place = beside(members, flat), members // size
        run, packed = np.tile(run, 2)[where], host(tensor(flat[at]))
        if known is None:
            true = self.space.keys(queries[place], self._row(packed))
        else:
            true = host(tensor(known[at // size * size + self._row(flat[at])]))
        flat[at] = beside(packed[Pairs(run, packed & (2**self.bits - 1), true).order()], flat)


def _in_parts(count: Callable[..., Block], queries: np.ndarray, values: np.ndarray, *more: np.ndarray) -> list[Block]:
    """Counts in threads. A part stays in the cache, and those in progress hold at most half of the queries."""
    step = max(1, min(8 * CACHE // values.shape[1], len(queries) // (2 * available_threads())))
    parts = [slice(start, start + step) for start in range(0, len(queries), step)]
    return in_threads(lambda part: count(*(each[part] for each in (queries, values, *more))), parts)


def _flat_places(mask: Array) -> Array:
    """`flatnonzero`, with the result beside the mask."""
    return mask.reshape(-1).nonzero().view(-1) if isinstance(mask, Tensor) else np.flatnonzero(mask)


def _runs_that_differ(close: Tensor, differs: Tensor) -> np.ndarray:
    """The `close` pairs in those runs of them in which any pair `differs`, and the number of each one's run."""
    run = (close.diff(prepend=close[:1] - 2) != 1).cumsum(0)
    mixed = differs.new_zeros(len(run) + 1).index_fill_(0, run * differs, True)
    return host(torch.stack([close, run])[:, mixed[run]])


def _side_by_side(parts: list[Any]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    shape = len(parts[0]), sum(part.shape[1] for part in parts)
    return torch.cat(parts, 1, out=allocate(shape, parts[0].dtype, parts[0].device))

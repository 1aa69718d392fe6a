"""A matrix of embeddings that may lie in many pieces, so that a large one is never copied."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..kernels.arrays import allocate, has_array
from ..kernels.dispatch import send, tuned
from ..kernels.neighbors import Rows
from .pairs import places_among, without_repeats

CACHE = 2**17  # elements of a block that stays in a CPU's cache


def on(device: torch.device, array: np.ndarray) -> Tensor:
    return send(torch.from_numpy(np.ascontiguousarray(array)), device)


def spans(count: int, size: int) -> Iterator[np.ndarray]:
    """The numbers below `count`, `size` at a time."""
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


class Vectors:
    """The rows numbered `rows` (by default all) of the concatenation of 2-D `pieces`, in their own dtype."""

    PER_ELEMENT = 1  # dimensions in each stored element

    def __init__(self, pieces: Sequence[Tensor], rows: np.ndarray | None = None) -> None:
        self.pieces = pieces
        self.starts = np.cumsum([0, *map(len, pieces)])
        self.rows = np.arange(self.starts[-1]) if rows is None else rows
        self.dim, self.device = pieces[0].shape[1] * self.PER_ELEMENT, pieces[0].device
        dtypes = {piece.dtype for piece in pieces}
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float64
        self.float_dtype = torch.float32 if self.dtype == torch.float32 or self.dtype.itemsize < 4 else torch.float64
        self.is_one_matrix = len(pieces) == 1 and self.dtype == self.float_dtype and _is_c_array(pieces[0])
        self._block_rows = max(1, tuned(self.device, host=CACHE, accelerator=2**21) // self.dim)

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, numbers: np.ndarray) -> "Vectors":
        return self._with_extent(type(self)(self.pieces, self.rows[numbers]))

    def joined(self) -> "Vectors":
        """The same rows in one piece."""
        if len(self.pieces) == 1:
            return self
        whole = allocate((int(self.starts[-1]), self.pieces[0].shape[1]), self.dtype, self.device)
        torch.cat([piece.to(self.dtype) for piece in self.pieces], out=whole)
        return self._with_extent(type(self)([whole], self.rows))

    def _with_extent(self, other: "Vectors") -> "Vectors":
        """Spares other vectors of the same elements a pass over them."""
        if "extent" in vars(self):
            other.extent = self.extent
        return other

    def take(self, numbers: np.ndarray) -> Tensor:
        """A copy of the given rows."""
        rows = self.rows[numbers]
        if len(self.pieces) == 1:
            return self.pieces[0].index_select(0, on(self.device, rows))
        taken = torch.empty(len(rows), self.pieces[0].shape[1], dtype=self.dtype, device=self.device)
        order = np.argsort(rows)
        rows = rows[order]
        cuts = np.searchsorted(rows, self.starts)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            piece, span = self.pieces[number], slice(cuts[number], cuts[number + 1])
            places = on(piece.device, rows[span] - self.starts[number])
            if piece.dtype == self.dtype and piece.device == self.device:
                torch.index_select(piece, 0, places, out=taken[span])
            else:
                taken[span] = piece.index_select(0, places)
        if (order[1:] > order[:-1]).all():
            return taken
        return torch.empty_like(taken).index_copy_(0, on(self.device, order), taken)

    def stored(self, numbers: np.ndarray) -> Rows:
        """On the host, the given rows in a matrix of `float_dtype`, which may be the stored one."""
        if self.is_one_matrix:
            return self.pieces[0].numpy(), self.rows[numbers].astype(np.int64, copy=False)
        return self.copied(numbers)

    def copied(self, numbers: np.ndarray) -> Rows:
        """As `stored`, but always a copy, which holds each of the rows once."""
        rows = without_repeats(numbers)
        return self.take(rows).to(self.float_dtype).contiguous().numpy(), places_among(rows, numbers)

    def blocks(self) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Every row once, with its number, in the order of storage."""
        order = np.argsort(self.rows, kind="stable")
        for span in spans(len(self), self._block_rows):
            yield order[span], self.take(order[span])

    def sample(self, size: int = 1024) -> np.ndarray:
        """The numbers of evenly spaced rows."""
        return np.linspace(0, len(self) - 1, min(len(self), size)).astype(np.int64)

    @functools.cached_property
    def extent(self) -> tuple[float, float]:
        """Bounds on all elements; NaN if one is NaN."""
        ends = [end.double() for piece in self.pieces if len(piece) for end in piece.aminmax()]
        low, high = torch.stack(ends).cpu().aminmax() if ends else (0.0, 0.0)
        return float(low), float(high)

    @functools.cached_property
    def signs_only(self) -> bool:
        """Whether every element is zero or as large as the largest, as in normalised binary codes."""
        largest = max(map(abs, self.extent))
        return all(((block == 0) | (block.double().abs() == largest)).all() for _, block in self.blocks())

    @functools.cached_property
    def grid(self) -> float | None:
        """The largest power of two of which all elements are multiples, if none is beyond 2**20 times that."""
        step = 2.0 ** max(int(np.frexp(max(-self.extent[0], self.extent[1]))[1]) - 20, -1000)
        bits = 0
        for _, block in self.blocks():
            scaled = block.double() / step
            if scaled.frac().any() or scaled.count_nonzero() != block.count_nonzero():
                return None
            bits |= int(np.bitwise_or.reduce(scaled.int().cpu().numpy(), axis=None))
        return step * (bits & -bits or 1)

    @functools.cached_property
    def first_equal(self) -> np.ndarray | None:
        """For each row, the first row equal to it (or itself, after a hash collision); None if repeats are rare.

        Equal rows have equal keys, so one of them can stand for all.
        """
        sample = self.take(self.sample())
        if any(len(np.unique(_hash(some))) == len(sample) for some in (sample[:, :: -(-self.dim // 16)], sample)):
            return None
        hashes = np.empty(len(self), np.int64)
        for numbers, block in self.blocks():
            hashes[numbers] = _hash(block)
        _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        first_equal = first[inverse]
        suspects = np.flatnonzero(first_equal != np.arange(len(self)))
        for span in spans(len(suspects), self._block_rows):
            rows = suspects[span]
            unequal = rows[(self.take(rows) != self.take(first_equal[rows])).any(1).cpu().numpy()]
            first_equal[unequal] = unequal
        return first_equal

    def distinct(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The given rows without repeats, and for each given row the place of its equal among those."""
        if self.first_equal is None:
            return numbers, np.arange(len(numbers))
        return np.unique(self.first_equal[numbers], return_inverse=True)

    def equal_rows(self, wanted: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """For each wanted row, how many rows equal it, and the sum of their numbers."""
        wanted, numbers = wanted.to(self.device), np.arange(len(self))
        if self.PER_ELEMENT == 1 and len(numbers):  # one column rules out nearly all rows
            column = torch.cat([piece[:, 0].to(self.dtype) for piece in self.pieces]).double().cpu().numpy()
            numbers = np.flatnonzero(np.isin(column, wanted[:, 0].double().cpu().numpy())[self.rows])
        hashes = [_hash(self.take(numbers[span])) for span in spans(len(numbers), self._block_rows)]
        distinct, place = np.unique(np.concatenate([_hash(wanted), *hashes]), return_inverse=True)
        own, found = place[: len(wanted)], place[len(wanted) :]
        counts, sums = (np.bincount(found, weights, len(distinct))[own] for weights in (None, numbers))
        return counts, sums.astype(np.int64)


class PackedBits(Vectors):
    """Rows of 0 and 1 that are stored eight to a byte, the highest bit first."""

    PER_ELEMENT = 8
    extent, signs_only, grid = (0.0, 1.0), True, 1.0

    def take(self, numbers: np.ndarray) -> Tensor:
        shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=self.device)
        return (super().take(numbers)[:, :, None] >> shifts).bitwise_and_(1).flatten(1)


def _is_c_array(rows: Tensor) -> bool:
    """Whether the C extension can read them in place. Rows that were mapped from a file may be unaligned."""
    return has_array(rows) and rows.is_contiguous() and rows.data_ptr() % rows.itemsize == 0


def _hash(rows: Tensor) -> np.ndarray:
    bits = (rows.double() + 0.0).view(torch.int64)  # adding 0.0 turns -0.0 into 0.0
    weights = np.random.default_rng(0).integers(2**62, size=rows.shape[1]) * 2 + 1
    return ((bits ^ (bits >> 31)) * on(rows.device, weights)).sum(1).cpu().numpy()

"""The ranks of many given pairs, by sorting the whole gallery for each query."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from .pairs import Hidden, Pairs
from .space import Operand, Space
from .tiles import Tile, masked, tile_side
from .vectors import on, spans

Marked = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def rank_marked(
    space: Space, marked: Marked, hidden: Hidden, ties: str
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields blocks of this part's queries, and for each marked pair its query's place in the block and its rank.

    Args:
        marked: gives the visible pairs to rank for a block of queries, as (place in the block, gallery row).
        ties: among equal keys, marked rows come by number ("index"), first ("optimistic") or last ("pessimistic").
    """
    own, size = space.own_queries(), len(space.gallery)
    sorter = _Sorter(space, ties)
    step = max(1, space.memory // (96 * size))
    for span in spans(len(own), min(step, 512) if space.device.type == "cpu" else step):
        queries = own[span]
        values, slack = sorter.values(queries)
        values = masked(values, queries, np.arange(size), hidden)
        yield queries, *sorter.ranks(queries, values, slack, marked(queries))
        space.advance(len(queries) / len(own))


class _Sorter:
    """Each value gives its lowest bits to a tag of its row's number and mark, so one plain sort orders both."""

    def __init__(self, space: Space, ties: str) -> None:
        self.space = space
        size = len(space.gallery)
        self.bits = size.bit_length() + 1
        self.row_shift, self.mark = (1, 1) if ties == "index" else (0, 2 ** (self.bits - 1))
        self.inverted = ties == "optimistic"
        self.tags = on(space.device, np.arange(size) << self.row_shift | self.mark * self.inverted)
        self.rows, self.stand_in = space.gallery.distinct(np.arange(size))
        self.blocks = [self.rows[span] for span in spans(len(self.rows), 4 * tile_side(space))]
        self.operands: dict[int, Operand] = {}
        self.room = space.memory // (16 * (space.dim + 2) * len(self.blocks[0]))

    def values(self, queries: np.ndarray) -> tuple[Tensor, np.ndarray | None]:
        """The true keys, if they come cheap. Else estimates, equal for equal rows, and each query's slack."""
        space = self.space
        parts = []
        for span in spans(len(space.gallery), 8 * tile_side(space)):
            if (keys := space.key_matrix(queries, span)) is None:
                break
            parts.append(keys)
        else:
            return parts[0] if len(parts) == 1 else torch.cat(parts, 1), None
        left = space.operand("queries", queries, torch.float64)
        tiles = [Tile.of(left, self._operand(number)) for number in range(len(self.blocks))]
        values = tiles[0].values if len(tiles) == 1 else torch.cat([tile.values for tile in tiles], 1)
        if space.gallery.twins is not None:
            values = values.index_select(1, on(space.device, self.stand_in))
        return values, np.max([tile.slack() for tile in tiles], axis=0)

    def _operand(self, number: int) -> Operand:
        operand = self.operands.get(number) or self.space.operand("gallery", self.blocks[number], torch.float64)
        if number < self.room:
            self.operands[number] = operand
        return operand

    def ranks(
        self, queries: np.ndarray, values: Tensor, slack: np.ndarray | None, marked: tuple[np.ndarray, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        size, device = values.shape[1], values.device
        # Positive floats order as their bits do. Hidden rows, at infinity, still come last.
        finite = values.nan_to_num(posinf=0.0)
        low, high = finite.amin(1, keepdim=True), finite.amax(1, keepdim=True)
        packed = torch.sub(values, low, out=finite).view(torch.int64)
        packed.bitwise_and_(-(2**self.bits)).bitwise_or_(self.tags)
        packed.view(-1)[on(device, marked[0] * size + marked[1])] ^= self.mark
        packed = _sorted(packed)
        # Two neighbours are surely in order unless they lie within the estimate's slack and the bits given up.
        blur = (high - low).cpu().numpy()[:, 0] * 2.0 ** (self.bits - 50) + 2.0**-1000
        blur = blur if slack is None else blur + slack
        levels = packed.view(torch.float64)
        close = np.flatnonzero((levels.diff(dim=1) <= on(device, blur)[:, None]).cpu().numpy())
        flat = packed.view(-1).cpu().numpy()
        if len(close):
            self._mend(queries, flat, close + close // (size - 1), None if slack is not None else values)
        place, position = np.divmod(np.flatnonzero(self._is_marked(flat)), size)
        return place, position + 1

    def _is_marked(self, packed: np.ndarray) -> np.ndarray:
        return (packed & self.mark).astype(bool) ^ self.inverted

    def _row(self, packed: np.ndarray) -> np.ndarray:
        return (packed >> self.row_shift) & (2 ** (self.bits - 1) - 1)

    def _mend(self, queries: np.ndarray, flat: np.ndarray, close: np.ndarray, keys: Tensor | None) -> None:
        """Puts runs of close neighbours in their true order. `close` has the first of each two."""
        size = len(self.space.gallery)
        known = None if keys is None else keys.reshape(-1).cpu().numpy()
        first, second = self._row(flat[close]), self._row(flat[close + 1])
        if known is None:
            differs = self.stand_in[first] != self.stand_in[second]
        else:
            differs = known[close // size * size + first] != known[close // size * size + second]
        if not differs.any():  # true ties, which the tags have put in order
            return
        run = np.cumsum(np.diff(close, prepend=-2) != 1)
        mixed = np.isin(run, run[differs])
        members, where = np.unique(np.concatenate([close[mixed], close[mixed] + 1]), return_index=True)
        run, packed = np.tile(run[mixed], 2)[where], flat[members]
        place, rows = members // size, self._row(packed)
        true = self.space.keys(queries[place], rows) if known is None else known[place * size + rows]
        flat[members] = packed[Pairs(run, packed & (2**self.bits - 1), true).order()]


def _sorted(rows: Tensor) -> Tensor:
    if not rows.is_cpu:
        return rows.sort(dim=1).values
    threads = min(torch.get_num_threads(), 1 + rows.numel() // 2**16)
    with ThreadPoolExecutor(threads) as pool:  # NumPy's sort is ten times torch's, and releases the GIL
        list(pool.map(np.ndarray.sort, np.array_split(rows.numpy(), threads)))
    return rows

"""The features of all images of an evaluation. They stay on their ranks, and travel only a block at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import Job
from ...core.identity.hashing import mix
from ...core.repetition import check_repeatable, repeats
from ...core.state import columns
from ...core.state.columns import WEIGHT
from ...core.state.state import State
from ...errors import ShapeError
from ...kernels.arrays import host
from ...kernels.dispatch import send, tuned, where_float64_works

FEATURES, REAL = "features", "real"  # the kept columns
MOST_WORKERS = 8  # ranks that fetch at once, since one rank may have to send the blocks of all
_JOINED_BATCHES, _JOINED_BYTES = 32, 2**25  # glibc keeps a block of that size off the heap


class FeatureTable:
    """Collective. The rows of a job, known on every rank by their positions in id order.

    Attributes:
        width: the number of features.
        weights: those of all rows.
        device: where fetched rows arrive.
        workers: how many ranks share the work.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self.peers = job.with_weights(), job.peers
        self.device = where_float64_works(torch.empty(0, device=device)).device
        self.workers = min(self.peers.size, MOST_WORKERS)
        chunks = self._job.chunks()
        check_repeatable(job.metrics[0], job._whole_weights, job._weight - self._job.samples, chunks)
        self._pieces: list[Any] = [chunk[FEATURES] for chunk in chunks]
        self._starts = np.cumsum([0, *map(len, self._pieces)])
        self._rows = self._job._whereabouts({REAL: [], WEIGHT: [], **self._job.local(REAL, WEIGHT)})
        self.weights = self._rows[WEIGHT]

        own = {(each.shape[1], each.is_floating_point() and each.itemsize <= 4) for each in self._pieces}
        widths, narrow = map(set, zip(*itertools.chain.from_iterable(job.gather(list(own))), strict=True))
        if len(widths) > 1:
            raise different_widths(widths)
        self.width: int = widths.pop()
        self._sent_as = torch.float32 if all(narrow) else torch.float64

    def positions(self, real: bool = False) -> np.ndarray:
        """The positions of the real or the generated rows, in id order, each as often as its weight says."""
        return repeats(self.weights * (self._rows[REAL] == real))

    def hashes(self) -> np.ndarray:
        """Collective. An integer for each row, which depends on its values alone."""
        multipliers = send(torch.from_numpy(mix(np.arange(self.width)).view(np.int64) | 1), self.device)
        step = max(1, tuned(self.device, host=2**17, accelerator=2**24) // self.width)
        hashes = torch.empty(self._starts[-1], dtype=torch.int64, device=self.device)
        for piece, start in zip(self._pieces, self._starts.tolist(), strict=False):
            for rows, out in zip(piece.split(step), hashes[start : start + len(piece)].split(step), strict=True):
                words = rows.to(self.device).to(torch.float64, copy=True).view(torch.int64)
                torch.sum(words.bitwise_xor_(words >> 32).mul_(multipliers), 1, out=out)
        return self._job._whereabouts({"hash": hashes})["hash"]

    def fetch(self, blocks: Sequence[np.ndarray]) -> Tensor:
        """Collective. On rank r, a float64 copy of the rows at the positions `blocks[r]`; on later ranks, no rows."""
        asked = np.concatenate(blocks)
        held = self._rows["rank"][asked] == self.peers.rank
        rows = self._own(self._rows["row"][asked[held]])
        if self.peers.size > 1:
            sent = host(rows.to(self._sent_as))
            askers = np.repeat(np.arange(len(blocks)), [*map(len, blocks)])
            received = self.peers.route(sent.view(f"V{self.width * sent.itemsize}")[:, 0], askers[held])[0]
            senders = self._rows["rank"][asked[askers == self.peers.rank]]
            arrival = np.argsort(np.argsort(senders, kind="stable"))
            rows = torch.from_numpy(received[arrival].view(sent.dtype).reshape(-1, self.width))
        # A new tensor is aligned alike on every rank, which some BLAS libraries need to give the same bits.
        return rows.to(self.device).to(torch.float64, copy=True)

    def map(self, function: Callable[[Tensor], Any], blocks: Sequence[np.ndarray]) -> list[Any]:
        """Collective. On every rank, the function's result for the rows of each block. The ranks share the blocks."""
        results = []
        for start in range(0, len(blocks), self.workers):
            if len(rows := self.fetch(blocks[start : start + self.workers])):
                results.append(function(rows))
        ranks = self.peers.gather(results)
        return [ranks[number % self.workers][number // self.workers] for number in range(len(blocks))]

    def _own(self, numbers: np.ndarray) -> Any:
        """The rows with these numbers among this rank's."""
        if not len(numbers):
            return torch.empty(0, self.width, device="cpu")
        pieces = self._starts.searchsorted(numbers, "right") - 1
        places = zip(pieces.tolist(), (numbers - self._starts[pieces]).tolist(), strict=True)
        return columns.join([self._pieces[piece][row : row + 1] for piece, row in places])


def compacted(state: State) -> State:
    """The state with its latest batches joined, once they are many or large.

    Each batch of features lies on the heap between the temporaries of its update, and glibc cannot reuse those gaps
    for torch's aligned blocks. Left as they came, the features would take twice their size.
    """
    for stream in state.live.values():
        size = sum(getattr(chunk[FEATURES], "nbytes", 0) for chunk in stream.fresh)
        if size >= _JOINED_BYTES or len(stream.fresh) >= _JOINED_BATCHES:
            joined = columns.pack(stream.fresh, largest=_JOINED_BYTES)
            state = state.with_stream(stream._replace(packed=(*stream.packed, joined), fresh=()))
    return state


def different_widths(widths: set[int]) -> ShapeError:
    return ShapeError(
        f"Some images have {min(widths):,} features and others {max(widths):,}. All need the same number, so take the "
        "real and the generated ones from one network, and from a layer whose size does not depend on the image's."
    )

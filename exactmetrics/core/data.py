"""What a metric finishes from: the whole job's totals, and the rows that were kept."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..distributed import Peers
from ..errors import InputError
from ..kernels import floats
from .identity.reconcile import Ledger
from .state import columns
from .state.columns import ID, POSITION, ROLE, STREAM, Chunk
from .terms import largest

KEYS = (ID, STREAM, ROLE, POSITION)


class Data:
    """Each sample's contributions, once, as `ExactMetric.finish` gets them. The same on every rank.

    Attributes:
        samples: how many rows counted; at least one.
    """

    def __init__(self, ledger: Ledger, peers: Peers, is_batch: bool = False) -> None:
        self._ledger = ledger
        self.samples = ledger.coverage.samples
        # The rest serves the package's own metrics, which move fewer rows than `ordered` does.
        self.peers = peers
        self.facts = ledger.facts
        self.mode = ledger.mode
        self.partial = ledger.partial  # whether a loop was cut short on purpose
        self.is_batch = is_batch  # in `forward`: no warnings, and NaN where the batch has no value
        self.skipped = 0

    def __getitem__(self, name: str) -> Tensor:
        """The total of a term, on the CPU: int64 for counts and integers, else float64, rounded once."""
        spec = self._ledger.specs[name]
        totals = spec.visible(self._ledger.totals[name])
        if spec.kind in ("count", "max"):
            return torch.from_numpy(totals.copy() if spec.kind == "count" else largest(totals))
        if spec.kind == "float":
            return _rounded(self.exact(name))
        try:
            return torch.from_numpy(np.vectorize(int, otypes=[np.int64])(self.exact(name)))
        except OverflowError:
            raise InputError(f"The total {name!r} does not fit int64. Contribute it as float64.") from None

    def mean(self, name: str) -> Tensor:
        """The exact total of a `Sum` over its number of elements, rounded once; NaN if there were none."""
        divide = np.frompyfunc(lambda total, n: total / int(n) if n else float("nan"), 2, 1)
        return _rounded(divide(self.exact(name), self.count(name)))

    def exact(self, name: str) -> np.ndarray:
        """The total of a `Sum` unrounded: an object array of Fractions (floats where NaN or infinite)."""
        return floats.exact(self._ledger.specs[name].visible(self._ledger.totals[name]))

    def count(self, name: str) -> np.ndarray:
        """How many elements went into a `Sum`."""
        return floats.count(self._ledger.specs[name].visible(self._ledger.totals[name]))

    def ordered(self, *names: str) -> Chunk:
        """The named columns of every rank's rows, in id order, on the CPU. This moves them all to every rank."""
        keys = () if self.mode == "anonymous" else KEYS
        pieces = self.peers.gather(columns.moved(self.local(*names, *keys), "cpu"))
        whole = columns.join_all([piece for piece in pieces if piece])
        if not keys and sum(columns.length(chunk) > 0 for chunk in self.chunks()) > 1:
            return whole  # in order, and joining has made it a copy
        order = columns.id_order(whole) if keys else np.arange(self.samples)
        return {name: columns.take(whole[name], order) for name in names}

    def chunks(self) -> list[Chunk]:
        """The rows that this rank owns, where they lie, in no order to rely on. Do not write to them."""
        return [chunk for share in self._ledger.shares for chunk in share.chunks]

    def local(self, *names: str) -> Chunk:
        """Those of the named columns that exist, joined over `chunks`. Empty if this rank owns no row."""
        chunks = self.chunks()
        if not chunks:
            return {}
        joined = {name: columns.join([chunk[name] for chunk in chunks]) for name in names if name in chunks[0]}
        if STREAM in names:
            shares = self._ledger.shares
            numbers = [self._ledger.streams[share.stream] for share in shares]
            joined[STREAM] = torch.from_numpy(np.repeat(np.array(numbers, np.int32), [s.rows for s in shares]))
        return joined


def _rounded(exact: Any) -> Tensor:
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.vectorize(floats.rounded, otypes=[np.float64])(exact))

"""The rows of a state, kept apart by where they came from."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from ..identity.cursor import Pass
from ..identity.fingerprints import Evidence
from ..identity.hashing import MODULUS
from ..identity.marks import Mark
from ..identity.probes import Probe
from ..identity.scalars import Scalars
from . import columns
from .columns import Chunk
from .totalling import EXTRA_WEIGHT, Spec, Total, settled

Mode = Literal["anonymous", "indexed", "tracked"]
# () if anonymous, (part,) if indexed, and (pass, part, view) if tracked. A sample's second update is its view 1.
Stream = tuple[Any, ...]
NO_IDS = -1  # the view of tracked rows that do not line up with their batch

PACK_EVERY = 64


class StreamState(NamedTuple):
    """The rows that one stream has brought to this rank. The fields that every update changes come first."""

    rows: int
    samples: int  # fewer than the rows where `owner=` gave a sample several
    totals: dict[str, Any]  # each a `Total`, or counts in NumPy
    # Tracked: the real samples of the batches whose first update, within its part, came to this stream.
    covered: int
    checksum: int
    step: int  # tracked: the batch of the last update

    mode: Mode
    key: Stream
    padding: int = 0  # tracked: samples dropped; indexed: how many copies padding could explain
    packed: tuple[tuple[Chunk, ...], ...] = ()
    fresh: tuple[Chunk, ...] = ()
    marks: frozenset[str] = frozenset()
    restored: str = ""  # names a stored stream; however many ranks hold it, it counts once

    origin: Pass | None = None
    fed: frozenset[int] | None = None  # the samples of batch `step` that have come; None for all
    evidence: Evidence | None = None  # tells replicas from ranks with other data
    probes: tuple[Probe, ...] = ()
    scalars: Scalars | None = None

    @classmethod
    def of(cls, mode: Mode, key: Stream, rows: int, samples: int, totals: dict[str, Any], **more: Any) -> "StreamState":
        return cls(rows, samples, totals, mode=mode, key=key, **{"covered": 0, "checksum": 0, "step": -1, **more})

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for run in (*self.packed, self.fresh) for chunk in run]

    def holding(self, chunks: list[Chunk]) -> "StreamState":
        return self._replace(packed=(tuple(chunks),), fresh=())

    def plus(self, later: "StreamState", specs: Mapping[str, Spec], padding: int | None = None) -> "StreamState":
        """These rows followed by later ones of the same stream."""
        totals, packed, fresh, evidence, marks = self.totals.copy(), self.packed, self.fresh, self.evidence, self.marks
        for name, total in later.totals.items():
            spec = specs.get(name, EXTRA_WEIGHT)
            totals[name] = spec.combine(as_total(totals[name]), as_total(total)) if name in totals else total
        if later.packed:
            packed, fresh = (*packed, fresh, *later.packed), ()
        fresh += later.fresh
        if len(fresh) >= PACK_EVERY:
            packed, fresh = (*packed, columns.pack(fresh)), ()
        if later.evidence is not None:
            evidence = later.evidence if evidence is None else evidence.plus(later.evidence)
        if later.marks != marks:  # one row from outside training is enough to need the warning
            marks = (marks | later.marks) - ({Mark.TRAINING} - (marks & later.marks))
        return StreamState(
            self.rows + later.rows,
            self.samples + later.samples,
            totals,
            self.covered + later.covered,
            (self.checksum + later.checksum) % MODULUS,
            later.step,
            self.mode,
            self.key,
            self.padding + later.padding if padding is None else padding,
            packed,
            fresh,
            marks,
            "",
            self.origin,
            later.fed,
            evidence,
            self.probes + later.probes,
            later.scalars or self.scalars,
        )

    def sums(self) -> dict[str, Any]:
        """The totals, with whatever was pending in them."""
        return {name: settled(as_total(total)) for name, total in self.totals.items()}

    def to(self, device: torch.device | str) -> "StreamState":
        return self._replace(
            **columns.moved({"totals": self.sums(), "packed": self.packed, "fresh": self.fresh}, device)
        )


def as_total(total: Total | np.ndarray) -> Total:
    return torch.from_numpy(total) if isinstance(total, np.ndarray) else total

"""Who the rows of a whole job are. Every rank learns this; only the embeddings stay where they are."""

from typing import Any

import numpy as np
import torch

from ...core import Job
from ...core.identity.ids import fits_int64, numbered
from ...core.state import columns
from ...core.state.columns import ID, POSITION, ROLE, STREAM, SUBROW, Column
from ...errors import InputError
from .ties import trec_order

QUERY, GALLERY = 1, 2


class Table:
    """Queries and gallery rows are each numbered from 0 in id order, so a lower number wins a tie.

    With `as_trec`, the gallery is in trec_eval's order of ids instead.

    Attributes:
        queries: for each query, its place among all ranks' rows laid end to end.
        gallery: the same for each gallery row.
        query_rows: for each query, its place among all rows in id order.
        one_set: whether every row is both a query and in the gallery.
        symmetric: whether the two sides are, moreover, numbered alike.
        starts: where each rank's rows begin.
    """

    def __init__(self, job: Job, as_trec: bool = False) -> None:
        self._job = job
        self.starts = np.cumsum([0, *job.peers.gather(sum(map(columns.length, job.chunks())))])
        self._names: dict[str, list[Any]] = {}
        keys = {name: found for name in (ID, STREAM, ROLE, POSITION) if (found := self._gather(name)) is not None}
        role = keys[ROLE]
        if not job.keys:
            order = np.arange(job.samples)
        else:
            order = columns.id_order({name: torch.from_numpy(key) for name, key in keys.items()})
        order = narrow(order)
        self.query_rows = narrow(np.flatnonzero(role[order] & QUERY))
        self.queries = order[self.query_rows]
        self.symmetric = bool((role == QUERY | GALLERY).all())
        self.gallery = self.queries if self.symmetric else order[role[order] & GALLERY != 0]
        self.ids = self._sides(keys[ID]) if job.has_ids else None
        self.one_set = self.symmetric
        if as_trec:
            self.gallery, self.symmetric = self.gallery[trec_order(self.gallery_ids())], False
            self.ids = self.ids and self._sides(keys[ID])
        # A row is itself, and so are the repeats that a sampler made of it.
        self.selves = None
        if (role == QUERY | GALLERY).any():
            selves = np.empty(len(order), np.int64)
            if POSITION in keys and job.has_ids:
                same = [keys[ID], keys[STREAM], role]
                if (subrows := self._gather(SUBROW)) is not None and subrows.any():
                    same.append(subrows)
                    order = np.lexsort(same)
                selves[order] = np.cumsum(np.append(True, np.any([np.diff(key[order]) != 0 for key in same], axis=0)))
            else:
                selves[order] = np.arange(len(order))
            self.selves = self._sides(narrow(selves))

    def column(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Collective. A column's values for the queries and for the gallery; strings as their sorted numbers."""
        values = self._gather(name)
        assert values is not None
        if not np.isfinite(values).all():
            raise InputError(f"Some `{name}` are NaN or infinite. With validate_args=True, update names the row.")
        return self._sides(values)

    def id_codes(self, ids: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """What `self.ids` holds for the given ids, and which of them can occur there at all."""
        if ID not in self._names:
            if ids and not isinstance(ids[0], int):
                return np.zeros(len(ids), np.int64), np.zeros(len(ids), bool)
            try:
                return np.array(ids, np.int64), np.ones(len(ids), bool)
            except OverflowError:
                fits = np.fromiter(map(fits_int64, ids), bool)
                return np.where(fits, np.array(ids, object), 0).astype(np.int64), fits
        number = {name: code for code, name in enumerate(self._names[ID])}
        codes = np.array([number.get(name, -1) for name in ids], np.int64)
        return codes, codes >= 0

    def query_ids(self, which: np.ndarray | slice = slice(None)) -> Column:
        """The ids that the user knows these queries by. Rows without ids are numbered as they arrived."""
        return self._spelt(self.queries[which] if self.ids is None else self.ids[0][which])

    def gallery_ids(self, which: np.ndarray | slice = slice(None)) -> Column:
        return self._spelt(self.gallery[which] if self.ids is None else self.ids[1][which])

    def _spelt(self, codes: np.ndarray) -> Column:
        if self.ids is not None and ID in self._names:
            return [*map(self._names[ID].__getitem__, codes.tolist())]
        return torch.from_numpy(codes.astype(np.int64))

    def _sides(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        queries = values[self.queries]
        return queries, queries if self.symmetric else values[self.gallery]

    def _gather(self, name: str) -> np.ndarray | None:
        own = self._job.local(name).get(name)
        if isinstance(own, torch.Tensor):
            own = own.cpu() if own.dtype != torch.int64 else torch.from_numpy(narrow(columns.host(own)))
        pieces = [piece for piece in self._job.peers.gather(own) if piece is not None]
        if not pieces:
            return None
        whole = columns.join(pieces)
        if not isinstance(whole, list):
            return columns.codes(whole)
        self._names[name], codes = numbered(whole)
        return codes


def narrow(values: np.ndarray) -> np.ndarray:
    """In int32 if the values, and their differences, fit: every rank holds such arrays for the whole job."""
    return values.astype(np.int32) if values.size and max(-int(values.min()), int(values.max())) < 2**30 else values

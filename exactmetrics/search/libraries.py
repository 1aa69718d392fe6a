"""Candidates from scikit-learn's KD-tree and from FAISS, with a lower bound on the keys of all other rows."""

import importlib.util
from collections.abc import Callable

import numpy as np
import torch

from ..errors import InputError
from ..kernels.dispatch import is_host
from ..kernels.threads import available_threads, in_threads
from .distances import ROUNDING
from .estimates import Estimator
from .space import Space
from .vectors import Vectors

BACKENDS = ("auto", "kdtree", "faiss", "torch")


def check_backend(backend: str) -> None:
    if backend == "faiss" and importlib.util.find_spec("faiss") is None:
        raise InputError(
            'backend="faiss" needs FAISS, which is not installed. Install faiss-cpu (the `faiss` extra), or leave '
            'backend="auto", which gives the same result without it.'
        )


def choose_backend(backend: str, queries: int, rows: int, dim: int, k: int, distance: str, device: torch.device) -> str:
    """Resolves "auto". A KD-tree visits about 2**dim * k rows, so it is faster only if the gallery has far more."""
    if backend != "auto":
        return backend
    visited = 2 ** min(dim, 40) * (k + 4) * 80
    return "kdtree" if is_host(device) and distance != "dot" and queries >= 2000 and visited < rows else "torch"


class Library:
    """Another library's index of a space's whole gallery."""

    def __init__(self, space: Space) -> None:
        self.space = space

    @staticmethod
    def row_bytes(dim: int) -> int:
        return 16 * (dim + 4)

    def propose(self, queries: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """`width` gallery rows for each query, and a lower bound on the keys of all other rows."""
        raise NotImplementedError

    def in_units(self, keys: np.ndarray) -> np.ndarray:
        """True keys in the units of the lower bound that `propose` gives."""
        return keys


class KDTree(Library):
    """A float64 tree of the points. Extra coordinates turn every key into a euclidean distance."""

    def __init__(self, space: Space) -> None:
        from sklearn.neighbors import KDTree

        super().__init__(space)
        points = self._points(space.gallery, np.arange(len(space.gallery)), 0)
        self.radius = 0.0
        if not space.distance.euclidean:  # on a sphere, the nearest point has the largest product
            squares = np.square(points).sum(1)
            self.radius = squares.max()
            points[:, -1] = np.sqrt(self.radius - squares)
        self.tree = KDTree(points, leaf_size=24)

    def _points(self, vectors: Vectors, numbers: np.ndarray, axis: int) -> np.ndarray:
        distance = self.space.distance
        points = distance.points(vectors.take(numbers))
        length_offset = distance.length_offset(points)
        extra = points.new_zeros(len(points), 2 if length_offset is not None else int(not distance.euclidean))
        if length_offset is not None:  # zero vectors stand at right angles to everything, each other included
            extra[:, axis] = length_offset
        return torch.cat([points, extra], 1).cpu().numpy()

    def propose(self, queries: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        points = self._points(self.space.queries, queries, 1)
        distances, rows = np.empty((len(points), width)), np.empty((len(points), width), np.int64)

        def query(part: np.ndarray) -> None:
            distances[part], rows[part] = self.tree.query(points[part], width)

        query_in_threads(query, points)
        # The tree's distances, and the bounds by which it prunes, are sums of d squares too.
        error = 4 * (points.shape[1] + 8) * ROUNDING + 2 * self.space.distance.error(self.space.dim)
        farthest = np.square(distances[:, -1])
        lengths = 0.0 if self.space.distance.euclidean else np.square(points).sum(1) + self.radius
        return rows, farthest - lengths - error * (farthest + lengths) - 2.0**-1000


def query_in_threads(query: Callable[[np.ndarray], None], points: np.ndarray) -> None:
    """Calls `query` in each thread with the numbers of some points. Nearby points go together, for the cache's sake."""
    if not len(points):
        return
    cells = np.zeros(len(points), np.int64)
    for axis in points.T[:3]:
        edges = np.quantile(axis[:: max(1, len(axis) // 1024)], np.linspace(0, 1, 33)[1:-1])
        cells = cells * 32 + np.searchsorted(edges, axis)
    threads = min(available_threads(), 1 + len(points) // 1000)
    in_threads(query, np.array_split(np.argsort(cells), threads))


class Faiss(Library):
    """A flat inner-product index. It multiplies the operands of `estimates.py`, so their error bound holds here too."""

    def __init__(self, space: Space) -> None:
        import faiss

        super().__init__(space)
        self.estimator = Estimator(space)
        self.index = faiss.IndexFlatIP(space.dim + 2)
        self.index.add(
            self.estimator.operand("gallery", np.arange(len(space.gallery)), torch.float32).matrix.cpu().numpy()
        )

    @staticmethod
    def row_bytes(dim: int) -> int:
        return 8 * (dim + 4)

    def propose(self, queries: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        left = self.estimator.operand("queries", queries, torch.float32).matrix
        products, rows = self.index.search(left.neg_().cpu().numpy(), width)
        return rows, -products[:, -1].astype(np.float64)

    def in_units(self, keys: np.ndarray) -> np.ndarray:
        return self.estimator.estimated(keys)


LIBRARIES: dict[str, type[Library]] = {"kdtree": KDTree, "faiss": Faiss}

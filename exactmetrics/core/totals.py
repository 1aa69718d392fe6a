"""Reading the totals of a metric's terms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..kernels import floats, maxima
from .state.totalling import Spec


class Totals:
    """The totals of the whole job, by the names of their terms. Every method returns a copy."""

    def __init__(self, specs: Mapping[str, Spec], totals: Mapping[str, np.ndarray]) -> None:
        self._specs, self._totals = specs, totals

    def __contains__(self, name: str) -> bool:
        """Whether there is a total of this name."""
        return name in self._specs

    def __getitem__(self, name: str) -> Tensor:
        """The total of a term, on the CPU: int64 for counts and integers, else float64, rounded once."""
        kind = self._specs[name].kind
        if kind == "count":
            return torch.from_numpy(self._visible(name).copy())
        if kind == "max":
            return torch.from_numpy(maxima.from_keys(self._visible(name)))
        if kind == "float":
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
        return floats.exact(self._visible(name))

    def count(self, name: str) -> np.ndarray:
        """How many elements went into a `Sum`."""
        return floats.count(self._visible(name))

    def _visible(self, name: str) -> np.ndarray:
        return self._specs[name].visible(self._totals[name])


def _rounded(exact: Any) -> Tensor:
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.vectorize(floats.rounded, otypes=[np.float64])(exact))

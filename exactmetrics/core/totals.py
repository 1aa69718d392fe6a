"""Reading the totals of a metric's terms."""

import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..kernels import floats, maxima, weights
from .state.totalling import Spec

_LARGEST_WHOLE = 2**36  # of the sum of all weights; times the 2**26 pixels of a very large image, it fits int64


class Totals:
    """The totals of the whole job, by the names of their terms. Every method returns a copy.

    With `sample_weight=`, a row counts as often as its weight says. Counts stay integers while all weights are whole
    numbers, and are float64 otherwise.
    """

    def __init__(self, specs: Mapping[str, Spec], totals: Mapping[str, Any], whole_weights: bool = True) -> None:
        self._specs, self._totals, self._whole_weights = specs, totals, whole_weights

    def __contains__(self, name: str) -> bool:
        """Whether there is a total of this name."""
        return name in self._specs

    def __getitem__(self, name: str) -> Tensor:
        """The total of a term, on the CPU: int64 for counts and integers, else float64, rounded once."""
        kind = (spec := self._specs[name]).kind
        if kind == "count" and type(total := self._totals[name]) is not dict:  # the usual case, in fewer calls
            return torch.from_numpy(spec.visible(total).astype(np.int64))
        if kind == "count":
            return torch.from_numpy(self._as_counts(self._visible(name)))
        if kind == "max":
            return torch.from_numpy(maxima.from_keys(self._visible(name)[0]))
        if kind == "float" or not self._whole_weights:
            return _rounded(self.exact(name))
        try:
            return torch.from_numpy(np.vectorize(int, otypes=[np.int64])(self.exact(name)))
        except OverflowError:
            raise InputError(f"The total {name!r} does not fit int64. Contribute it as float64.") from None

    def mean(self, name: str) -> Tensor:
        """The exact total of a `Sum` over its number of elements, rounded once; NaN if there were none."""
        return _rounded(_quotients(self.exact(name), self.exact_count(name)))

    def exact(self, name: str) -> np.ndarray:
        """The total of a `Sum` unrounded: an object array of Fractions (floats where NaN or infinite)."""
        return _exact_sum({place: floats.exact(total) for place, total in self._visible(name).items()})

    def count(self, name: str) -> np.ndarray:
        """How many elements went into a `Sum`, or with weights the sum of theirs."""
        return self._as_counts({place: floats.count(total) for place, total in self._visible(name).items()})

    def exact_count(self, name: str) -> np.ndarray:
        """`count` unrounded: an object array of integers, or with weights of Fractions."""
        counts = {place: np.asarray(floats.count(total)) for place, total in self._visible(name).items()}
        return _exact_sum({place: count.astype(object) for place, count in counts.items()})

    def _visible(self, name: str) -> dict[int, np.ndarray]:
        """The total for each place of the weights' digits (see `kernels/weights.py`). Without weights, only place 0."""
        spec, total = self._specs[name], self._totals[name]
        if type(total) is not dict:
            return {0: spec.visible(total)}
        return {place: spec.visible(each) for place, each in total.items()}

    def _as_counts(self, counts: dict[int, Any]) -> Any:
        if not self._whole_weights:
            return np.asarray(weights.joined(counts))
        total = counts[0].astype(np.int64)
        for place in counts:
            if place > 0:  # those below are all 0
                total += counts[place].astype(np.int64) << weights.BITS * place
        return total


def _exact_sum(totals: dict[int, np.ndarray]) -> np.ndarray:
    """Adds up object arrays, each scaled by the value of its place."""
    if list(totals) == [0]:
        return totals[0]

    def joined(parts: tuple[Any, ...]) -> Any:
        if not_finite := [part for part in parts if isinstance(part, float)]:
            return sum(not_finite)
        return sum(part * _unit(place) for place, part in zip(totals, parts, strict=True) if part) or Fraction(0)

    cells = zip(*(total.flat for total in totals.values()), strict=True)
    return np.fromiter(map(joined, cells), object).reshape(totals[0].shape)


@functools.cache
def _unit(place: int) -> Fraction:
    return Fraction(2) ** (weights.BITS * place)


def _quotient(total: Any, count: Any) -> Any:
    return float("nan") if not count else total if isinstance(total, float) else total / count


_quotients, _each_rounded = np.frompyfunc(_quotient, 2, 1), np.frompyfunc(floats.rounded, 1, 1)


def _rounded(exact: Any) -> Tensor:
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.array(_each_rounded(exact), np.float64))


def total_weight(extra: Mapping[int, np.ndarray], rows: int) -> tuple[int | float, bool]:
    """What `rows` rows weigh together, from the total named `WEIGHT`; and whether their weights count as whole."""
    weight = rows + sum(int(total[0, 0]) * _unit(place) for place, total in extra.items())
    whole = weight < _LARGEST_WHOLE and not any(total[0, 0] for place, total in extra.items() if place < 0)
    return (int(weight) if whole else floats.rounded(weight)), whole

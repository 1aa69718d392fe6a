"""Two numbers for each row, one for its target and one for its inputs, to tell whether rows are the same sample.

Targets must be equal. Inputs are model outputs, whose last bits change with the batch, so they need only be close.
Nothing here waits for a device until it is read.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.dispatch import send, where_float64_works
from ..state import columns
from ..state.columns import Column
from .hashing import digest, mix

TOLERANCE = 2e-5
_ELEMENTS = 64  # the fingerprint of a row's inputs reads at most this many elements, evenly spaced


class Fingerprints(NamedTuple):
    targets: Tensor  # int64; zeros for a metric without a target
    inputs: Tensor  # float64


class Evidence(NamedTuple):
    """Sums over rows, which agree on ranks that are replicas. The first of each is weighted by the rows' ids."""

    targets: Tensor  # int64, (2,)
    inputs: Tensor  # float64, (3,); the last is the sum of squares

    def plus(self, other: "Evidence") -> "Evidence":
        return Evidence(*(mine.to(theirs.device) + theirs for mine, theirs in zip(self, other, strict=True)))

    def numbers(self) -> list[Any]:
        return [*self.targets.tolist(), *self.inputs.tolist()]


def fingerprints(
    inputs: list[Column], target: Column | None, ignore: int | None, rows: np.ndarray | None = None
) -> Fingerprints:
    """Those of the given `rows`, or of all."""
    if rows is not None:
        inputs = [columns.take(column, rows) for column in inputs]
        target = None if target is None else columns.take(target, rows)
    numbers = [_projected(column, target, ignore) for column in inputs]
    total = numbers[0]
    for place, number in enumerate(numbers[1:], 2):
        total = total + number.to(total.device) * place**0.5
    return Fingerprints(torch.zeros_like(total, dtype=torch.int64) if target is None else digest(target, ignore), total)


def evidence_of(rows: Fingerprints, ids: np.ndarray) -> Evidence:
    words = mix(ids)
    odd = send(torch.from_numpy(words.view(np.int64) | 1), rows.targets.device)
    scale = send(torch.from_numpy(words / 2.0**63 - 1), rows.inputs.device)
    scattered = rows.targets * -0x61C8864680B583EB
    scattered = (scattered ^ (scattered >> 32)) * 0x2545F4914F6CDD1D
    paired = rows.inputs * (1 + (scattered.to(rows.inputs.device) >> 40).double() / 2**24)  # ties each to its target
    return Evidence(
        torch.stack([(rows.targets * odd).sum(), scattered.sum()]),
        torch.stack([(rows.inputs * scale).sum(), paired.sum(), rows.inputs.square().sum()]),
    )


def disagreement(a: list[Any], b: list[Any], by_id: bool) -> str | None:
    """Whether two sums of `Evidence.numbers` differ in their "targets", or else in their "inputs"."""
    place = 0 if by_id else 1
    if (a[place] - b[place]) % 2**64:
        return "targets"
    noise = TOLERANCE * max(a[4], b[4]) ** 0.5
    return "inputs" if abs(a[2 + place] - b[2 + place]) > noise or abs(a[4] ** 0.5 - b[4] ** 0.5) > noise else None


def _projected(column: Column, target: Column | None, ignore: int | None) -> Tensor:
    """One float64 for each row."""
    if not isinstance(column, Tensor):
        return (digest(column) >> 32).double()
    values = column.real if column.is_complex() else column
    if isinstance(target, Tensor) and target.ndim > 1:
        # Tokens or pixels. One number for each, where its target counts, so that padding makes no difference.
        if values.ndim == target.ndim + 1:
            values = values.select(1 if values.shape[2:] == target.shape[1:] else -1, 0) if values.numel() else values
        if ignore is not None and values.shape == target.shape:
            values = _finite(values)
            return values.where(target.to(values.device) != ignore, 0).flatten(1).sum(1)
    values = values.reshape(len(values), values.shape[1:].numel())
    values = _finite(values[:, :: values.shape[1] // _ELEMENTS + 1])
    return (values * torch.arange(values.shape[1], dtype=values.dtype, device=values.device).cos()).sum(1)


def _finite(values: Tensor) -> Tensor:
    return where_float64_works(values).double().nan_to_num(0.25, 0.5, -0.5).clamp(-1e100, 1e100)

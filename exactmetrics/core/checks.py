"""Checks an update's values with one device synchronisation in all, or none with `validate_args="deferred"`.

A check on an accelerator is postponed until the update accumulates, and all are then read together. A deferred check is
not read even then: the state counts the rows that fail it, and `compute` raises.
"""

import functools
import math
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._nested import map_leaves
from ..errors import InputError
from ..kernels.arrays import Array, largest, tensor
from ..kernels.dispatch import can_read, send

ValidateArgs = bool | Literal["deferred"]
Invalid = Mapping[str, Any]  # for each check's message, how many rows failed it: a number or a 0-d tensor


class Check(NamedTuple):
    """The mask `bad` marks those of `values` that are not as `expected`."""

    bad: Tensor
    values: Tensor
    expected: str
    fix: str = ""
    error: type[InputError] = InputError

    def refuse(self) -> None:
        """Raises if any value is bad, naming the first and its row. It waits for a device."""
        if self.bad.any():
            where = tuple(self.bad.nonzero()[0].tolist())
            row = f"row {where[0]} of this batch holds" if where else "got"
            raise self.error(f"{self.expected}, but {row} {self.values[where].item()}. {self.fix}".rstrip())


class Postponed:
    """The checks of the running update that have not been read.

    Attributes:
        is_safe: whether the update can go on with bad values. If not, only deferred checks are postponed.
        waiting: the checks, each with whether it is deferred.
    """

    __slots__ = ("is_safe", "waiting")

    def __init__(self, is_safe: bool) -> None:
        self.is_safe = is_safe
        self.waiting: list[tuple[Check, bool]] = []

    def run(self) -> Invalid:
        """Raises if a check fails that is not deferred. Returns the counts of the deferred ones."""
        waiting, self.waiting = self.waiting, []
        _refuse_any([each for each, deferred in waiting if not deferred])
        invalid: dict[str, Tensor] = {}
        for bad, _, expected, *_ in (each for each, deferred in waiting if deferred):
            rows = (bad.flatten(1).any(1) if bad.ndim > 1 else bad).sum()
            invalid[expected] = rows + invalid[expected] if expected in invalid else rows
        return invalid

    def refuse_unread(self) -> None:
        """For checks that no `accumulate` followed, as in a subclass that holds its contributions back."""
        _refuse_any([each for each, _ in self.waiting])


postponed: ContextVar[Postponed | None] = ContextVar("postponed", default=None)


def as_validate_args(value: Any) -> ValidateArgs:
    return "deferred" if isinstance(value, str) and value == "deferred" else bool(value)


def check(
    validate: ValidateArgs,
    bad: Array,
    values: Array,
    expected: str,
    fix: str = "",
    error: type[InputError] = InputError,
) -> None:
    """Refuses the `values` that `bad` marks: now, later in this update, or in `compute`.

    So the code that follows must be safe on bad values. On CUDA, an index out of range ends the process.
    """
    if type(bad) is np.ndarray and not largest(bad):
        return
    made = Check(tensor(bad), tensor(values), expected, fix, error)
    checks, deferred = postponed.get(), validate == "deferred"
    if checks is not None and (deferred or (checks.is_safe and not can_read(made.bad))):
        checks.waiting.append((made, deferred))
    else:
        made.refuse()


def _refuse_any(checks: list[Check]) -> None:
    """Raises for the first check that fails. If all pass, it waits for a device once."""
    masks = [each.bad for each in checks]
    if len({(mask.shape, mask.device) for mask in masks}) > 1:
        masks = [send(mask.any(), masks[0].device) for mask in masks]
    if masks and functools.reduce(torch.logical_or, masks).any():
        for each in checks:
            each.refuse()


def failed(invalid: Invalid | None) -> dict[str, int]:
    """The checks that some rows failed, with the number of those rows. It waits for a device."""
    counts = {expected: int(rows) for expected, rows in (invalid or {}).items()}
    return {expected: rows for expected, rows in counts.items() if rows}


def refuse_invalid(invalid: Invalid | None) -> None:
    if found := failed(invalid):
        faults = "; ".join(f"{expected}, but that failed in {rows:,} of the rows" for expected, rows in found.items())
        raise InputError(
            f'{faults}. With validate_args="deferred" they were taken in, so the metric has no value until reset(). '
            "With validate_args=True, update names the first such row and refuses its batch."
        )


def masked_where_invalid(value: Any, counts: list[Invalid | None]) -> Any:
    """The value of a `forward`; or if it had a bad row, NaN in place of each float and -1 in place of each count."""
    if not (rows := [each for invalid in counts for each in (invalid or {}).values()]):
        return value
    bad = functools.reduce(torch.add, rows).bool()

    def masked(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.masked_fill(send(bad, leaf.device), math.nan if leaf.is_floating_point() else -1)
        is_numeric = isinstance(leaf, (int, float, np.number, np.ndarray))  # from a subclass's own `compute`
        return leaf * math.nan if is_numeric and bad else leaf

    return map_leaves(masked, value)

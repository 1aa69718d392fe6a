"""Reads `sample_weight=`, `slices=` and `cluster=`, which have a value for each sample, into columns of rows."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...kernels.dispatch import send
from ..identity.ids import listed_ids
from ..inputs import as_owner, as_sample_ids, as_tensor, brief, refuse, same_rows
from . import columns
from .columns import CLUSTER, SLICE, WEIGHT, Chunk, Column

ANNOTATIONS = ("sample_weight", "slices", "cluster")
LARGEST_WEIGHT = 1e100  # so that products of weighted counts stay finite


def annotations(keywords: Mapping[str, Any], rows: int, owner: np.ndarray | None, samples: int | None) -> Chunk:
    """The columns for those of the three keywords that were given.

    Args:
        keywords: the row keywords that are not None.
        rows: the number of rows of the update.
        owner: each row's sample, if `owner=` was given.
        samples: with `owner`, the number of samples, if that is known.
    """
    expected = rows if owner is None else samples
    given: dict[str, tuple[str, Column]] = {}
    if "sample_weight" in keywords:
        given[WEIGHT] = "sample_weight", as_weights(keywords["sample_weight"])
    if "cluster" in keywords:
        given[CLUSTER] = "cluster", _as_keys(keywords["cluster"], "cluster", expected)
    for name, keys in sorted(_named(keywords.get("slices", {})).items()):
        given[SLICE + name] = f"slices[{name!r}]", _as_keys(keys, f"slices[{name!r}]", expected)
    return {key: _for_rows(values, name, rows, owner, expected) for key, (name, values) in given.items()}


def blanked(inputs: Sequence[Any], keywords: Mapping[str, Any], tracked: Callable[[], int | None]) -> tuple[Any, ...]:
    """The tensors among the inputs, with zeros in the rows of weight 0. `tracked` gives the tracked batch's size."""
    weights, owner = as_weights(keywords["sample_weight"]), keywords.get("owner")
    if weights.all():
        return tuple(inputs)
    rows, samples = len(inputs[0]), None
    if owner is not None:
        samples = len(as_sample_ids(keywords["index"], owner, rows)) if "index" in keywords else tracked()
        owner = as_owner(owner, samples)
        same_rows(preds=inputs[0], owner=owner)
    weightless: Any = _for_rows(weights == 0, "sample_weight", rows, owner, rows if owner is None else samples)
    return tuple(
        each.masked_fill(send(weightless, each.device).view(-1, *[1] * (each.ndim - 1)), 0)
        if isinstance(each, Tensor)
        else each
        for each in inputs
    )


def as_weights(value: Any) -> Tensor:
    """A float64 copy on the host, where the weights' digits are worked out. It waits for a device."""
    weights = as_tensor(value, "sample_weight")
    if weights.shape[1:].numel() != 1 and len(weights):
        raise InputError(
            f"`sample_weight` must hold one number for each sample, shape (N,), got shape {tuple(weights.shape)}. To "
            "weigh tokens or pixels, flatten the inputs and the weights, so that each is a row; for intervals, also "
            "pass each row's sample as cluster=."
        )
    weights = weights.cpu().reshape(-1).to(torch.float64, copy=True)
    if not 0 <= (array := weights.numpy()).min(initial=0) <= array.max(initial=0) <= LARGEST_WEIGHT:
        bad = ~((weights >= 0) & (weights <= LARGEST_WEIGHT))
        refuse(bad, weights, f"`sample_weight` must lie in 0 to {LARGEST_WEIGHT}", "To leave a sample out, pass 0.")
    return weights


def _named(slices: Any) -> dict[str, Any]:
    if not isinstance(slices, Mapping) or not all(isinstance(name, str) for name in slices):
        raise InputError(
            f'`slices` must be a dict from names to a key for each sample, as in slices={{"site": sites}}, got '
            f"{brief(slices)}."
        )
    return {str(name): keys for name, keys in slices.items()}


def _as_keys(value: Any, name: str, samples: int | None) -> Column:
    """Integers or bools in a new tensor, or a list of any other kind of id."""
    if value is None:
        raise InputError(f'`{name}` is None; expected a key for each sample. For samples without one, pass "none".')
    if isinstance(value, enum.Enum):
        value = [value]
    if isinstance(value, (list, tuple)) and any(issubclass(kind, enum.Enum) for kind in set(map(type, value))):
        value = [each.value if isinstance(each, enum.Enum) else each for each in value]
    if (listed := listed_ids(value, name, samples)) is not None:
        return listed
    keys = as_tensor(value, name)
    if keys.numel() and (keys.is_floating_point() or keys.shape[1:].numel() != 1):
        raise InputError(
            f"`{name}` must hold one integer, bool or string for each sample, got {keys.dtype} of shape "
            f"{tuple(keys.shape)}. Convert whole numbers with .long(), and sort real ones into ranges with "
            "torch.bucketize."
        )
    return keys.reshape(-1).to(torch.bool if keys.dtype == torch.bool else torch.int64, copy=True)


def _for_rows(values: Column, name: str, rows: int, owner: np.ndarray | None, samples: int | None) -> Column:
    """A single value holds for the whole update."""
    if len(values) == 1:
        return values if rows == 1 else columns.take(values, np.zeros(rows, np.int64))
    if owner is None:
        if len(values) != rows:
            raise InputError(
                f"This update has {rows} rows but `{name}` has {len(values)}. Pass a value for each row, or one for "
                "all. Where a sample has several rows, pass a value for each sample, and owner=."
            )
        return values
    least = int(owner.max(initial=-1)) + 1  # the last samples may have no rows
    if len(values) != samples and (samples is not None or len(values) < least or least < len(values) == rows):
        raise InputError(
            f"With owner=, `{name}` must hold a value for each of the {least if samples is None else samples} samples, "
            f"not for each row, but it has {len(values)}. For a value of each row's own, leave out owner=, and pass "
            "the sample's id as cluster=."
        )
    if least > len(values):
        raise InputError(f"`owner` holds {least - 1}, but there are {len(values)} samples. Pass positions from 0 up.")
    return columns.take(values, owner)

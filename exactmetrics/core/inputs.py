"""Converts what `update` was given to tensors and ids, and checks their rows and values."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..distributed.meshes import whole_tensor
from ..errors import InputError, LabelError, ShapeError
from ..kernels.arrays import Array, largest, tensor
from .checks import Check, ValidateArgs, check
from .identity.ids import listed_ids
from .masked_arrays import data_and_mask, has_masked_entries, warn_if_masked

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # torch has few operations for these
_COMMON_DTYPES = frozenset([torch.float32, torch.int64, torch.float16, torch.bfloat16, torch.float64])


class RaggedInput(InputError):
    """A list of tensors of different shapes. `update` then takes it as a batch with one sample for each entry."""

    def __init__(self, message: str, entries: int = 0) -> None:
        super().__init__(message)
        self.entries = entries


def as_tensor(value: Any, name: str) -> Tensor:
    """A detached tensor of real numbers. It may share the caller's memory; Python floats become float64.

    A DTensor stands for its whole value: see `whole_tensor`.
    """
    if type(value) is not Tensor:
        value = whole_tensor(value) if isinstance(value, Tensor) else _convert(value, name)
    if value.requires_grad or type(value) is not Tensor:
        value = value.detach()
    dtype = value.dtype
    if dtype.is_complex:
        raise InputError(f"`{name}` is {dtype}; expected real numbers. Pass its real part or its magnitude.")
    if dtype in _UNSIGNED:
        value = value.to(torch.int64)
        if dtype == torch.uint64 and (value < 0).any():
            raise InputError(
                f"`{name}` holds integers from 2**63 up, which only ids of shape (N,) may. Pass values as float64."
            )
    return value


def as_tensor_and_mask(value: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """As `as_tensor`, and which of its elements are valid if `value` is a masked array that hides some."""
    if type(value) is Tensor and value.dtype in _COMMON_DTYPES and not value.requires_grad:
        return value, None
    if not has_masked_entries(value):
        return as_tensor(value, name), None
    data, hidden = data_and_mask(value)
    return as_tensor(data, name), ~as_tensor(hidden, name)


def _convert(value: Any, name: str) -> Tensor:
    if type(value) in (float, int) and abs(value) < 2**63:
        return torch.from_numpy(np.array(value))
    warn_if_masked(value, name)
    try:
        if isinstance(value, (list, tuple)) and value and all(isinstance(item, Tensor) for item in value):
            return torch.stack([whole_tensor(item) for item in value])
        array = np.asarray(value)
        if array.dtype.hasobject:
            array = np.asarray(array.tolist())
        # torch refuses read-only memory, negative strides, foreign byte order and NumPy's second name for uint64.
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
        return torch.from_numpy(array.view(array.dtype.str))
    except (TypeError, ValueError, RuntimeError) as error:
        if (
            isinstance(value, (list, tuple))
            and len({getattr(item, "shape", None) or None for item in value} - {None}) > 1
        ):
            raise RaggedInput(f"`{name}` holds tensors of different shapes, {brief(value)}.", len(value)) from error
        raise InputError(
            f"`{name}` must be a tensor, an array or a rectangular list of numbers, got {brief(value)}."
        ) from error


def as_integers(value: Any, name: str, validate: ValidateArgs = True) -> Tensor:
    """An int64 tensor, from any integer or bool dtype, or from floats that hold whole numbers."""
    given = as_tensor(value, name)
    if given.dtype == torch.int64:
        return given
    whole = given.to(torch.int64)
    if validate and given.is_floating_point():
        check(validate, (whole != given) | given.isinf(), given, f"`{name}` must hold whole numbers", "", LabelError)
    return whole


def as_strings(value: Any) -> list[str] | None:
    """The entries of a sequence of strings or paths; None for anything else."""
    if isinstance(value, Tensor):
        return None
    if isinstance(value, (str, os.PathLike)):
        value = [value]
    elif hasattr(value, "__array__"):
        value = np.asarray(value)
        value = value.tolist() if value.dtype.kind in "UOT" and value.ndim == 1 else None
    if isinstance(value, (list, tuple)) and value and all(isinstance(s, (str, os.PathLike)) for s in value):
        return [str(string) for string in value]
    return None


def as_column(value: Any, name: str) -> Tensor | list[str]:
    """A tensor as `as_tensor` makes it, or a list of strings."""
    if (strings := as_strings(value)) is None:
        return as_tensor(value, name)
    warn_if_masked(value, name)
    return strings


def as_pair(preds: Any, target: Any) -> tuple[Any, Any]:
    """Two columns with the same number of rows."""
    usual = type(preds) is type(target) is Tensor and preds.dtype in _COMMON_DTYPES and target.dtype in _COMMON_DTYPES
    if not usual or preds.requires_grad or target.requires_grad:
        preds, target = as_column(preds, "preds"), as_column(target, "target")
    if not (usual and preds.ndim and target.ndim and preds.shape[0] == target.shape[0]):
        same_rows(preds=preds, target=target)
    return preds, target


def as_ids(value: Any, rows: int | None = None, name: str = "index") -> Tensor | list[Any]:
    """One id per row: a new 1-D int64 tensor, or a list as `listed_ids` makes it. `rows` is how many are expected."""
    if type(value) is Tensor and value.dtype is torch.int64 and value.ndim == 1:
        return value.clone()
    if (listed := listed_ids(value, name, rows, tables=True)) is not None:
        return listed
    ids = as_tensor([] if isinstance(value, np.ndarray) and not value.size else value, name)
    if (ids.is_floating_point() or ids.dtype == torch.bool) and ids.numel():
        raise InputError(
            f"`{name}` must be integers or strings, got {ids.dtype} ({brief(ids.flatten()[:3].tolist())}). "
            "Keep ids as int64 all the way: as floats, large ones run together."
        )
    if ids.ndim > 1 and ids.shape[1:].numel() != 1 and len(ids):
        raise InputError(f"`{name}` must hold one id per row, shape (N,) or (N, fields), got shape {tuple(ids.shape)}.")
    return ids.reshape(-1).to(torch.int64, copy=True)


def as_sample_ids(index: Any, owner: Any, rows: int | None) -> Tensor | list[Any]:
    """The ids in `index=`: one for each of the `rows` or, with `owner=`, one for each sample."""
    if owner is not None and isinstance(index, (list, tuple)):
        rows = None if as_owner(owner, None).any() else 1  # later samples may have no row, so their number is unknown
    return as_ids(index, rows)


def as_part(part: Any) -> int | str | None:
    """`part=` as a plain Python value."""
    if isinstance(part, Tensor):
        part = whole_tensor(part)
    if isinstance(part, (Tensor, np.ndarray, np.generic)) and part.ndim == 0:
        part = part.item()
    if part is None or isinstance(part, str):
        return part
    if isinstance(part, int):
        return int(part)
    raise InputError(f"`part` names a whole update with one integer or string, got {brief(part)}.")


def as_owner(value: Any, samples: int | None) -> np.ndarray:
    """For each row the position of its sample, which must be below `samples` if that is known. Waits for a device."""
    owner = None if as_strings(value) is not None else as_tensor(value, "owner")
    if owner is None or owner.ndim > 1 or (owner.numel() and (owner.is_floating_point() or owner.dtype == torch.bool)):
        raise InputError(
            "`owner` must hold one integer for each row, the position of its sample in the batch, got "
            f"{brief(value)}. For a mask, pass mask.nonzero()[:, 0]."
        )
    positions = owner.reshape(-1).to("cpu", torch.int64, copy=True).numpy()
    if positions.size and not 0 <= positions.min() <= positions.max() < (2**62 if samples is None else samples):
        expected = "from 0 up" if samples is None else f"from 0 to {samples - 1}, since `index` has {samples} ids"
        raise InputError(
            f"`owner` must hold positions {expected}, but they run from {positions.min()} to {positions.max()}. "
            "Pass where each row's sample stands in the batch, not the sample's id."
        )
    return positions


def has_rows(value: Any) -> bool:
    """Whether this is a sequence or an array with a first axis, and not a single value."""
    return isinstance(value, (list, tuple, range)) or getattr(value, "ndim", 0) > 0


def common_rows(inputs: Iterable[Any]) -> int | None:
    """A faster `same_rows` for valid inputs. It returns None where `same_rows` would raise, or if all are None."""
    count = None
    for value in inputs:
        if value is not None:
            shape = (len(value),) if isinstance(value, list) else value.shape
            if not shape or (count != shape[0] and count is not None):
                return None
            count = shape[0]
    return count


def same_rows(**inputs: Any) -> int:
    """The number of rows that all the named inputs have. Those that are None are skipped."""
    count, first = -1, ""
    for name, value in inputs.items():
        if value is None:
            continue
        if isinstance(value, Tensor) and not value.ndim:
            raise ShapeError(f"`{name}` is a single number; expected one row per sample, shape (N, ...).")
        rows = value.shape[0] if isinstance(value, Tensor) else len(value)
        if count < 0:
            count, first = rows, name
        elif rows != count:
            raise ShapeError(
                f"`{first}` has {count} rows but `{name}` has {rows}. Every input needs one row per sample, "
                "along its first dimension."
            )
    return count


def refuse(bad: Tensor, values: Tensor, expected: str, fix: str = "") -> None:
    """Raises if the mask `bad` marks any of `values`, naming the first such value and its row."""
    Check(bad, values, expected, fix).refuse()


def check_nan(
    validate: ValidateArgs, values: Array, name: str, counted: Array | None = None, by_class: bool = False
) -> None:
    """Refuses NaN, as `check` does, where the mask `counted` is true. With `by_class`, that lacks the second axis.

    A maximum is NaN if any value is, so on the host a valid batch costs one reduction.
    """
    if type(values) is np.ndarray and (top := largest(values)) == top:
        return
    values = tensor(values).amax(1) if by_class else tensor(values)
    bad = values.isnan() if counted is None else values.isnan() & tensor(counted)
    check(validate, bad, values, f"`{name}` must not be NaN", "Look for a diverged model or a 0/0 upstream.")


def brief(value: Any) -> str:
    """The start of a value's repr, for messages."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."

"""The inputs and options that only retrieval has, checked and brought to one form."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.checks import ValidateArgs, check
from ...core.identity.ids import listed_ids
from ...core.inputs import as_integers, as_tensor, refuse, same_rows
from ...core.state.columns import Column
from ...errors import InputError
from ...kernels.arrays import bits
from ...kernels.dispatch import accelerator_of, can_read
from .table import GALLERY, QUERY


def _as_dense(values: Any, name: str) -> Tensor:
    is_scipy = hasattr(values, "toarray")
    if is_scipy or (values := as_tensor(values, name)).layout != torch.strided:
        raise InputError(
            f"`{name}` is sparse, and only dense vectors are searched. For a sparse retriever, such as SPLADE or BM25, "
            "give the scores of its best documents to em.RunMetrics. A few columns can go as "
            f"{name}.{'toarray' if is_scipy else 'to_dense'}()."
        )
    return values


def as_embeddings(values: Any, name: str, validate: ValidateArgs = True) -> Tensor:
    values = _as_dense(values, name)
    if values.is_floating_point() and values.itemsize == 1:  # torch has few operations for float8
        values = values.bfloat16()
    if values.shape == (0,):
        return values.reshape(0, 1)
    if values.ndim != 2 or not values.shape[1]:
        fix = f"Use {name}[:, None] for single numbers."
        if sum(size > 1 for size in values.shape[1:]) > 1:
            fix = (
                "For a vector per token, as in ColBERT, score the documents yourself and give the scores to "
                "em.RunMetrics. Otherwise pool each sample to one vector, as your model does for retrieval."
            )
        elif values.ndim > 2:
            fix = f"Use {name}.flatten(1)."
        raise InputError(f"`{name}` must have shape (N, D), a vector per sample, got {tuple(values.shape)}. {fix}")
    could_fail = validate and values.is_floating_point() and len(values)
    if could_fail and not (can_read(values) and all(map(math.isfinite, values.aminmax()))):
        fix = "Look for a diverged model, an overflow in float16, or a zero vector that was normalised."
        check(validate, ~values.isfinite(), values, f"`{name}` must be finite, not NaN or infinite", fix)
    return values.to(torch.uint8) if values.dtype == torch.bool else values


def as_packed_bits(values: Any, name: str) -> tuple[Tensor, str]:
    """The bytes of integers of any width, or bools packed as `numpy.packbits` does, and the dtype that they came in."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "u" and values.ndim == 2:  # torch lacks most of these
        return as_tensor(np.ascontiguousarray(values).view(np.uint8), name), str(values.dtype)
    values = _as_dense(values, name)
    if values.ndim != 2 or not values.numel():
        return values, ""  # for `as_embeddings` to refuse
    if values.is_floating_point():
        raise InputError(
            f'distance="hamming" takes packed bits or bools, but `{name}` is {values.dtype}. For the signs of floats, '
            f"pass {name} > 0."
        )
    dtype = str(values.dtype).removeprefix("torch.")
    if values.dtype != torch.bool:
        return values.contiguous().view(torch.uint8), dtype
    padded = torch.nn.functional.pad(values, (0, -values.shape[1] % 8))
    return bits(*padded.unflatten(1, (-1, 8)).unbind(2)), dtype


def as_coordinates(values: Any, name: str, option: str, length: float, validate: ValidateArgs) -> Tensor:
    """Of shape (N, P), in a dtype fine enough to compare their differences with `length`."""
    values = as_tensor(values, name)
    if values.ndim not in (1, 2) or not values.numel():
        raise InputError(f"`{name}` must have shape (N,) or (N, P), got {tuple(values.shape)}.")
    if validate and values.is_floating_point():
        if not math.isfinite(largest := float(values.abs().max())):
            refuse(~values.isfinite(), values, f"`{name}` must be finite")
        spacing = torch.finfo(values.dtype).eps * 2.0 ** (math.frexp(largest)[1] - 1)
        if largest and spacing > length / 1000 > 0:
            raise InputError(
                f"`{name}` is {values.dtype}, too coarse for {option}={length:g}: near {largest:g} its values "
                f"are {spacing:g} apart. Keep them in float64 from the start, or subtract an origin first. "
                "Lightning's true half precision casts floats in a batch, but not integers."
            )
    return values.reshape(len(values), -1)


def one_each(values: Tensor, name: str) -> Tensor:
    if values.ndim == 0 or values.shape[1:].numel() != 1:
        raise InputError(f"`{name}` must hold one value per row, shape (N,), got {tuple(values.shape)}.")
    return values.reshape(-1)


def as_labels(values: Any, name: str, rows: int, validate: ValidateArgs) -> Column:
    return listed_ids(values, name, rows) or one_each(as_integers(values, name, validate), name)


def as_roles(is_query: Any, is_gallery: Any, rows: int) -> Tensor:
    if is_query is None and is_gallery is None:
        return torch.full((rows,), QUERY | GALLERY, dtype=torch.uint8, device="cpu")
    if isinstance(is_query, bool) and is_gallery is None:
        return torch.full((rows,), QUERY if is_query else GALLERY, dtype=torch.uint8, device="cpu")
    query, gallery = (_as_mask(flag, name, rows) for flag, name in [(is_query, "is_query"), (is_gallery, "is_gallery")])
    query, gallery = ~gallery if query is None else query, ~query if gallery is None else gallery
    if query.device != gallery.device:
        device = accelerator_of([query, gallery])
        query, gallery = query.to(device), gallery.to(device)
    return query.to(torch.uint8) * QUERY + gallery.to(torch.uint8) * GALLERY


def _as_mask(flag: Any, name: str, rows: int) -> Any:
    if flag is None:
        return None
    mask = as_tensor(flag, name)
    if mask.dtype != torch.bool:
        refuse((mask != 0) & (mask != 1), mask, f"`{name}` must be a bool or a mask, not row numbers")
    if mask.ndim:
        mask = one_each(mask, name)
        same_rows(embeddings=range(rows), **{name: mask})
    return mask.bool().expand(rows)

"""`all_gather` for uneven, empty and nested values, with gradients."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import _nested
from .._uncompiled import uncompiled
from ..errors import InputError, SyncError
from ..kernels.dispatch import accelerator_of, portable_name
from . import codec
from .peers import Peers
from .transport import Transport, connect


@uncompiled
def all_gather(x: Any, *, group: Any = None) -> Any:
    """Concatenates every rank's `x` along the first dimension, in rank order, on every rank.

    Tensors may be uneven or empty; a 0-d tensor counts as one row, and a bare `torch.empty(0)` joins any
    shape. Dtypes that differ are promoted to one that holds all values. The result is on this rank's device.

    The backward pass sums the gradient over ranks and hands each its own rows. Under DDP's averaging, a loss
    that every rank computes on the gathered rows therefore has the gradient of one process. It is collective
    as well: every rank must run it.

    Args:
        x: a tensor, a list or tuple of strings (it comes back as a list), None, or dicts, tuples and lists
            of them, of one structure on every rank.
        group: a process group or a one-dimensional `DeviceMesh`; the world by default.

    Raises:
        SyncError: on every rank, if the structures or shapes cannot be joined.

    Examples:
        >>> import torch, exactmetrics as em
        >>> shard = lambda rank: {"name": list("ab"[:rank]), "score": torch.arange(rank)}
        >>> em.testing.simulate(3, lambda rank: em.all_gather(shard(rank)))[0]
        {'name': ['a', 'a', 'b'], 'score': tensor([0, 0, 1])}
    """
    found = [("x" + "".join(f"[{key!r}]" for key in path), leaf) for path, leaf in _nested.leaves(x, _is_strings)]
    leaves = {path: leaf for path, leaf in sorted(found, key=lambda pair: pair[0]) if leaf is not None}
    with Peers(connect(group, device=accelerator_of(leaves.values())), "all_gather()", confirm=False) as peers:
        ranks = peers.gather({path: _describe(path, leaf) for path, leaf in leaves.items()})
        tensors = {path: torch.atleast_1d(leaf) for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
        _check_structure(ranks)
        layouts = [_layout(path, [rank[path] for rank in ranks]) for path in tensors]
        inputs = [_differentiable(*pair) for pair in zip(tensors.values(), layouts, strict=True)]
        joined = dict(zip(tensors, _Gather.apply(peers, layouts, *inputs) if inputs else (), strict=True))
    for path in leaves.keys() - tensors.keys():
        joined[path] = [string for rank in ranks for string in rank[path]]
    results = (joined.get(path) for path, _ in found)
    return _nested.map_leaves(lambda _: next(results), x, _is_strings, _rebuild)


def common_dtype(dtypes: set[torch.dtype]) -> torch.dtype:
    """A dtype that holds the values of all. `torch.promote_types` alone would round int64 to float16."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    wide = {torch.int64 if dtype in (torch.uint16, torch.uint32, torch.uint64) else dtype for dtype in dtypes}
    wide = {torch.bfloat16 if dtype.is_floating_point and dtype.itemsize == 1 else dtype for dtype in wide}
    inexact = {dtype for dtype in wide if dtype.is_floating_point or dtype.is_complex}
    if inexact and wide - inexact - {torch.bool}:
        wide.add(torch.float64)
    return functools.reduce(torch.promote_types, wide)


def _is_strings(value: Any) -> bool:
    """Whether a value is a batch of strings. Tuples count, since a loader's default collate function makes those."""
    sequence = isinstance(value, (list, tuple)) and not hasattr(value, "_fields")
    return sequence and all(isinstance(item, str) for item in value)


def _rebuild(container: Any, items: list[Any]) -> Any:
    """Lists and tuples keep their own type, named tuples too. Mappings become dicts."""
    if isinstance(container, Mapping):
        return _nested.as_builtin(container, items)
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def _describe(path: str, leaf: Any) -> Any:
    """What other ranks must know of a leaf: the strings themselves, or a tensor's dtype, shape and device."""
    if _is_strings(leaf):
        return list(leaf)
    if not isinstance(leaf, Tensor):
        raise InputError(
            f"all_gather takes tensors, lists of strings, and dicts or tuples of them, but {path} is a "
            f"{type(leaf).__name__}. Make it a tensor or a list of strings."
        )
    if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
        raise InputError(f"all_gather takes dense tensors, but {path} is sparse, nested or quantized.")
    needs_grad = leaf.requires_grad and torch.is_grad_enabled()
    return codec.dtype_name(leaf.dtype), list(leaf.shape) or [1], needs_grad, portable_name(leaf.device)


def _check_structure(ranks: list[dict[str, Any]]) -> None:
    def outline(leaves: dict[str, Any]) -> list[str]:
        return [f"{path}: {'strings' if isinstance(leaf, list) else 'tensor'}" for path, leaf in leaves.items()]

    for rank, leaves in enumerate(ranks):
        if outline(leaves) != outline(ranks[0]):
            raise SyncError(
                f"all_gather needs one structure on every rank, but rank 0 passed {outline(ranks[0])} and rank "
                f"{rank} passed {outline(leaves)}. A rank with nothing to send passes empty tensors and lists."
            )


class _Layout(NamedTuple):
    """The dtype and row count of one tensor on each rank, and the form of the joined tensor."""

    dtypes: list[torch.dtype]
    rows: list[int]
    row_shape: list[int]
    dtype: torch.dtype
    needs_grad: bool
    same_device_type: bool  # all ranks hold it on one type of device, and so choose the same backend


def _layout(path: str, descriptions: list[tuple[str, list[int], bool, str]]) -> _Layout:
    names, all_shapes, grads, devices = zip(*descriptions, strict=True)
    dtypes = [getattr(torch, name) for name in names]
    shapes = {rank: shape for rank, shape in enumerate(all_shapes) if shape != [0]} or {0: [0]}
    first = min(shapes)
    for rank, shape in shapes.items():
        if shape[1:] != shapes[first][1:]:
            raise SyncError(
                f"all_gather cannot join {path}: it has shape {tuple(shapes[first])} on rank {first} and "
                f"{tuple(shape)} on rank {rank}. Only the first dimension may differ: pad the others."
            )
    rows = [shape[0] for shape in all_shapes]
    # The dtype of an empty tensor is often an accident, and must not turn labels into floats.
    dtype = common_dtype({dtype for dtype, n in zip(dtypes, rows, strict=True) if n} or set(dtypes))
    needs_grad = (dtype.is_floating_point or dtype.is_complex) and any(grads)
    return _Layout(dtypes, rows, shapes[first][1:], dtype, needs_grad, len(set(devices)) == 1)


def _differentiable(tensor: Tensor, layout: _Layout) -> Tensor:
    """If any rank wants a gradient, all must take part in the backward pass, also those that need none."""
    if not layout.needs_grad or tensor.requires_grad:
        return tensor
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return (tensor.clone() if inexact else tensor.to(layout.dtype)).requires_grad_()


class _Gather(torch.autograd.Function):
    """One node for all tensors of a call, so that their backward collectives run in one order."""

    @staticmethod
    def forward(ctx: Any, peers: Peers, layouts: list[_Layout], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.transport, ctx.layouts = peers.transport, layouts
        ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in tensors]
        joined = tuple(_join(peers, *pair) for pair in zip(tensors, layouts, strict=True))
        ctx.mark_non_differentiable(*(t for t, layout in zip(joined, layouts, strict=True) if not layout.needs_grad))
        return joined

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        transport: Transport = ctx.transport
        with Peers(transport, "the backward pass of all_gather()", confirm=False) as peers:
            if len({str(shapes) for shapes in peers.gather([list(grad.shape) for grad in grads])}) > 1:
                raise SyncError("The ranks run the backward passes of all_gather in different orders.")
        own: list[Tensor | None] = []
        for grad, layout, (shape, dtype) in zip(grads, ctx.layouts, ctx.inputs, strict=True):
            if not layout.needs_grad:
                own.append(None)
                continue
            near = transport.near(grad.device) if layout.same_device_type else transport
            total = near.all_reduce(grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True), "sum")
            own.append(total.split(layout.rows)[transport.rank].reshape(shape).to(grad.device, dtype))
        return None, None, *own


def _join(peers: Peers, tensor: Tensor, layout: _Layout) -> Tensor:
    width = math.prod(layout.row_shape)
    sizes = [n * width * dtype.itemsize for n, dtype in zip(layout.rows, layout.dtypes, strict=True)]
    raw = codec.as_bytes(tensor.to(layout.dtypes[peers.rank]))
    joined = tensor.new_empty(sum(layout.rows), *layout.row_shape, dtype=layout.dtype)
    received = peers.gather_bytes(raw, sizes, layout.same_device_type)
    for rows, row, dtype in zip(joined.split(layout.rows), received, layout.dtypes, strict=True):
        if len(row):
            rows.copy_(row.view(dtype).reshape(rows.shape))
    return joined

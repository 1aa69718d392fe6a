"""How CUDA and MPS differ from the CPU, as far as the stand-in knows. Add a rule when real hardware shows another."""

from typing import Any, NamedTuple

import numpy as np
import torch

# Operators whose result, or its size, the host has to read. `bincount` reads the least and the greatest value.
_WAITS = {"bincount": 2} | dict.fromkeys(
    ["_local_scalar_dense", "equal", "nonzero", "masked_select", "repeat_interleave", "_linalg_check_errors"], 1
)
_WAITS |= dict.fromkeys(["_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"], 1)
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_HOST_SCALARS = {"masked_fill", "index_fill", "index_put"}  # as do pointwise and in-place operators

# On CUDA these take no integers, although they do on the CPU.
_FLOATS_ONLY = {"mm", "bmm", "mv", "dot", "vdot", "addmm", "addbmm", "baddbmm", "addmv", "convolution", "_convolution"}
_FLOATS_ONLY |= {"avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"}
_FLOATS_ONLY |= {"upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}
_NOT_ON_CUDA = {"histogram", "_histogramdd_bin_edges", "_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors"}

# The forward operators that the documentation of `torch.use_deterministic_algorithms` lists as raising on CUDA, in any
# supported version of torch, and `index_reduce`. `_is_nondeterministic` has those that depend on their arguments.
_NONDETERMINISTIC = {"histc", "kthvalue", "put", "max_unpool2d", "max_unpool3d", "nll_loss2d_forward", "index_reduce"}


class Call(NamedTuple):
    """One call of an ATen operator."""

    op: Any
    name: str  # without the overload
    args: tuple
    kwargs: dict
    tensors: list  # all that the arguments hold
    device: torch.device  # of the result


def check(call, kind):
    """Raises what the device would raise."""
    if call.name not in ("_to_copy", "copy_") and "device" not in call.kwargs:
        _check_one_device(call)
    if kind == "mps":
        _check_mps(call)
    if kind == "cuda":
        name = call.name.removesuffix("_")
        if name in _NOT_ON_CUDA:
            raise NotImplementedError(f"Could not run '{call.op}' with arguments from the 'CUDA' backend.")
        dtype = call.tensors[0].dtype if call.tensors else None
        if (name in _FLOATS_ONLY and not _is_inexact(dtype)) or (name == "scatter_reduce" and dtype == torch.bool):
            raise NotImplementedError(f'"{name}_cuda" not implemented for {dtype}')
        if torch.are_deterministic_algorithms_enabled() and _is_nondeterministic(name, call):
            raise RuntimeError(
                f"{call.op} does not have a deterministic implementation on CUDA, but you set "
                "'torch.use_deterministic_algorithms(True)'."
            )


def _check_mps(call):
    if call.name.startswith("index_add") and call.args[0].dtype == torch.int64 and torch.__version__ < (2, 9):
        raise RuntimeError("index_add(): Expected non int64 dtype for source.")
    if any(source.is_cpu and not blocks for source, blocks in crossings(call)):
        raise RuntimeError("A non_blocking copy to MPS may read the host's memory after it has been freed.")


def check_dtype(dtype, kind):
    if kind == "mps" and dtype in (torch.float64, torch.complex128):
        raise TypeError(f"Cannot convert a MPS Tensor to {dtype} as the MPS framework doesn't support it.")


def _check_one_device(call):
    host_indices = [index for index in _indices(call) if index.is_cpu]
    for tensor in call.tensors:
        if tensor.device == call.device or any(tensor is index for index in host_indices):
            continue
        if call.name.endswith("_"):
            takes_scalar = tensor is not call.args[0]
        else:
            takes_scalar = torch.Tag.pointwise in call.op.tags or call.name in _TAKE_HOST_SCALARS
        if not (takes_scalar and tensor.is_cpu and tensor.ndim == 0):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {call.device} and {tensor.device} "
                f"in {call.op}"
            )


def _is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def _is_nondeterministic(name, call):
    if name in ("median", "nanmedian"):
        return len(call.args) > 1  # along a dimension, with indices
    if name == "bincount":
        return len(call.tensors) > 1  # with weights
    if name == "cumsum":
        return _is_inexact(call.kwargs.get("dtype") or call.args[0].dtype)
    if name == "scatter_reduce":
        return call.args[4] == "prod"
    return name in _NONDETERMINISTIC


def _indices(call):
    """The tensors that index a device tensor. They may be on the host."""
    indexes_device = call.name in _INDEXING and not call.args[0].is_cpu
    return [index for index in call.args[1] if index is not None] if indexes_device else []


def crossings(call):
    """The tensors that the call copies between host and device, each with whether the host waits for the copy."""
    if call.name == "_to_copy":
        copies = [(call.args[0], call.device, not call.kwargs.get("non_blocking"))]
    elif call.name == "copy_":
        copies = [(call.args[1], call.args[0].device, call.args[2:] != (True,))]
    else:
        copies = [(index, call.device, True) for index in _indices(call)]
    return [(source, blocks) for source, to, blocks in copies if source.is_cpu != (to.type == "cpu") and source.numel()]


def waits(call):
    """How often the call makes the host wait, apart from its copies."""
    if call.name in _INDEXING:
        masks = [index for index in _indices(call) if index.dtype == torch.bool and not index.is_cpu]
        is_masked_fill = call.name != "index" and call.args[2].is_cpu and len(_indices(call)) == 1
        return 0 if is_masked_fill else len(masks)
    return 0 if call.kwargs.get("output_size") is not None else _WAITS.get(call.name, 0)


def contention(name, args):
    """The most atomic adds that an operator makes to one address, given its arguments on the host."""
    name = name.strip("_")
    if name in ("index_add", "index_reduce"):
        hits = args[2].reshape(-1).bincount()
    elif name in ("scatter_add", "scatter_reduce"):
        hits = torch.zeros(args[0].shape, dtype=torch.int64).scatter_add_(*args[1:3], torch.ones_like(args[2]).long())
    else:  # `bincount` adds in shared memory first, and `index_put_` sorts
        return 0
    return int(hits.max()) if hits.numel() else 0


def run_as_cuda_rounds(call, args, kwargs):
    """TF32 keeps ten bits of each factor. CUDA's float64 root is correctly rounded, as NumPy's is and MKL's is not.

    CUDA divides by a number on the host by multiplying with its reciprocal. `args` are the call's, on the host.
    """
    op, name = call.op, call.name
    if name in ("div", "div_") and getattr(call.args[1], "is_cpu", True) and args[0].is_floating_point() and not kwargs:
        width = torch.promote_types(args[0].dtype, torch.float32)
        return (torch.mul if name == "div" else torch.Tensor.mul_)(args[0], 1 / torch.as_tensor(args[1], dtype=width))
    if name == "mm" and args[0].dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        args = [(factor.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for factor in args]
    if name in ("sqrt", "sqrt_") and args[0].dtype == torch.float64 and not kwargs:
        with np.errstate(invalid="ignore"):
            root = torch.as_tensor(np.sqrt(args[0].numpy()))
        return root if name == "sqrt" else args[0].copy_(root)
    return op(*args, **kwargs)

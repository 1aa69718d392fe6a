"""Every choice that depends on the device. No other file looks at a device's type.

The *host* is the CPU, and any other device is an *accelerator*. Reading a value from an accelerator makes the host wait
for all the work queued there, so an `update` avoids it.

| To | Use |
|---|---|
| run NumPy or C on the host, and torch on an accelerator | `@kernel` |
| check values only where that costs no wait | `can_read` |
| compute in float64, which Apple's MPS lacks | `where_float64_works`, `widest_float`, `dtype_on`, `moved_exactly` |
| pick a block size, a memory budget or an algorithm | `tuned` |
| bring two tensors to one device | `accelerator_of`, `send` |
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from . import extension

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Kernel(NamedTuple):
    """The versions of one computation. They take the same arguments and give the same result, bit for bit."""

    reference: Callable[..., Any]  # for tensors on the host, usually in NumPy
    device: Callable[..., Any] | None  # in torch, for tensors on any device
    compiled: Callable[..., Any] | None  # for the host, with the C extension


KERNELS: dict[str, Kernel] = {}  # by function name; tests/kernels/test_versions.py needs a case for each


def kernel(
    *, device: Callable[..., Any] | None = None, compiled: Callable[..., Any] | None = None, needs_float64: bool = False
) -> Callable[[F], F]:
    """Registers the decorated function as a kernel's reference version, and replaces it with one that dispatches.

    The device of the first argument decides. Pass all arguments by position.

    Args:
        device: the version for accelerators. It must not wait, unless the size of its result depends on the values.
            A kernel without one is for the host alone, and may take NumPy arrays.
        compiled: the version that calls `extension.functions`. It may return NotImplemented, before it has changed any
            argument, to leave an input to the reference.
        needs_float64: on a device without float64, copy the tensors to the host and run there.
    """

    def register(reference: F) -> F:
        KERNELS[reference.__name__] = Kernel(reference, device, compiled)

        @functools.wraps(reference)
        def dispatch(first: Tensor, *rest: Any) -> Any:
            if device is None or first.is_cpu:
                if compiled and extension.level and (result := compiled(first, *rest)) is not NotImplemented:
                    return result
                return reference(first, *rest)
            if needs_float64 and not has_float64(first.device):
                return dispatch(first.cpu(), *(each.cpu() if isinstance(each, Tensor) else each for each in rest))
            return device(first, *rest)

        return cast(F, dispatch)

    return register


# Whether a tensor's values can be read, with `.item()` or `.numpy()`, without waiting for an accelerator.
# An attrgetter costs half as much as a Python function, and small updates call this several times.
can_read: Callable[[Tensor], bool] = operator.attrgetter("is_cpu")


def has_values(tensor: Tensor) -> bool:
    """False on the meta device."""
    return not tensor.is_meta


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def tuned(device: torch.device, *, host: T, accelerator: T) -> T:
    """The setting that suits `device`. It may change speed and memory, never a result."""
    return host if is_host(device) else accelerator


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that lacks it."""
    return torch.float64 if has_float64(device) else torch.float32


def dtype_on(device: torch.device | str, dtype: torch.dtype) -> torch.dtype:
    """The dtype itself, or float32 for float64 on a device that lacks it."""
    return widest_float(torch.device(device)) if dtype == torch.float64 else dtype


def where_float64_works(tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy on the host if its device lacks float64. The dtype stays."""
    return tensor if tensor.is_cpu or has_float64(tensor.device) else tensor.cpu()


def accelerator_of(values: Iterable[Any]) -> torch.device | None:
    """The device of the first tensor among `values` that is not on the host, if there is one."""
    return next((value.device for value in values if isinstance(value, Tensor) and not value.is_cpu), None)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. float64 becomes float32 if the device lacks it.

    A copy from ordinary host memory to CUDA does not wait, since the driver has read the memory when it returns. Other
    copies must: MPS would read it after it is freed, and CUDA would read pinned memory after the caller has reused it.
    """
    if tensor.dtype == torch.float64:
        tensor = tensor.to(widest_float(device))
    return tensor.to(device, non_blocking=device.type == "cuda" and tensor.is_cpu and not tensor.is_pinned())


def moved_exactly(tensor: Tensor, device: torch.device | str) -> Tensor:
    """The tensor on `device`, unless it is a float64 that the device could not hold."""
    return tensor if tensor.dtype == torch.float64 and not has_float64(torch.device(device)) else tensor.to(device)


def portable_name(device: torch.device) -> str:
    """The device's name without its index, which means the same on every rank. `torch.device` accepts it."""
    return device.type


def generator_module(device: torch.device) -> Any:
    """The module, such as `torch.cuda`, that gets and sets the device's own random generator; None if it has none."""
    return None if device.type in ("cpu", "meta") else torch.get_device_module(device)


def matmul_settings(device: torch.device) -> Any:
    """The part of `torch.backends` that sets the precision of matrix products on `device`; None in an older torch."""
    return getattr(torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn, "matmul", None)


def adds_int64_by_index(device: torch.device) -> bool:
    """Whether `index_add_` takes int64."""
    return device.type != "mps" or torch.__version__ >= "2.9"  # it compares as a version, not as a string


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"

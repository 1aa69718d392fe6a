"""Registers the stand-in with torch.

A device tensor is a CPU tensor whose DLPack capsule was given another device code. Every ATen operator gets a kernel
for that device, which runs the CPU's kernel on the same memory. So `type(x) is Tensor`, and torch refuses `.numpy()`.
"""

import ctypes
import functools
import sys
import warnings
from pathlib import Path

import torch
from torch import Tensor

from . import counts, rules

_DLPACK_CODES = {"cpu": 1, "cuda": 2, "mps": 8}
_HOST = torch.device("cpu")
_METADATA = {"set_", "set_data", "resize_", "is_pinned", "_pin_memory", "record_stream", "is_set_to", "_unsafe_view"}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def retag(tensor, device):
    """The same memory, said to be on another device."""
    capsule = torch._C._to_dlpack(tensor)
    device_field = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    device_field[:] = _DLPACK_CODES[device.type], device.index or 0
    alias = torch._C._from_dlpack(capsule)
    return alias.conj() if tensor.is_conj() else alias


def map_tensors(function, value):
    """Applies a function to the tensors among an operator's arguments or results."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        mapped = [map_tensors(function, item) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def why_unavailable():
    """None if the stand-in works here. It writes to torch's own memory, so another build could crash."""
    pins = (Path(__file__).parents[3] / "requirements-dev.txt").read_text().split()
    needed = next(pin for pin in pins if pin.startswith("torch==")).removeprefix("torch==") + "+cpu"
    if sys.platform == "linux" and str(torch.__version__) == needed:
        return None
    return f"The stand-in for a GPU needs torch {needed} on Linux, but this is {torch.__version__} on {sys.platform}."


@functools.cache  # also keeps it alive: torch would drop the kernels with it
def install(kind="cuda"):
    """Makes `kind`, which is "cuda" or "mps", a working device for the rest of this process."""
    if reason := why_unavailable():
        raise RuntimeError(reason)
    return _StandIn(kind)


class _StandIn:
    def __init__(self, kind):
        self.kind, self.index, self.wait_is_error = kind, 0, False
        self._register_guard()
        self._register_kernels()
        self._patch_python_api()

    def run(self, op, name, /, *args, **kwargs):
        """The device's kernel for every operator."""
        tensors, originals = [], {}

        def on_host(tensor):
            alias = tensor if tensor.is_cpu else retag(tensor, _HOST)
            tensors.append(tensor)
            originals[id(alias)] = tensor
            return alias

        def on_device(tensor):
            if id(tensor) in originals:  # written in place
                return originals[id(tensor)]
            return tensor if device == _HOST else self._allocate(tensor, device)

        host_args, host_kwargs = map_tensors(on_host, (args, kwargs))
        device = kwargs.get("device") or next(tensor.device for tensor in tensors if not tensor.is_cpu)
        if device.index is None and device != _HOST:
            device = torch.device(self.kind, self.index)
        if "device" in kwargs:
            host_kwargs["device"] = _HOST
        call = rules.Call(op, name, args, kwargs, tensors, device)
        rules.check(call, self.kind)
        if counts.active or self.wait_is_error:
            self._count_traffic(call)
        result = rules.run_as_cuda_rounds(call, host_args, host_kwargs)
        if counts.active and device != _HOST and not name.startswith(("empty", "new_empty")):
            _count_work(name, host_args, result)
        return map_tensors(on_device, result)

    def _allocate(self, tensor, device):
        rules.check_dtype(tensor.dtype, self.kind)
        counts.memory.allocate(tensor.untyped_storage(), device.index)
        return retag(tensor, device)

    def _count_traffic(self, call):
        waits = rules.waits(call)
        for source, blocks in rules.crossings(call):
            counts.add("to_device" if source.is_cpu else "to_host", source.nbytes)
            waits += blocks
        if waits and self.wait_is_error:
            raise RuntimeError("called a synchronizing CUDA operation")
        if waits:
            counts.add("waits", waits)

    def _register_guard(self):
        """Any device needs a guard. Python may supply one only for PrivateUse1, so it is moved to our device's slot."""
        device_type = getattr(torch._C._autograd.DeviceType, self.kind.upper())
        private_use = int(torch._C._autograd.DeviceType.PrivateUse1)
        self.guard = type("Guard", (torch._C._acc.DeviceGuard,), {"type_": lambda self: device_type})()
        torch._C._acc.register_python_privateuseone_device_guard(self.guard)
        c10 = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so")
        guards = (ctypes.c_void_p * (private_use + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
        guards[int(device_type)], guards[private_use] = guards[private_use], None

    def _register_kernels(self):
        self.library, has = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
        cpu_keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, _, local_name = full_name.partition("::")
            name, _, overload = local_name.partition(".")
            is_generic = any(has(full_name, f"CompositeExplicitAutograd{kind}") for kind in ("", "NonFunctional"))
            is_decomposed = has(full_name, "CompositeImplicitAutograd")
            if namespace != "aten" or is_decomposed or not (is_generic or has(full_name, "CPU")):
                continue
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            only_describes_memory = op.is_view or name in _METADATA or torch.Tag.inplace_view in op.tags
            if not (only_describes_memory or name.startswith(("sym_", "unsafe_split"))):
                kernel = functools.partial(self.run, op, name)
            elif not is_generic:
                kernel = functools.partial(op.redispatch, cpu_keys)
            else:
                continue
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about overriding a kernel
                self.library.impl(local_name, kernel, self.kind.upper())

    def _patch_python_api(self):
        """`is_available()` stays False, so that other libraries do not look for a driver."""
        replacements = {
            "_lazy_init": lambda: None,
            "device_count": lambda: 2 if self.kind == "cuda" else 1,
            "current_device": lambda: self.index,
            "set_device": lambda to: setattr(self, "index", to if isinstance(to, int) else torch.device(to).index),
            "synchronize": lambda device=None: counts.add("waits"),
            "set_sync_debug_mode": lambda mode: setattr(self, "wait_is_error", mode == "error"),
            "is_bf16_supported": lambda: True,
            "memory_allocated": lambda device=None: counts.memory.in_use,
            "memory_reserved": lambda index: counts.memory.by_index[index],
            "max_memory_allocated": lambda device=None: counts.memory.peak,
            "reset_peak_memory_stats": lambda device=None: counts.memory.reset_peak(),
            # Random numbers come from the CPU's generator.
            "get_rng_state": lambda device=None: torch.get_rng_state(),
            "set_rng_state": lambda state, device=None: None,
        }
        vars(getattr(torch, self.kind)).update(replacements)
        torch.cuda.amp.common.amp_definitely_not_available = lambda: self.kind != "cuda"
        torch.Generator = _host_generator(torch.Generator)
        deepcopy = Tensor.__deepcopy__  # it would ask the device for a storage
        Tensor.__deepcopy__ = lambda tensor, memo: deepcopy(tensor, memo) if tensor.is_cpu else tensor.detach().clone()


def _host_generator(generator):
    """A class that passes for `torch.Generator`, and makes generators of the CPU for any device."""

    class Meta(type(generator)):
        def __call__(cls, device="cpu"):
            return generator()

        def __instancecheck__(cls, instance):
            return isinstance(instance, generator)

        def __subclasscheck__(cls, subclass):
            return issubclass(subclass, generator)

    return Meta("Generator", (), {})


def _count_work(name, host_args, result):
    counts.add("operators")
    map_tensors(lambda tensor: counts.add("written", tensor.nbytes), result)
    contention = rules.contention(name, host_args)
    for block in counts.active:
        block.names[name] += 1
        counts.raise_to(block, "contention", contention)

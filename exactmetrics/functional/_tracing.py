"""Finds out whether a function is being transformed or traced. Exact arithmetic reads values, which neither allows.

It relies on private parts of torch; tests/functional/test_transforms.py checks how they behave.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._nested import map_leaves
from ..kernels.dispatch import widest_float


def is_traced(arguments: Iterable[Any]) -> bool:
    """False under a `torch.compile` that may break its graph, since our code can then run outside it."""
    if torch.compiler.is_dynamo_compiling():
        return _needs_one_graph()
    if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
        return True
    return any(isinstance(each, Tensor) and _is_stand_in(each) for each in arguments)


def _is_stand_in(tensor: Tensor) -> bool:
    """Whether it is a fake tensor, as `torch.export` passes, or carries a tangent for forward-mode differentiation."""
    return isinstance(tensor, torch._subclasses.FakeTensor) or forward_ad.unpack_dual(tensor).tangent is not None


def _needs_one_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


# What `torch.compiler.assume_constant_result` does, without its import of the compiler: run it, and do not trace it.
vars(_needs_one_graph)["_dynamo_marked_constant"] = True


def in_our_dtypes(value: Any) -> Any:
    """A stock function's result as float64 or int64, by operations that can be traced."""
    return map_leaves(_cast, value)


def _cast(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.to(widest_float(leaf.device) if leaf.is_floating_point() else torch.int64)

"""Keeps `torch.compile` and autocast out of a metric's methods."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._uncompiled import uncompiled


def without_compile_or_autocast(method: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a method outside `torch.compile` and autocast, which could change its bits or compile it again and again."""

    @uncompiled
    def outside_both(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for kind in ("cpu", "cuda", "mps", "xpu"):
                if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            return method(*args, **kwargs)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Private, but one call in place of one for each type of device. It overlooks MPS.
        if is_dynamo_compiling() or torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps"):
            return outside_both(*args, **kwargs)
        return method(*args, **kwargs)

    return call

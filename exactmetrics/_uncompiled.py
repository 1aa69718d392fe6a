"""Keeps `torch.compile` out of code that it could only slow down or retrace."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """`torch.compiler.disable` without its import of the compiler, which would cost every user seconds."""
    disabled = torch._disable_dynamo(function)  # private: the one form that imports it only when called

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)

"""How much working memory a search or a bootstrap may use: the `max_memory` option, its default and its lower limit."""

import math
import numbers
import re
from typing import Any

import torch

from ..errors import InputError, warn
from ..kernels.dispatch import tuned

# Smaller tiles spend their time in Python: below this limit, a search of a few thousand rows takes minutes.
LEAST_MEMORY = 1_000_000


def default_memory(device: torch.device) -> int:
    return tuned(device, host=2**28, accelerator=2**31)


def usable(memory: int) -> int:
    """The bytes to work with when offered `memory`."""
    return max(memory, LEAST_MEMORY)


def as_bytes(memory: Any) -> int | None:
    """Parses `max_memory`, and warns if it is below the limit."""
    if memory is None:
        return None
    match = re.fullmatch(r"(\d+\.?\d*) *([KMGT])(i?)B?", memory, re.IGNORECASE) if isinstance(memory, str) else None
    size = float(match[1]) * (1024 if match[3] else 1000) ** "_KMGT".index(match[2].upper()) if match else memory
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not 1024 <= float(size) < math.inf:
        raise InputError(f'`max_memory` is a number of bytes from 1024 up, or a size such as "512MB"; got {memory!r}.')
    if (size := int(float(size))) < LEAST_MEMORY:
        least = f"{LEAST_MEMORY // 10**6}MB"
        warn(
            f"max_memory={memory!r} is {size:,} bytes, below the least that is needed to run at a useful speed, "
            f'so it will use {least}. Pass max_memory="{least}" or more, or leave it out.',
            UserWarning,
        )
    return size

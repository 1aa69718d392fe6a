"""Loads the optional C extension, whose sources are in `csrc/`. Without it, every result has the same bits.

`EXACTMETRICS_EXTENSION=off` switches it off, and a level such as `avx2` limits its vector instructions.
"""

import contextlib
import importlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_VARIABLE = "EXACTMETRICS_EXTENSION"


def _load() -> Any:
    """The module, with a function for each EXPORT in csrc/. None if it is absent, or was built from other sources."""
    try:
        module = importlib.import_module("._compiled", __package__)
    except ImportError:
        return None
    # Only a checkout has the sources, and only there can they change after the build. setup.py takes the same checksum.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).with_name("csrc").glob("*.[ch]")))
    return module if not sources or getattr(module, "_SOURCES", None) == zlib.crc32(sources) else None


functions = _load()
LEVELS: tuple[str, ...] = functions._levels() if functions else ()  # those that this processor has, lowest first
level: str | None = None  # the one in use; None while the extension is off or absent


def describe() -> str:
    """Which code runs on the CPU, for people."""
    if level:
        return f"the C extension ({level})"
    return f"NumPy, since the C extension {'is switched off' if functions else 'was not built, or is out of date'}"


@contextlib.contextmanager
def using(chosen: str | None) -> Iterator[None]:
    """Runs a block at one of `LEVELS`, or with None without the extension. It affects all threads."""
    before = level
    _choose(chosen)
    try:
        yield
    finally:
        _choose(before)


def _choose(chosen: str | None) -> None:
    global level
    if chosen:
        functions._set_level(chosen)
    level = chosen


def _from_environment() -> str | None:
    wanted = os.environ.get(_VARIABLE, "").lower()
    if wanted in ("off", "0") or not LEVELS:
        return None
    if wanted not in ("", "on", "1", *LEVELS):
        raise ValueError(f"{_VARIABLE} is {wanted!r}. On this processor it can be: on, off, {', '.join(LEVELS)}.")
    return wanted if wanted in LEVELS else LEVELS[-1]


_choose(_from_environment())

"""The options of one call of a public function, and its progress bar and warnings."""

import numbers
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args

import numpy as np
import torch
from tqdm.auto import tqdm

from ..core.hints import Bias
from ..core.memory import as_bytes, default_memory, usable
from ..core.options import one_of, whole_number
from ..distributed import Peers
from ..errors import InputError

Method = Literal["auto", "bootstrap", "basic", "centered", "delong", "wilson"]

BOOTSTRAPS = ("bootstrap", "basic", "centered")
MOST_REPLICATES = 1_000_000
_LONG = 5.0  # seconds before the bar appears
_ROUND = 1.0  # seconds of work between two meetings of the ranks


class Run:
    """One call. `details` are whatever else the ranks must agree on."""

    def __init__(
        self,
        caller: str,
        level: float = 0.95,
        method: Method = "auto",
        replicates: int = 1000,
        seed: int = 0,
        max_memory: int | str | None = None,
        progress: bool = True,
        details: Any = (),
    ) -> None:
        self.caller, self.progress = caller, progress
        if isinstance(level, bool) or not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
            raise InputError(f"`level` must lie between 0 and 1, such as 0.95 for a 95% interval, got {level!r}.")
        self.level: float = float(level)
        self.method: Method = one_of(method, get_args(Method), "method")
        self.replicates: int = whole_number(replicates, "replicates")
        self.seed: int = whole_number(seed, "seed", 0)
        if self.replicates > MOST_REPLICATES or self.seed >= 2**64:
            raise InputError(
                f"`replicates` may be at most {MOST_REPLICATES:,} and `seed` at most 2**64 - 1, got {replicates:,} and "
                f"{seed}."
            )
        self.memory: int = usable(as_bytes(max_memory) or default_memory(torch.device("cpu")))
        options = {
            "level": self.level,
            "method": method,
            "replicates": replicates,
            "seed": seed,
            "max_memory": self.memory,
        }
        self.arguments: str = ", ".join([*map(repr, details), *(f"{name}={value}" for name, value in options.items())])
        self._warnings: dict[str, type[Warning]] = {}
        self._bar: Any = None

    def bootstrap_method(self, bias: Bias) -> str:
        return self.method if self.method in BOOTSTRAPS else "centered" if bias else "bootstrap"

    @contextmanager
    def working(self, peers: Peers) -> Iterator[None]:
        """Shows a bar on rank 0 once the work has taken a few seconds."""
        hidden = not self.progress or peers.rank != 0
        layout = "{l_bar}{bar}| {elapsed}<{remaining}"
        with tqdm(desc=self.caller, total=0, bar_format=layout, delay=_LONG, leave=False, disable=hidden) as self._bar:
            yield

    def expect(self, steps: int) -> None:
        self._bar.total += steps

    def advance(self, steps: int) -> None:
        self._bar.update(steps)

    def paced(self, work: Iterator[np.ndarray], peers: Peers) -> list[np.ndarray]:
        """Collective. This rank's results. Each entry along a result's first axis counts as a step.

        The ranks meet every second, so that one with much to do never makes the others time out.
        """
        results, finished = [], False
        while not finished:
            steps, deadline, done = 0, time.monotonic() + _ROUND, True
            for result in work:
                results.append(result)
                steps += len(result)
                if time.monotonic() > deadline:
                    done = False
                    break
            ranks = peers.gather([steps, done])
            finished = all(done for _, done in ranks)
            self.advance(sum(steps for steps, _ in ranks))
        return results

    def warn(self, message: str, category: type[Warning] = UserWarning) -> None:
        self._warnings[message] = category

    def take_warnings(self) -> list[tuple[str, type[Warning]]]:
        warnings, self._warnings = list(self._warnings.items()), {}
        return warnings

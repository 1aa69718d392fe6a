"""The one place that reaches into the private parts of Lightning's Trainer.

tests/frameworks/ runs each of these against the real library.
"""

import functools
from collections.abc import Callable
from typing import Any


def before_loaders_open(trainer: Any, action: Callable[[list[Any]], None] | None) -> None:
    """Has each of Lightning's evaluation loops call `action(loaders)` before it opens them; None undoes it.

    The earliest hook of a callback comes too late: by then workers have drawn from the first sampler.
    """
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        vars(loop).pop("reset", None)
        if action is not None:
            loop.reset = functools.partial(_reset, loop, action)


def _reset(loop: Any, action: Callable[[list[Any]], None]) -> None:
    action(loop._combined_loader.flattened)
    type(loop).reset(loop)


def is_stepwise(trainer: Any) -> bool:
    """Whether the running loop hands each step one batch of one loader."""
    loop = trainer._active_loop
    takes_iterator = type(loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"
    return loop._combined_loader._mode == "sequential" and not takes_iterator


def is_last_batch(trainer: Any) -> bool:
    return bool(trainer._active_loop.batch_progress.is_last_batch)

"""The one place that reaches into the private parts of Lightning's Trainer.

A callback's own hooks are not enough. The first comes after workers have drawn from the sampler, each comes before
or after other callbacks' depending on their order, and none comes before Lightning computes what was logged. So
`attach` wraps methods of one Trainer's loops. tests/frameworks/ runs all of this against the real library.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from ..core.patching import replaced


class Entry(NamedTuple):
    """A name that `self.log` was called with in one hook, for one loader."""

    key: str
    result: Any  # Lightning's record of it

    @property
    def name(self) -> str:
        return self.result.meta.name

    @property
    def metric(self) -> Metric | None:
        """The metric object that was logged; None for a tensor."""
        return None if self.result.is_tensor else self.result.value

    @property
    def is_averaged(self) -> bool:
        """Whether the epoch's value is the mean of the tensors that the steps logged."""
        return self.result.is_tensor and self.result.meta.on_epoch and self.result.meta.is_mean_reduction

    @property
    def is_collective(self) -> bool:
        """Whether working out the epoch's value may call on other ranks."""
        sync = self.result.meta.sync
        return (sync.should and not sync.rank_zero_only) if self.metric is None else self.metric.sync_on_compute

    @property
    def hook_value(self) -> str | None:
        """For a tensor that an `on_*_epoch_end` logged, a text that is equal on ranks which would compute equal values.

        It is None for any other entry, and for one whose value a sync would change even then, such as a sum.
        """
        result, meta = self.result, self.result.meta
        if not (self.is_averaged and meta.fx.endswith("_epoch_end")):
            return None
        return repr([result.value.tolist(), result.value.dtype, int(result.cumulated_batch_size), self.is_collective])

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `self.log` that decide where the value appears."""
        names = ("name", "prog_bar", "logger", "on_step", "add_dataloader_idx")
        return {name: getattr(self.result.meta, name) for name in names}


class Listener(Protocol):
    """What `attach` reports to. Every rank gets the same calls in one order, except for batches, logs and reads."""

    def open_loaders(self, loaders: list[Any], sharded: set[int]) -> AbstractContextManager[None]:
        """Encloses the making of an evaluation loop's first iterator. Lightning gave the `sharded` ones a sampler."""

    def evaluation_batch(self, batch: Any, number: int) -> AbstractContextManager[None]:
        """Encloses the step and all hooks of one batch of loader `number`."""

    def end_loader(self, number: int) -> bool:
        """Lightning is about to compute what was logged for a loader. Returns whether other ranks logged for it."""

    def end_evaluation(self) -> AbstractContextManager[None]:
        """Encloses the hooks that follow an evaluation loop's last batch."""

    def training_batch(self) -> AbstractContextManager[None]:
        """Encloses the step and all hooks of one training batch."""

    def end_training_epoch(self) -> AbstractContextManager[None]:
        """Encloses the hooks that follow a training epoch's last batch."""

    def after_epoch_hooks(self) -> None:
        """The module's `on_*_epoch_end` has returned, and Lightning is about to compute what was logged."""

    def logged(self, entry: Entry, value: Tensor | Metric) -> None:
        """An evaluation loop has logged a value."""

    def reading_epoch_values(self) -> AbstractContextManager[None]:
        """Encloses a read of `callback_metrics` or the like between batches, which computes what was logged."""


def attach(trainer: Any, listener: Listener) -> ExitStack:
    """Has the Trainer's loops report to `listener`, until the result is closed."""
    hooks, epoch_loop = _Hooks(trainer, listener), trainer.fit_loop.epoch_loop
    evaluations = (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    wanted: list[tuple[Any, str, Callable[..., Any]]] = [
        (trainer._data_connector, "_prepare_dataloader", hooks.prepare),
        (epoch_loop, "advance", hooks.training_batch),
        (epoch_loop._results, "metrics", hooks.read),
        (trainer.fit_loop, "on_advance_end", hooks.end_training_epoch),
        (trainer.predict_loop, "reset", hooks.open),
        (trainer.predict_loop, "_predict_step", hooks.evaluation_batch),
        (trainer.predict_loop, "on_run_end", hooks.end_prediction),
    ]
    for loop in evaluations:
        wanted += [
            (loop, "reset", hooks.open),
            (loop, "_evaluation_step", hooks.evaluation_batch),
            (loop, "_store_dataloader_outputs", hooks.end_loader),
            (loop, "on_run_end", hooks.end_evaluation),
            (loop._results, "update_metrics", hooks.log),
            (loop._results, "metrics", hooks.read),
        ]
    with ExitStack() as stack:
        for owner, name, around in wanted:
            stack.enter_context(_wrapped(owner, name, around))
        return stack.pop_all()


class _Wrapper:
    """Stands in for a method. A copy or a pickle of its owner gets the plain method."""

    def __init__(self, owner: Any, method: Callable[..., Any], around: Callable[..., Any]) -> None:
        self.owner, self.method, self.around = owner, method, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.owner, self.method, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.method,)


def _wrapped(owner: Any, name: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Turns calls of one object's method into `around(owner, method, *args)`."""
    return replaced(owner, **{name: _Wrapper(owner, getattr(owner, name), around)})


class _Hooks:
    """Translates calls of Lightning's private methods into those of a `Listener`."""

    def __init__(self, trainer: Any, listener: Listener) -> None:
        self.trainer, self.listener = trainer, listener
        self.ended = 0  # how many loaders of the running evaluation loop are done with
        self.sharded: weakref.WeakSet[Any] = weakref.WeakSet()  # loaders that Lightning gave a distributed sampler

    def prepare(self, connector: Any, prepare: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(loader, *args, **kwargs)
        if prepared is not loader and connector._requires_distributed_sampler(loader):
            self.sharded.add(prepared)
        return prepared

    def open(self, loop: Any, reset: Any) -> None:
        self.ended = 0
        loaders = loop._combined_loader.flattened
        sharded = {n for n, loader in enumerate(loaders) if any(loader is each for each in self.sharded)}
        with self.listener.open_loaders(loaders, sharded):
            reset()

    def evaluation_batch(self, loop: Any, step: Any, batch: Any, batch_idx: int, number: int, *rest: Any) -> None:
        self._end_empty_loaders(loop, number)
        with self.listener.evaluation_batch(batch, number):
            step(batch, batch_idx, number, *rest)

    def end_loader(self, loop: Any, store: Any, empty: bool = False) -> None:
        if self.trainer.world_size > 1 and loop.num_dataloaders > 1 and is_stepwise(self.trainer):
            loop._results.dataloader_idx = self.ended  # Lightning sets it only when a batch comes
        self.ended += 1
        if self.listener.end_loader(self.ended - 1) or not empty:
            store()

    def _end_empty_loaders(self, loop: Any, before: int) -> None:
        """Lightning passes over a loader that gave this rank no batch, although other ranks compute its metrics."""
        while self.ended < before and loop is not self.trainer.predict_loop and is_stepwise(self.trainer):
            self.end_loader(loop, functools.partial(type(loop)._store_dataloader_outputs, loop), empty=True)

    def end_evaluation(self, loop: Any, end: Any) -> Any:
        self._end_empty_loaders(loop, loop.num_dataloaders)
        with _wrapped(self.trainer._logger_connector, "on_epoch_end", self._before), self.listener.end_evaluation():
            return end()

    def end_prediction(self, loop: Any, end: Any) -> Any:
        with self.listener.end_evaluation():
            return end()

    def training_batch(self, loop: Any, advance: Any, *args: Any) -> None:
        with self.listener.training_batch():
            advance(*args)

    def end_training_epoch(self, loop: Any, end: Any) -> None:
        # Checkpointing and early stopping read the values straight after the module's hook.
        module = self.trainer.lightning_module
        with _wrapped(module, "on_train_epoch_end", self._after), self.listener.end_training_epoch():
            end()

    def _before(self, owner: Any, method: Any) -> None:
        self.listener.after_epoch_hooks()
        method()

    def _after(self, owner: Any, method: Any) -> None:
        method()
        self.listener.after_epoch_hooks()

    def log(self, results: Any, update: Any, key: str, value: Any, *rest: Any) -> None:
        update(key, value, *rest)
        self.listener.logged(Entry(key, results[key]), value)

    def read(self, results: Any, metrics: Any, on_step: bool) -> Any:
        if on_step:
            return metrics(on_step)
        with self.listener.reading_epoch_values():
            return metrics(on_step)


# The running loop.


def is_stepwise(trainer: Any) -> bool:
    """Whether the running evaluation loop hands each step one batch of one loader."""
    step = "test_step" if trainer.testing else "predict_step" if trainer.predicting else "validation_step"
    takes_iterator = "dataloader_iter" in inspect.signature(getattr(trainer.lightning_module, step)).parameters
    return trainer._active_loop._combined_loader._mode == "sequential" and not takes_iterator


def is_last_batch(trainer: Any) -> bool:
    """Whether the batch in hand is the last of the last loader."""
    return bool(trainer._active_loop.batch_progress.is_last_batch)


def training_batch(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop._results.batch


def is_in_training_step(trainer: Any) -> bool:
    return trainer.lightning_module._current_fx_name == "training_step"


def forget_metric_attributes(trainer: Any) -> None:
    """Lets `self.log` take metrics that were made late. Lightning lists a module's metrics only once."""
    trainer.lightning_module._metric_attributes = _MetricAttributes(trainer.lightning_module)


class _MetricAttributes(dict[int, str]):
    """The path of each of a module's metrics, by its `id`. It lists them again when it is asked for a new one."""

    def __init__(self, module: Module) -> None:
        self._module = weakref.ref(module)

    def get(self, key: int, default: Any = None) -> Any:
        if key not in self and (module := self._module()) is not None:
            self.update((id(each), path) for path, each in module.named_modules() if isinstance(each, Metric))
        return super().get(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module has other ids, and Lightning lists them itself


# What the running loop has logged.


def uncomputed(trainer: Any) -> list[Entry]:
    """The entries whose epoch value the next read will compute, in the order in which they were first logged."""
    items = () if trainer._results is None else trainer._results.valid_items()
    return [Entry(key, result) for key, result in items if result.meta.on_epoch and result._computed is None]


def compute(trainer: Any, entry: Entry) -> None:
    """Works out an entry's epoch value. Lightning keeps it until the next `self.log` of that name."""
    trainer._results._get_cache(entry.result, False)


def compute_alone(entry: Entry) -> None:
    """As `compute`, for a tensor that is the same on all ranks: with no sync, and no advice to ask for one."""
    sync = entry.result.meta.sync
    should, sync.should = sync.should, False
    try:
        entry.result.compute()
    finally:
        sync.should = should


def log_like(trainer: Any, key: str, options: dict[str, Any], metric: Metric) -> Entry:
    """Logs `metric` as another rank did under `key`. Its own key leaves this rank free to use that one later."""
    results, hook = trainer._results, f"exactmetrics {key}"
    own = f"{hook}.{options['name']}"
    if options["add_dataloader_idx"] and results.dataloader_idx is not None:
        own += f".{results.dataloader_idx}"
    results.pop(own, None)
    results.log(hook, value=metric, on_epoch=True, **options)
    return Entry(own, results[own])


@contextmanager
def hidden(entries: Iterable[Entry]) -> Iterator[None]:
    """Keeps a read from computing these entries."""
    results = [entry.result for entry in entries]
    for result in results:
        result.has_reset = True
    try:
        yield
    finally:
        for result in results:
            result.has_reset = False

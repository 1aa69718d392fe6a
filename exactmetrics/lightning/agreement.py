"""Has all ranks compute the same logged metrics in the same order.

Lightning computes what a rank has logged, in the order in which that rank first logged it. With conditional logging
these lists differ between ranks. So the ranks exchange them first, and each logs whatever only the others did.

They also compare the tensors that an `on_*_epoch_end` logged. One that is the same everywhere, as a result of
`compute`, `by_slice` or `interval` is, needs no sync. Lightning would advise one, and its mean of equal numbers rounds.
"""

import copy
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric

from ..core import ExactMetric
from ..core.custom.states import exact_part, exact_parts
from ..core.subclasses.name_clashes import option
from ..distributed import Peers, connect
from ..errors import SyncError
from . import internals
from .internals import Entry

_TOPIC = "the end of a loader or an epoch in Lightning"
_LONGEST_HOOK = 7 * 86_400.0  # seconds; one rank may work alone in a hook for longer than a collective may take
_USUAL_TIMEOUT = 1800.0  # of a process group


class _Logged(NamedTuple):
    """The description of a logged entry that is sent to the other ranks."""

    key: str
    members: tuple[int, ...]  # the ranks that must compute it together
    exact: bool
    path: str | None  # of the metric, if the module or a callback holds it
    options: dict[str, Any]


Holders = dict[int, _Logged]  # the ranks that have logged one entry


class Agreement:
    """The exchange between the ranks of one Trainer.

    Args:
        trainer: its running loop holds what was logged.
        find_metrics: gives this rank's metrics by path.
        adopt: is called with each stand-in: an empty copy of a metric that only other ranks have made.
    """

    def __init__(
        self, trainer: Any, find_metrics: Callable[[], dict[str, Metric]], adopt: Callable[[Metric], None]
    ) -> None:
        self._trainer, self._find_metrics, self._adopt = trainer, find_metrics, adopt
        self._rank = 0

    def gather(self, value: Any, timeout: float | None = None) -> list[Any]:
        """Collective. Starts with the same roll call as `compute`, so a rank in `compute` gets a `SyncError`."""
        if self._trainer.world_size == 1:
            return [value]
        device = self._trainer.strategy.root_device
        connect(None, timeout or _longest_timeout(self._find_metrics()), device).roll_call()
        with Peers(connect(None, None, device), _TOPIC, confirm=False) as peers:
            self._rank = peers.rank
            return peers.gather(value)

    def settle(self, *, compute: bool = True, after_hooks: bool = False) -> bool:
        """Collective. Logs and computes every exact metric that any rank has logged. Returns whether one has logged."""
        while self._trainer.world_size > 1:
            settled, logged = self._round(True, compute, after_hooks)
            if settled:
                return logged
        for entry in self._hook_tensors() if compute else ():
            internals.compute_alone(entry)
        return False

    def compute_remaining(self) -> None:
        """After `settle`, computes the exact metrics that involve no other rank."""
        for entry in internals.uncomputed(self._trainer):
            if _exact_parts(entry) and not _members(entry):
                internals.compute(self._trainer, entry)

    def before_early_read(self) -> list[Entry]:
        """For a rank that reads the values before `settle`, perhaps alone, as a progress bar does.

        It computes what all ranks have logged so far, along with them. Returns the entries that must wait.
        """
        if self._trainer.world_size == 1 or not self._collective_entries():
            return []
        self._round(ready=False, compute=True, after_hooks=False)
        return [entry for entry in self._collective_entries() if _members(entry)]

    def _collective_entries(self) -> list[Entry]:
        entries = internals.uncomputed(self._trainer)
        return [entry for entry in entries if (_members(entry) if _exact_parts(entry) else entry.is_collective)]

    def _hook_tensors(self) -> list[Entry]:
        return [entry for entry in internals.uncomputed(self._trainer) if entry.hook_value is not None]

    def _round(self, ready: bool, compute: bool, after_hooks: bool) -> tuple[bool, bool]:
        """One exchange. Returns whether all ranks were `ready`, and whether any had an entry."""
        own = {entry.key: entry for entry in self._collective_entries()}
        metrics = self._find_metrics()
        paths = {id(metric): path for path, metric in metrics.items()}
        described = [
            [key, _members(entry), bool(_exact_parts(entry)), paths.get(id(entry.metric)), entry.options]
            for key, entry in own.items()
        ]
        tensors = self._hook_tensors()
        values = {entry.key: entry.hook_value for entry in tensors}
        answers = self.gather([ready, described, values], _LONGEST_HOOK if after_hooks and not own else None)
        for entry in tensors if compute else ():
            if all(theirs.get(entry.key) == values[entry.key] for _, _, theirs in answers):
                internals.compute_alone(entry)
        settled = all(each for each, _, _ in answers)
        entries = _by_entry([each for _, each, _ in answers])
        due = [each for each in entries if _is_unanimous(each) or (settled and _first(each).exact)]
        for holders in due:
            _check_one_metric(holders)
        metrics.update(self._stand_ins([each for each in due if not _is_unanimous(each)], metrics))
        for logged in map(_first, due):
            if self._rank in logged.members:
                entry = own.get(logged.key) or internals.log_like(
                    self._trainer, logged.key, logged.options, metrics[str(logged.path)]
                )
                if compute:
                    internals.compute(self._trainer, entry)
        return settled, bool(entries)

    def _stand_ins(self, entries: list[Holders], metrics: dict[str, Metric]) -> dict[str, Metric]:
        """Collective. For each of these entries whose metric this rank has not made, an empty copy of another's."""
        if not entries:
            return {}
        senders = {_first(holders).path: min(holders) for holders in entries}
        mine = [_first(holders).path for holders in entries if self._rank in _first(holders).members]
        lacking = [path for path in mine if path not in metrics]
        wanted = {path for paths in self.gather(lacking) for path in paths}
        if not wanted:
            return {}
        to_send = [path for path in wanted if senders[path] == self._rank]
        sent = self.gather({path: _empty_copy(metrics[path], metrics) for path in to_send})
        copies = {path: packed for each in sent for path, packed in each.items()}
        for path, packed in copies.items():
            if isinstance(packed, str):
                raise SyncError(
                    f"Rank {senders[path]} logged the metric {path!r}, which other ranks have not made, and it cannot "
                    f"be copied to them ({packed}). Make it on every rank, in __init__ or setup."
                )
        device = self._trainer.strategy.root_device
        stand_ins = {str(path): _unpacked(copies[path], metrics, device) for path in lacking}
        for metric in stand_ins.values():
            self._adopt(metric)
        return stand_ins


def _longest_timeout(metrics: dict[str, Metric]) -> float | None:
    """How long any of the metrics would wait for the other ranks; None for as long as the process group does."""
    timeouts = [option(part, "timeout") for part in map(exact_part, metrics.values()) if part is not None]
    return max(timeout or _USUAL_TIMEOUT for timeout in timeouts) if any(timeouts) else None


def _exact_parts(entry: Entry) -> list[ExactMetric]:
    """The logged metric if it is exact, or the exact ones that it wraps."""
    return [] if entry.metric is None else exact_parts(entry.metric)


def _members(entry: Entry) -> list[int]:
    """The ranks that compute an exact entry together; none for any other, or if this rank computes it alone."""
    transports = [metric._transport() for metric in _exact_parts(entry) if metric.sync_on_compute]
    return sorted({rank for transport in transports if transport.size > 1 for rank in transport.members()})


def _by_entry(described: list[list[Any]]) -> list[Holders]:
    """Every rank's entries, in one order."""
    entries: dict[Any, Holders] = {}
    for rank, own in enumerate(described):
        for key, members, *rest in own:
            logged = _Logged(key, tuple(members or range(len(described))), *rest)
            entries.setdefault((key, logged.members), {})[rank] = logged
    return list(entries.values())


def _first(holders: Holders) -> _Logged:
    return holders[min(holders)]


def _is_unanimous(holders: Holders) -> bool:
    return holders.keys() >= set(_first(holders).members)


def _check_one_metric(holders: Holders) -> None:
    first, ours = min(holders), _first(holders)
    name = ours.options["name"]
    for rank, theirs in holders.items():
        if ours.exact and None not in (ours.path, theirs.path) and ours.path != theirs.path:
            raise SyncError(
                f"Under the name {name!r}, rank {first} logged the metric {ours.path!r}, but rank {rank} "
                f"logged {theirs.path!r}. Log each metric under a name of its own."
            )
    if ours.path is None and not _is_unanimous(holders):
        raise SyncError(
            f"Only some ranks logged {name!r}, and the others cannot find its metric, since neither the module nor a "
            "callback holds it. Keep it in an attribute, or log it on every rank."
        )


def _empty_copy(metric: Metric, metrics: dict[str, Metric]) -> bytes | str:
    """The pickle of a metric without its rows and of the paths of those within it; or else the error, for all ranks."""
    paths = {id(each): path for path, each in metrics.items()}
    within = {name: paths[id(each)] for name, each in metric.named_modules(None, "", False) if id(each) in paths}
    try:
        empty = copy.deepcopy(metric)
        empty.reset()
        return pickle.dumps((empty.to("cpu"), within))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _unpacked(packed: bytes, metrics: dict[str, Metric], device: torch.device) -> Metric:
    """The stand-in. Where it is a view of a metric that this rank has too, it reads this rank's rows."""
    stand_in, within = pickle.loads(packed)
    stand_in.to(device)
    for name, path in reversed(within.items()):  # the innermost first, while all are still copies
        if path in metrics:
            holder, _, attribute = name.rpartition(".")
            setattr(stand_in.get_submodule(holder), attribute, metrics[path])
    return stand_in

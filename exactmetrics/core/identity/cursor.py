"""What a tracked loop tells its metrics: which loader is running, how far it has come, and which batch is in hand."""

import copy
import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from ...distributed.transport import world_size
from ...errors import InputError
from .read_ahead import Lag

Samples = tuple[int, int]  # a count of ids and their checksum
# "last" is running, with the last batch in hand. Once a metric has taken that batch, the pass is finished.
Status = Literal["running", "last", "finished", "left"]

_LANDMARKS = 8
_clock = itertools.count()  # orders events within this process


class Source(NamedTuple):
    """What a rank knows of the data behind a loader, in constant size."""

    size: int  # of the dataset; -1 if it has no length
    subset: int  # checksum of a Subset's indices
    shard: tuple[int, ...]  # (rank, ranks) for each layer that shards; empty if none is known to
    rows: int  # how many samples the sampler gives: to the whole job if `shard` is known, else to this rank
    checksum: int | None  # of their ids; None stands for that of range(rows), which may be too long to work out
    random: bool  # whether the sampler draws its samples at random
    # The user's promise that no other rank has these samples. `rows` is then how many of them `drop_last` leaves out,
    # or -1 if that is not known.
    presharded: bool = False

    @property
    def shards(self) -> int:
        return math.prod(self.shard[1::2])

    @property
    def dataset(self) -> tuple[int, int] | None:
        """Equal on ranks whose indices name the same samples."""
        return None if self.presharded else (self.size, self.subset)


class Placement(NamedTuple):
    """The samples of one batch."""

    indices: np.ndarray  # in the dataset, for every row of the batch
    real: np.ndarray | None  # the rows that are not padding; None if all are real
    positions: np.ndarray  # of the real rows, in the order in which the sampler would feed one process
    checksum: int  # of `ids`
    has_landmark: bool  # whether any of the indices is one of the `landmarks`

    @property
    def ids(self) -> np.ndarray:
        """The indices of the real rows."""
        return self.indices if self.real is None else self.indices[self.real]


def landmarks(indices: np.ndarray, dataset_size: int) -> np.ndarray:
    """Marks a few samples, spread over the dataset, by which a second pass is recognised in any order."""
    stride = dataset_size // _LANDMARKS + 1 if dataset_size >= 0 else 2**62
    return indices // stride * stride == indices  # NumPy divides several times as fast as it takes a remainder


class Plan(Protocol):
    """The batches of one pass on this rank. Steps count from the first batch that this loop yields, and never go back.

    Attributes:
        padded: whether the sampler pads the pass on any rank. All ranks give the same answer.
        trimmed: whether the padding has been taken out of every batch that also has real rows.
        shuffled: whether the sampler is known to give its samples in a random order.
    """

    source: Source
    padded: bool
    trimmed: bool
    shuffled: bool

    def __getitem__(self, step: int) -> Placement: ...

    def handed(self, steps: int) -> Samples:
        """The real samples in the first `steps` batches."""


@dataclass(eq=False)
class Pass:
    """One run through one loader on this rank. States refer to it, and its cursor keeps it up to date."""

    loader: Any = None  # equal for two passes over one loader; None once stored
    dataset: Any = None  # a weak reference, where the dataset allows one
    partial: bool = False  # cut short on purpose
    start: int = 0  # how many batches were skipped, if the loader resumed from a checkpoint
    source: Source | None = None  # known once the plan is
    status: Status = "running"
    steps: int = 0  # batches yielded
    handed: Samples = (0, 0)  # the real samples of the batches that the loop is done with
    began_at: int = field(default_factory=lambda: next(_clock))
    computed_at: dict[int, float] = field(default_factory=dict)  # by a metric's `id`, its first result after the end
    stage: tuple[str, object] | None = None  # in Lightning: "val", "test" or "predict", and the call of the Trainer
    is_sanity_check: bool = False  # Lightning's, before training
    is_whole: bool = True  # False if Lightning's limit on the batches leaves some out
    began_late: bool = False  # whether no metric was updated with its first batch, as when a prefetcher reads ahead
    broke_off: bool = False  # whether the loop ended without asking for another batch
    filtered: bool = False  # whether an update came without any row
    # The `id` of each metric that it fed with rows that identify themselves, as the pairs of a run do. Not stored.
    fed: set[int] = field(default_factory=set)

    def note_result(self, metric: int) -> None:
        if self.status != "running":
            self.computed_at.setdefault(metric, next(_clock))

    def disregard_results(self, metric: int) -> None:
        """Makes `follows_result` False for this metric, since the caller has a warning of its own."""
        self.computed_at[metric] = math.inf

    def follows_result(self, earlier: "Pass", metric: int) -> bool:
        """Whether the metric with this `id` was computed between the end of an `earlier` pass and the start of this."""
        return earlier.computed_at.get(metric, math.inf) < self.began_at

    def repeats(self, earlier: "Pass | None", metric: int = 0) -> bool:
        """Whether this is evidently another pass over the samples of an `earlier` one, without looking at any row."""
        if earlier is None or earlier is self or earlier.source is None or self.source is None:
            return False
        if earlier.loader is None:
            # Presharded ranks may have been restored from other ranks, whose datasets had other sizes.
            same_size = earlier.source.size == self.source.size or earlier.status != "finished"
            return earlier.source.dataset == self.source.dataset and same_size
        if earlier.loader == self.loader:
            return True
        # A new loader for the same dataset is a new epoch or a retry, unless it follows straight on, as a second view.
        same_dataset = earlier.dataset is not None and self.dataset is not None
        same_dataset = same_dataset and earlier.dataset() is self.dataset() is not None
        return (
            same_dataset
            and (earlier.source.rows, earlier.source.checksum) == (self.source.rows, self.source.checksum)
            and (self.follows_result(earlier, metric) or earlier.status == "left")
        )


class Cursor:
    """The loop's side of tracking. A loop calls `advance` before it hands out each batch, and `close` at its end.

    Args:
        origin: the pass that this cursor keeps up to date.
        draw: makes the plan. It is called, and may refuse the loader, only when an update relies on it. Without it,
            the cursor only says that every row counts, as in training.
        collate_fault: says what the collate function does to the rows, if it reorders or drops them. It is called at
            most once, and only if the order of the rows matters.
    """

    def __init__(
        self,
        origin: Pass | None = None,
        draw: Callable[[], Plan] | None = None,
        collate_fault: Callable[[], str | None] | None = None,
    ) -> None:
        self.origin, self.draw = origin or Pass(), draw
        self.step, self.batch = -1, None
        self.running = True
        self.replicated = False  # whether other ranks may hold the same shard; known with the plan
        self.has_landmark = False  # as in the placement of the current batch, once that is known
        self.lag = Lag()
        self._plan: Plan | None = None
        self._find_fault = collate_fault
        self._fault: str | None = None
        self._placement: Placement | None = None  # of the batch in hand, once an update has asked for it
        self._plain: Samples | None = None

    def advance(self, batch: Any, last: bool = False) -> None:
        """Moves on to `batch`. Pass `last` if it is known, since some loops never ask for a batch after the last."""
        if self._placement is None and self.step >= 0:
            self.lag.note_missed_batch(self.step)
            if self._plan is not None:
                self.origin.handed = self._plan.handed(self.step + 1)
        self.step, self.batch, self._placement = self.step + 1, batch, None
        self.origin.steps, self.origin.status = self.step + 1, "last" if last else "running"

    def close(self, finished: bool) -> None:
        """Ends the pass: because the loader has run out, or else because the loop was left."""
        if not self.running:
            return
        self.running, self.batch, self.origin.broke_off = False, None, not finished
        if finished and self.draw is not None:
            with suppress(InputError):  # a loader that cannot be placed is no fault if no update relied on it
                self.origin.handed = self.plan.handed(self.step + 1)
        self.origin.status = "finished" if finished or self.origin.status == "finished" else "left"

    @property
    def plan(self) -> Plan:
        if self._plan is None:
            assert self.draw is not None
            self._plan = plan = self.draw()
            self.origin.source, self.origin.began_late = plan.source, self.step > 0
            self.replicated = not plan.source.presharded and plan.source.shards < world_size()
        return self._plan

    def placement(self) -> Placement:
        """The placement of the current batch. It also counts that batch as handed out, since an update takes it."""
        if self._placement is None:
            plan, origin = self.plan, self.origin
            placement = plan[self.step]
            origin.handed = plan.handed(self.step + 1)
            if origin.status == "last":
                origin.status = "finished"
            self.has_landmark = placement.has_landmark
            notable = placement.real is not None or self.replicated or self.has_landmark
            self._plain = None if notable else (len(placement.indices), placement.checksum)
            self._placement = placement
        return self._placement

    def without_padding(self) -> "Cursor":
        """A view of the batch in hand as `trim=True` would have loaded it, for updates whose padding has been cut."""
        placement, view = self.placement(), copy.copy(self)
        view._plan = copy.copy(self.plan)
        view._plan.trimmed, view._find_fault = True, self.collate_fault
        if len(placement.positions):
            view._placement = placement._replace(indices=placement.ids, real=None)
        return view

    def plain(self) -> Samples | None:
        """The samples of the batch in hand, if their count and checksum are all that a state needs to note."""
        if self._placement is None:
            self.placement()
        return self._plain

    def landmarks(self, indices: np.ndarray) -> np.ndarray:
        return landmarks(indices, self.plan.source.size)

    def collate_fault(self) -> str | None:
        if self._find_fault is not None:
            self._fault, self._find_fault = self._find_fault(), None
        return self._fault

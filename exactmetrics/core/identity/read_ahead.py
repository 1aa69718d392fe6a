"""Notices updates that lag behind a tracked loader, as they do when a prefetcher reads ahead of the loop.

Most prefetchers run the loader to its end, and their last update is then refused as untracked. These rules are for
those that stop at the loader's length, and for threads that have not got there yet.
"""

import threading


class Lag:
    """The signs of late updates in one pass. A *repeat* is a further update of one metric within one batch."""

    def __init__(self) -> None:
        self.last_missed = -2  # the step of the latest batch that no metric was updated with
        self._updated: dict[int, tuple[int, int]] = {}  # by metric, the last two steps at which `follows_gap` saw it
        self._missed_at_start = 0  # batches
        self._loop_thread: int | None = None  # known once a batch has been missed
        self._step, self._repeats, self._most_repeats = -1, 0, 0

    @property
    def has_missed_a_batch(self) -> bool:
        return self._loop_thread is not None

    def note_missed_batch(self, step: int) -> None:
        """The loop has gone on, and no metric was updated with the batch of this step."""
        self._missed_at_start += step == self._missed_at_start
        self._loop_thread, self.last_missed = threading.get_ident(), step

    def follows_gap(self, metric: int, step: int) -> bool:
        """Notes an update of the metric with this `id`. Returns whether it got none with the batch before."""
        before, last = self._updated.get(metric, (-1, -1))
        if last != step:
            before, last = self._updated[metric] = last, step
        return before < step - 1

    def is_shown_by(self, step: int, is_repeat: bool, is_last_batch: bool, place_matters: bool) -> bool:
        """Whether an update is evidently meant for an earlier batch."""
        if self._loop_thread not in (None, threading.get_ident()):
            return True
        if step != self._step:
            self._step, self._repeats, self._most_repeats = step, 0, max(self._most_repeats, self._repeats)
        self._repeats += is_repeat
        # The last batch gets the updates that the first ones missed, so at least twice as many as any other.
        catches_up = self._missed_at_start > 0 and is_last_batch and self._repeats > 2 * self._most_repeats
        # If this is the first batch to get updates, report a lag only if the pass is padded or the metric keeps rows.
        return catches_up and (step > self._missed_at_start or place_matters)

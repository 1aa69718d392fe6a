"""Takes a loader's sampler apart into its wrappers and the sampler at the bottom, and puts their rules together."""

import copy
import math
from typing import Any

from .layout import Layout
from .listed_layout import listed_layout, sharder_of
from .listing import Listener
from .samplers import SAMPLERS, WRAPPERS, has_rule, kind_of
from .stand_in import is_stateful


class SamplerStack:
    """The samplers of one pass. Make it just before the pass begins.

    Args:
        listen: False if the layout is needed only to know whether there is padding.

    Attributes:
        top: what to iterate. It is the loader's own sampler if all rules are known. Otherwise it is a copy of the
            wrappers around a `Listener`, so that the user's objects stay as they are.
        listener: stands in for the sampler at the bottom, if that must be listed.
        may_pad: False if it is clear, without listing anything, that no row is padding.
        skipped: the batches that Accelerate's `skip_first_batches` leaves out.
    """

    def __init__(self, sampler: Any, dataset_size: int, listen: bool = True) -> None:
        self.top, self.dataset_size = sampler, dataset_size
        self._wrappers: list[Any] = []  # from the bottom up
        while (kind := kind_of(sampler)) in WRAPPERS:
            self._wrappers.insert(0, sampler)
            sampler = getattr(sampler, WRAPPERS[kind][0])
        self._bottom = sampler
        self.may_pad = sharder_of(sampler) is not None or bool(self._of_kind("BatchSamplerShard"))
        self.stateful = any(map(is_stateful, [sampler, *self._wrappers]))
        self.skipped = sum(wrapper.skip_batches for wrapper in self._of_kind("SkipBatchSampler"))
        self.listener: Listener | None = None
        if not has_rule(sampler) and (listen or self.may_pad):
            self.top = self.listener = Listener(sampler, dataset_size)
            for wrapper in map(copy.copy, self._wrappers):
                setattr(wrapper, WRAPPERS[kind_of(wrapper)][0], self.top)
                self.top = wrapper

    def _of_kind(self, kind: str) -> list[Any]:
        return [wrapper for wrapper in self._wrappers if kind_of(wrapper) == kind]

    def layout(self, unseen: int) -> Layout:
        """Of the pass that has begun. `unseen` is the number of batches that a checkpoint made `top` leave out."""
        if self.listener is None:
            layout = SAMPLERS[kind_of(self._bottom)](self._bottom)
        else:
            listing = self.listener.listing
            assert listing is not None
            # A sampler without a state of its own is run forward to the checkpoint, so the listing has all its items.
            unseen *= math.prod(wrapper.batch_size for wrapper in self._of_kind("BatchSampler")) * listing.stateful
            layout = listed_layout(listing, self.dataset_size, unseen)
        for wrapper in self._wrappers:
            layout = WRAPPERS[kind_of(wrapper)][1](wrapper, layout)
        return layout

"""The rule of each sampler that we know: which of its rows are padding, worked out without listing them.

To add a sampler, write a function that gives its `Layout`, and enter the class that defines its `__iter__` in
`SAMPLERS`, or in `WRAPPERS` if it only regroups the items of another. Any other sampler is listed: see `listing.py`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from . import internals
from .layout import PADDING, Layout, checksum_in_chunks

_LIBRARIES = {"builtins", "torch", "torchdata", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning"}


def kind_of(sampler: Any) -> str | None:
    """The name of the class that defines the sampler's `__iter__`, if it is from a library whose rules we know."""
    owner = next((base for base in type(sampler).__mro__ if "__iter__" in vars(base)), None)
    return owner.__name__ if owner is not None and owner.__module__.partition(".")[0] in _LIBRARIES else None


def has_rule(sampler: Any) -> bool:
    """Whether the sampler is in `SAMPLERS`, with settings that its rule covers. Ask before the pass begins."""
    rule = SAMPLERS.get(kind_of(sampler))
    if rule is _shuffled:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    if isinstance(sampler, range):
        return sampler == range(len(sampler))
    return rule is not None and not internals.resumes_by_itself(sampler)


def _padding_from(size: int, positions: np.ndarray) -> np.ndarray:
    return positions if positions.max(initial=0) < size else np.where(positions < size, positions, PADDING)


def _sequential(sampler: Any) -> Layout:
    size = len(getattr(sampler, "data_source", sampler))
    return Layout(lambda item, row: _padding_from(size, item), size, size)


def _shuffled(sampler: Any) -> Layout:
    return _sequential(sampler)._replace(random=True)


def _distributed(sampler: Any) -> Layout:
    """Index j of rank r is number j * ranks + r of one process's pass, and padding if that pass is shorter."""
    size, rank, ranks = len(sampler.dataset), sampler.rank, sampler.num_replicas
    return Layout(
        lambda item, row: _padding_from(size, item * ranks + rank),
        items=len(range(rank, sampler.total_size, ranks)),
        rows=size,
        shard=(rank, ranks),
        padded=sampler.total_size > size,
        padding_from=size // ranks,
        shuffled=bool(sampler.shuffle),
    )


def _distributed_wrapper(sampler: Any) -> Layout:
    """Lightning's wrappers list what another sampler gives, and shard that list as if it were the dataset."""
    inner, drawn = internals.inside_wrapper(sampler)
    every_index_once = SAMPLERS.get(kind_of(inner)) in (_sequential, _shuffled) and has_rule(inner)
    checksum = None if every_index_once else checksum_in_chunks(drawn or [])
    shuffled = bool(sampler.shuffle) or SAMPLERS.get(kind_of(inner)) is _shuffled
    return _distributed(sampler)._replace(checksum=checksum, shuffled=shuffled)


def _batched(sampler: Any, inner: Layout) -> Layout:
    size = sampler.batch_size
    full, rest = divmod(inner.items, size)
    rest = 0 if sampler.drop_last else rest
    return inner._replace(
        positions=lambda item, row: inner.positions(item * size + row, row * 0),
        items=full + (rest > 0),
        padded=inner.padded and full * size + rest > inner.padding_from,
        padding_from=inner.padding_from // size,
        batch_size=size,
        last_size=rest or size,
    )


def _dealt(sampler: Any, inner: Layout) -> Layout:
    """Accelerate deals out whole batches, or a slice of each, and fills the last round from the start of the pass."""
    rank, ranks = sampler.process_index, sampler.num_processes
    fills = sampler.even_batches and not sampler.drop_last
    ends_short = inner.items > 0 and sampler.batch_size not in (None, inner.last_size)
    layout = inner._replace(shard=(*inner.shard, rank, ranks), padding_from=0)
    if sampler.split_batches:
        width = sampler.batch_size // ranks
        return layout._replace(
            positions=lambda item, row: inner.positions(item, rank * width + row),
            padded=inner.padded or (fills and ends_short),
            batch_size=width,
            last_size=width,
        )
    return layout._replace(
        positions=lambda item, row: inner.positions(item * ranks + rank, row),
        items=inner.items // ranks if sampler.drop_last else len(range(0 if fills else rank, inner.items, ranks)),
        padded=inner.padded or (fills and (ends_short or inner.items % ranks > 0)),
    )


def _skipped(sampler: Any, inner: Layout) -> Layout:
    """Accelerate's `skip_first_batches`."""
    skipped = sampler.skip_batches
    return inner._replace(
        positions=lambda item, row: inner.positions(item + skipped, row),
        items=max(inner.items - skipped, 0),
        padding_from=0,
    )


SAMPLERS: dict[str | None, Callable[[Any], Layout]] = {
    "range": _sequential,
    "SequentialSampler": _sequential,
    "RandomSampler": _shuffled,
    "SeedableRandomSampler": _shuffled,
    "DistributedSampler": _distributed,
    "StatefulDistributedSampler": _distributed,
    "UnrepeatedDistributedSampler": _distributed,
    "DistributedSamplerWrapper": _distributed_wrapper,
    "UnrepeatedDistributedSamplerWrapper": _distributed_wrapper,
}

# The attribute that holds the sampler inside, and the rule that turns that sampler's layout into the wrapper's.
WRAPPERS: dict[str | None, tuple[str, Callable[[Any, Layout], Layout]]] = {
    "BatchSampler": ("sampler", _batched),
    "BatchSamplerShard": ("batch_sampler", _dealt),
    "SkipBatchSampler": ("batch_sampler", _skipped),
}

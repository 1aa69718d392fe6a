"""Detects whether an aggregator's scalars are per sample (exact) or per batch, such as a mean loss (not exact).

A single update cannot show which it is. How many numbers each batch gets does.
"""

from collections.abc import Collection
from typing import NamedTuple


class Scalars(NamedTuple):
    """How many lone numbers an aggregator was given, for batches of what size."""

    earlier: frozenset[tuple[int, int]] = frozenset()  # the (batch size, numbers) that have occurred
    step: int = -1  # the batch in hand, with its `size` and its `numbers` so far
    size: int = 0
    numbers: int = 0
    beside_padding: bool = False  # whether any came for a batch with both real rows and padding

    def plus_one(self, step: int, size: int, beside_padding: bool) -> "Scalars":
        if step == self.step:
            return self._replace(numbers=self.numbers + 1)
        return Scalars(self.pairs(), step, size, 1, self.beside_padding or beside_padding)

    def pairs(self) -> frozenset[tuple[int, int]]:
        return self.earlier | {(self.size, self.numbers)} if self.numbers else self.earlier


def whole_batch_warning(pairs: Collection[tuple[int, int]]) -> str | None:
    """The warning, if the numbers stand for batches or for slices of them. `pairs` are those of the whole job."""
    per_sample = len({numbers / size for size, numbers in pairs}) == 1 and all(n % size == 0 for size, n in pairs)
    # Batches of one size that get different counts are being filtered, sample by sample.
    if per_sample or len({size for size, _ in pairs}) < len(set(pairs)):
        return None
    size, numbers = max(pairs)
    return (
        f"it got {'one value' if numbers == 1 else f'{numbers} values'} for a batch of {size} samples. A value for a "
        "whole batch makes the result depend on the batches: in its last bits at least, and by more if the batch has "
        'padding or is not weighted by its size. Only per-sample values are exact: pass a loss with reduction="none". '
        "If each number is one sample's, say which with owner=[position]."
    )


BESIDE_PADDING = (
    "it got one number at a time for a batch that is partly padding, so the padding counts. Pass trim=True to track() "
    "or ExactEvaluation(), or pass the values of a batch as one tensor."
)

"""The character error rate."""

from typing import Any

from .._mirror import mirror
from ..core.options import one_of
from ._shared.error_rate import ErrorRate


class CharErrorRate(ErrorRate):
    """The fewest substitutions, insertions and deletions of characters, over the length of the references.

    A character is a Unicode code point, and spaces within a text count. If all references are empty, the value is the
    number of predicted characters, as in jiwer.

    Args:
        strip: ignore whitespace at both ends of a text, as jiwer does. TorchMetrics counts it.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> CharErrorRate()([" a cat"], ["a hat"])
        tensor(0.2000, dtype=torch.float64)
    """

    def __init__(self, *, strip: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.strip = one_of(strip, (False, True), "strip")

    def _tokens(self, text: str) -> str:
        return text.strip() if self.strip else text


mirror(globals())

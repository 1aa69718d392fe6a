"""The character error rate."""

from typing import Any

from torch import Tensor

from .._mirror import mirror
from ..core.options import one_of
from ._shared.error_rate import ErrorRate
from ._shared.inputs import as_symbols


class CharErrorRate(ErrorRate):
    """The fewest substitutions, insertions and deletions of characters, over the length of the references.

    A character is a Unicode code point, and spaces within a text count. If all references are empty, the value is the
    number of predicted characters, as in jiwer. For a phoneme or label error rate, give each sample as a list of
    strings or integers, on both sides.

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

    def _rows(self, preds: Any, target: Any) -> tuple[list[Any], list[Any]]:
        return super()._rows(*(each.tolist() if isinstance(each, Tensor) else each for each in (preds, target)))

    def _checked(self, preds: list[Any], target: list[Any]) -> tuple[list[Any], list[Any]]:
        lists = as_symbols(preds), as_symbols(target)
        return super()._checked(preds, target) if lists[0] is None or lists[1] is None else (lists[0], lists[1])

    def _tokens(self, text: Any) -> Any:
        return text.strip() if self.strip and isinstance(text, str) else text


mirror(globals())

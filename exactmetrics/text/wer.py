"""The word error rate."""

import re
from typing import Any, Literal

from .._mirror import mirror
from ..core.options import one_of
from ._shared.error_rate import ErrorRate

_JIWER_SEPARATOR = re.compile(r"\s{2,}| ")


class WordErrorRate(ErrorRate):
    """The fewest substitutions, insertions and deletions of words, over the number of words in the references.

    Case and punctuation count. If all references are empty, the value is the number of predicted words, as in jiwer.

    Args:
        split_on: what separates words. With `"space"`, as in jiwer, that is a space or any run of two or more
            whitespace characters. With `"whitespace"`, as in TorchMetrics, a lone tab, newline or no-break space too.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> WordErrorRate()(["a cat", "a dog"], ["a cat", "the dog"])
        tensor(0.2500, dtype=torch.float64)
    """

    def __init__(self, *, split_on: Literal["whitespace", "space"] = "space", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.split_on = one_of(split_on, ("whitespace", "space"), "split_on")

    def _tokens(self, text: str) -> list[str]:
        if self.split_on == "whitespace" or text.isprintable():  # the space is the only printable whitespace
            return text.split()
        return [word for word in _JIWER_SEPARATOR.split(text.strip()) if word]


mirror(globals())

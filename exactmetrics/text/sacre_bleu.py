"""BLEU with sacrebleu's tokenisers."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, get_args

from .._mirror import mirror
from ..core.options import one_of
from .bleu import BLEUScore, SmoothMethod

TokenizerName = Literal["none", "13a", "zh", "intl", "char", "ja-mecab", "ko-mecab", "flores101", "flores200"]

_LONG_TEXT = 1000  # characters


class SacreBLEUScore(BLEUScore):
    """sacrebleu's corpus BLEU of untokenised text, from 0 to 1. `per_sample` gives its sentence BLEU.

    Args:
        n_gram: the length of the longest n-grams.
        smooth: add 1 to the matches and totals of all n-grams but single words. Short for `smooth_method="add-k"`.
        tokenize: the name of a tokeniser of sacrebleu's. Those for Japanese, Korean and FLORES need further packages.
        lowercase: ignore case.
        weights: the exponent of each precision; by default `1 / n_gram`.
        smooth_method: by default `"exp"`, as in sacrebleu, which matters only if some order has no match at all.
            With `"none"`, as in TorchMetrics, the score is then 0.
        smooth_value: the k of `"add-k"` (1), or the matches that `"floor"` gives an order without any (0.1).
        effective_order: leave out the orders of which the predictions are too short to have an n-gram.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> SacreBLEUScore()(["The cat sat down."], [["The cat sat down!"]])
        tensor(0.6687, dtype=torch.float64)
    """

    _default_smoothing = "exp"

    def __init__(
        self,
        n_gram: int = 4,
        smooth: bool = False,
        tokenize: TokenizerName = "13a",
        lowercase: bool = False,
        weights: Sequence[float] | None = None,
        *,
        smooth_method: SmoothMethod | None = None,
        smooth_value: float | None = None,
        effective_order: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs.update(smooth_method=smooth_method, smooth_value=smooth_value, effective_order=effective_order)
        super().__init__(n_gram, smooth, weights, **kwargs)
        self.tokenize, self.lowercase = one_of(tokenize, get_args(TokenizerName), "tokenize"), lowercase
        _loaded(tokenize)  # says at once if a package is missing

    def _words(self, text: str) -> Sequence[str]:
        return self.tokenizer(text)

    def tokenizer(self, text: str) -> Sequence[str]:
        """The words of a text, as they are compared."""
        tokenizer = _loaded(self.tokenize)  # not kept in the metric, since some cannot be pickled
        words = tokenizer((text.lower() if self.lowercase else text).rstrip()).split()
        if len(text) > _LONG_TEXT:
            _clear_caches(tokenizer)
        return words


@functools.cache
def _loaded(name: str) -> Any:
    from sacrebleu.metrics import BLEU

    try:
        return BLEU(tokenize=name).tokenizer
    except (ImportError, RuntimeError) as error:
        raise ModuleNotFoundError(f"sacrebleu cannot load the tokeniser {name!r}. {str(error).strip()}") from error


def _clear_caches(tokenizer: Any) -> None:
    """A tokeniser, and any within it, remembers its last 65,536 texts. With whole documents, that takes gigabytes."""
    for each in (tokenizer, *vars(tokenizer).values()):
        if hasattr(call := type(each).__call__, "cache_clear"):
            call.cache_clear()


mirror(globals())

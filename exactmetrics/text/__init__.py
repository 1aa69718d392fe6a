"""Metrics of language models."""

from .._mirror import mirror
from .pass_at_k import PassAtK
from .perplexity import Perplexity

__all__ = ["PassAtK", "Perplexity"]

mirror(globals())

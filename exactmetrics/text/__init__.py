"""Metrics of language models."""

from .pass_at_k import PassAtK
from .perplexity import Perplexity

__all__ = ["PassAtK", "Perplexity"]

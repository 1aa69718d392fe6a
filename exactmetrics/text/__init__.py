"""Metrics of language models."""

from .perplexity import Perplexity

__all__ = ["Perplexity"]

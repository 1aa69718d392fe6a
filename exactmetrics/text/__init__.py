"""Metrics of transcripts, translations, summaries, tagged spans and language models."""

from .._mirror import mirror
from .bleu import BLEUScore
from .cer import CharErrorRate
from .chrf import CHRFScore
from .pass_at_k import PassAtK
from .perplexity import Perplexity
from .rouge import ROUGEScore
from .sacre_bleu import SacreBLEUScore
from .span_f1 import SpanF1Score
from .wer import WordErrorRate

__all__ = [
    "BLEUScore",
    "CHRFScore",
    "CharErrorRate",
    "PassAtK",
    "Perplexity",
    "ROUGEScore",
    "SacreBLEUScore",
    "SpanF1Score",
    "WordErrorRate",
]

mirror(globals())

"""Longest common subsequences (LCS), for ROUGE-L and ROUGE-Lsum."""

import itertools
from collections import Counter

from ...errors import InputError

_MOST_CELLS = 2**30  # of all the tables for two texts; a cell takes one bit


def common_length(pred: list[str], reference: list[str]) -> int:
    from rapidfuzz.distance import LCSseq

    return LCSseq.similarity(pred, reference)


def summary_hits(preds: list[list[str]], references: list[list[str]]) -> int:
    """How many tokens of the reference's sentences lie on their LCS with some sentence of the prediction.

    A token counts at most as often as the prediction has it.
    """
    if len(preds) == len(references) == 1:
        return common_length(preds[0], references[0])
    predicted, wanted = (sum(map(len, sentences)) for sentences in (preds, references))
    if predicted * wanted > _MOST_CELLS:
        raise InputError(
            f"rougeLsum cannot align a text of {predicted:,} words with one of {wanted:,}: the limit of their product "
            f"is {_MOST_CELLS:,}. Leave rougeLsum out of `rouge_keys`; rougeL has no limit."
        )
    available, hits = Counter(itertools.chain.from_iterable(preds)), Counter[str]()
    for reference in references:
        places: dict[str, int] = {}
        for place, token in enumerate(reference):
            if token in available:
                places[token] = places.get(token, 0) | 1 << place
        union = 0
        for pred in preds:
            union |= _traced([places.get(token, 0) for token in pred], len(reference))
        hits.update(token for place, token in enumerate(reference) if union >> place & 1)
    return (hits & available).total()


def _traced(matches: list[int], length: int) -> int:
    """The places in a reference that lie on an LCS, as bits. Of several, this is the LCS that rouge-score takes.

    Each of `matches` has a bit for every place where the reference has that token of the prediction. The LCS table is
    filled a column at a time, by Hyyrö's bit-parallel method, and then walked back from its last cell.
    """
    everywhere = flat = (1 << length) - 1  # `flat` has a bit for each row in which the column does not grow
    stops = []
    for match in matches:
        matched = flat & match
        flat = ((flat + matched) | (flat - matched)) & everywhere
        stops.append(match | (flat ^ everywhere))
    on_path, row = 0, length
    for match, stop in zip(reversed(matches), reversed(stops), strict=True):
        row = (stop & ((1 << row) - 1)).bit_length()
        if not row:
            break
        if match >> (row - 1) & 1:
            row -= 1
            on_path |= 1 << row
    return on_path

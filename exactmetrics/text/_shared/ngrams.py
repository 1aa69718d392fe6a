"""Counts the n-grams that texts share, for many texts at once. A text is a list of words, or a string."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...core.options import whole_number
from ...errors import InputError

Tokens = Sequence[str]

_HIGHEST_ORDER = 100


def checked_order(order: Any, name: str, minimum: int = 1) -> int:
    if whole_number(order, name, minimum) > _HIGHEST_ORDER:
        raise InputError(f"`{name}` is the length of an n-gram, and may be at most {_HIGHEST_ORDER}; got {order}.")
    return int(order)


def totals(texts: Sequence[Tokens], order: int) -> np.ndarray:
    """How many n-grams each text has, for n from 1 to `order`. The shape is (texts, order)."""
    return np.maximum(_lengths(texts)[:, None] - np.arange(order), 0)


def matches(groups: Sequence[Sequence[Tokens]], order: int) -> np.ndarray:
    """How many n-grams of each group's first text are in its other texts. The shape is (groups, order).

    An n-gram counts at most as often as one of the other texts has it.
    """
    texts = list(itertools.chain.from_iterable(groups))
    lengths, members = _lengths(texts), _lengths(groups)
    tokens = _numbered(itertools.chain.from_iterable(texts))
    # For each token: its group, its text's number within that group, and where that text ends.
    group = np.arange(len(groups)).repeat(members).repeat(lengths)
    member = (np.arange(len(texts)) - (members.cumsum() - members).repeat(members)).repeat(lengths)
    end, width = lengths.cumsum().repeat(lengths), members.max(initial=1)

    # `grams` numbers the n-grams that begin at `starts`: those that are equal, and in one group, get one number.
    found = np.zeros((len(groups), order), np.int64)
    starts, grams = np.arange(len(tokens)), group
    for n in range(order):
        if not len(starts):
            break
        grams = np.unique(grams * len(tokens) + tokens[starts + n], return_inverse=True)[1]
        is_first = member[starts] == 0
        in_first = np.bincount(grams[is_first], minlength=len(grams))
        pairs, in_other = np.unique((grams * width + member[starts])[~is_first], return_counts=True)
        most, group_of_gram = np.zeros_like(grams), np.zeros_like(grams)
        np.maximum.at(most, pairs // width, in_other)
        group_of_gram[grams] = group[starts]
        shared = np.minimum(in_first, most)
        found[:, n] = np.bincount(group_of_gram, shared, len(groups))
        extends = (shared[grams] > 0) & (starts + n + 1 < end[starts])  # a longer match begins with a shorter one
        starts, grams = starts[extends], grams[extends]
    return found


def overlaps(preds: Sequence[Tokens], target: Sequence[Sequence[Tokens]], order: int) -> np.ndarray:
    """For each reference in turn: the n-grams of its prediction, its own, and the matches. Shape (refs, 3, order)."""
    pairs = [(pred, reference) for pred, references in zip(preds, target, strict=True) for reference in references]
    return np.stack([*(totals([pair[side] for pair in pairs], order) for side in (0, 1)), matches(pairs, order)], 1)


def _lengths(sequences: Sequence[Sequence[Any]]) -> np.ndarray:
    return np.fromiter(map(len, sequences), np.int64, len(sequences))


def _numbered(tokens: Iterable[str]) -> np.ndarray:
    """Each token as the position at which it first occurs."""
    return np.fromiter(map(dict[str, int]().setdefault, tokens, itertools.count()), np.int64)

"""Signs that the scores are not what they were taken for. Each check reads only counts, so all ranks agree on it."""

import numpy as np

from .threshold_counts import ThresholdCounts

_FEW_OUTSIDE = 0.1  # about half of all real logits are negative, far more than this share
_TIED_PAIRS = 0.1  # the share of positive-negative pairs that the ends of a fine grid may leave unranked
_HIGHEST_LOGIT, _LOWEST_LOGIT = 30.0, -700.0  # beyond these, a float64 probability no longer tells logits apart
_FEW_SATURATED = 0.05


def mostly_probabilities(outside: int, total: int) -> bool:
    """Whether only a few scores made the dataset pass for logits."""
    return 0 < outside <= max(_FEW_OUTSIDE * total, total >= 8)


def saturated_on_grid(classes: list[ThresholdCounts], softmax: bool) -> bool:
    """Whether so many scores became probabilities near 0 or 1 that the thresholds cannot rank them.

    Real logits also fill the lowest and the highest cell of a grid: those of a rare class, or of a confident model.
    But they rarely put a positive in the lowest cell, or a negative in the highest. A coarser grid must show more.
    """
    grid = classes[0].thresholds
    inner = np.flatnonzero((grid > 0) & (grid < 1))
    if not len(inner):
        return False
    ends = inner[[0, -1]]
    widths = np.array([grid[ends[0]], 1 - grid[ends[1]]])
    # These have a row for each class, and a column for the lowest and the highest cell.
    positives = np.array([(each.positives - each.tp[ends[0]], each.tp[ends[1]]) for each in classes], np.float64)
    negatives = np.array([(each.negatives - each.fp[ends[0]], each.fp[ends[1]]) for each in classes], np.float64)
    pairs = np.array([each.positives * each.negatives for each in classes], np.float64)
    # A wide cell, as below thresholds=[0.9], is one that the user asked for, unless it holds every pair.
    tied = positives * negatives * ((widths <= 0.25) | (positives * negatives == pairs[:, None]))
    width = min(widths.max(), 0.25)
    if softmax:  # it leaves most classes near 0 in any case, so ask whether most samples have a class near 1
        certain = (positives + negatives)[:, 1].sum() > (0.5 + width) * sum(each.positives for each in classes)
        return bool(certain and tied.sum() > (_TIED_PAIRS + 2 * width) * pairs.sum())
    misplaced = np.column_stack([positives[:, 0], negatives[:, 1]])
    expected = (positives + negatives) * np.minimum(widths, 0.25)  # at most, if the probabilities were right
    surprising = misplaced > 1.5 * expected + 3 * np.sqrt(expected) + 1
    return bool(((tied * surprising).sum(1) > (_TIED_PAIRS + 2 * width) * pairs).any())


def within_one_cell(classes: list[ThresholdCounts]) -> bool:
    """Whether nearly all positives and negatives lie between the same two thresholds of a fine grid."""
    if len(classes[0].thresholds) < 20 or sum(each.positives + each.negatives for each in classes) < 20:
        return False
    tied = sum(float((np.diff(each.tp) * np.diff(each.fp).astype(np.float64)).max()) for each in classes)
    return tied > 0.9 * sum(each.positives * each.negatives for each in classes)


def beyond_grid(classes: list[ThresholdCounts]) -> bool:
    """Whether nearly all raw scores lie outside a grid that runs from 0 to 1."""
    if classes[0].thresholds[[0, -1]].tolist() != [0, 1]:
        return False
    total = sum(each.positives + each.negatives for each in classes)
    within = sum(int(each.tp[0] + each.fp[0] - each.tp[-1] - each.fp[-1]) for each in classes)
    return total >= 20 and within < 0.02 * total


def saturated(logits: np.ndarray) -> np.ndarray:
    """A mask of the finite logits that cannot be recovered from their probability."""
    return ((logits > _HIGHEST_LOGIT) | (logits < _LOWEST_LOGIT)) & np.isfinite(logits)


def saturated_thresholds(counts: ThresholdCounts) -> bool:
    """Whether a good part of a curve has different logits for thresholds, but one probability.

    Negatives with very low logits do not count: masking a class gives it those.
    """
    logits = counts.thresholds
    low, high = logits.searchsorted(np.array([_LOWEST_LOGIT, _HIGHEST_LOGIT], logits.dtype))
    if len(logits) - high > 1 and (
        counts.tp[high] > _FEW_SATURATED * counts.positives or counts.fp[high] > _FEW_SATURATED * counts.negatives
    ):
        return True
    higher = counts.tp[low] if low < len(logits) else 0
    return bool(low > 1 and counts.positives - higher > _FEW_SATURATED * counts.positives)

"""What calibration error adds up: each entry's confidence minus its outcome, and the bin of that confidence.

The `n_bins` bins are followed by one for a confidence of exactly 1, and one for the entries that have a score outside
[0, 1].
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import Sum
from ...core.checks import ValidateArgs, check
from ...core.state.columns import moved
from ...core.state.totalling import BinnedArrays, Spec, Term
from ...kernels import extension
from ...kernels.arrays import Array, has_array, native, tensor, winners
from ...kernels.dispatch import kernel
from . import batches, logit_rules

_MOST_BINS = 253  # with the two that follow and one for ignored entries, they fit a byte
_LIMITS = logit_rules.LOWEST, logit_rules.HIGHEST, logit_rules.HUGE


def _compiled(preds: Tensor, target: Tensor, metric: Any) -> dict[str, Term]:
    """It leaves to the reference all that a check might refuse, images with a score for each class, and many bins."""
    if not (type(preds) is type(target) is Tensor and has_array(preds) and has_array(target)):
        return NotImplemented
    if (ignore := metric.ignore_index) is not None and not -(2**63) <= ignore < 2**63:
        return NotImplemented
    scores, labels, classes, n_bins = native(preds), native(target), metric.num_classes, metric.n_bins
    shape, size = labels.shape, labels.size
    if scores.shape != (shape if classes is None else (size, classes)) or (classes and len(shape) != 1):
        return NotImplemented
    if (
        scores.dtype.kind != "f"
        or not size
        or n_bins > _MOST_BINS
        or not (scores.flags.aligned and labels.flags.aligned)
    ):
        return NotImplemented
    if target.dtype is not torch.int64 and not np.array_equal(labels, labels := target.long().numpy()):
        return NotImplemented

    scores, from_logits = scores.ravel().reshape(size, -1), metric.from_logits
    spec, edges = _layout(n_bins, classes is None, scores.itemsize)
    powers, outcomes = None if from_logits is False else np.empty(scores.shape), np.empty(size, np.uint8)
    gaps, bins = np.empty(size), np.empty(size, np.uint8)
    outside = extension.functions.bin_probabilities(
        scores, edges[0], gaps, bins, powers, outcomes, labels.ravel(), ignore is not None, ignore or 0, *_LIMITS
    )
    if outside < 0 or (outside and from_logits is False):
        return NotImplemented
    terms: dict[str, Any] = {} if from_logits else {"as_probabilities": BinnedArrays(spec, gaps, bins)}
    if powers is not None:
        torch.from_numpy(powers).exp_()
        gaps, bins = np.empty(size), np.empty(size, np.uint8)
        extension.functions.bin_logits(scores, edges[1], gaps, bins, powers, outcomes)
        terms["as_logits"] = BinnedArrays(spec, gaps, bins)
    if len(shape) == 1:
        return terms
    return {name: Term(spec, term.values.view(shape), term.bins.view(shape)) for name, term in terms.items()}


@functools.lru_cache(64)
def _layout(n_bins: int, binary: bool, itemsize: int) -> tuple[Spec, list[np.ndarray]]:
    """The form of the totals, and in float64 the edges that the reference compares with under each reading."""
    own = torch.float32 if itemsize == 4 else torch.float64
    readings = (False, own), (binary, own if binary else torch.float64)
    edges = [logit_rules.grid_cuts(n_bins + 1, *each, torch.device("cpu")).double().numpy() for each in readings]
    return Spec("float", None, n_bins + 2), edges


@kernel(compiled=_compiled)
def binned_gaps(preds: Tensor, target: Tensor, metric: Any) -> dict[str, Term]:
    """Checks a batch, and gives a term for each way in which a `CalibrationError` may have to read its scores."""
    batch, multiclass, from_logits = metric._read(preds, target), metric.task == "multiclass", metric.from_logits
    scores = (batches.class_scores if multiclass else batches.scores)(batch, metric.validate_args)
    outcome = tensor(winners(native(scores)) == batch.target if multiclass else batch.target == 1)
    edges, gaps = metric.n_bins + 1, dict[str, Term]()
    if from_logits is not True:
        confidence = scores.amax(1) if multiclass else scores
        extremes = [confidence, scores.amin(1)] if multiclass else [confidence]
        outside = _outside(extremes, batch.counted, from_logits is False and metric.validate_args)
        confidence = confidence.clamp(0, 1)
        bins = logit_rules.levels(confidence, edges, logits=False).sub_(1)
        bins = bins.masked_fill_(outside, edges) if from_logits is None else bins
        gaps["as_probabilities"] = _gaps(logit_rules.widened(confidence), outcome, bins, batch.where, edges + 1)
    if from_logits is not False:
        confidence = logit_rules.top_probability(scores) if multiclass else logit_rules.sigmoid(scores)
        bins = logit_rules.levels(confidence if multiclass else scores, edges, logits=not multiclass).sub_(1)
        gaps["as_logits"] = _gaps(confidence, outcome, bins, batch.where, edges + 1)
    return gaps


def _outside(extremes: list[Tensor], counted: Array | None, refuse: ValidateArgs) -> Tensor:
    """A mask of the entries that have a score outside [0, 1]."""
    masks = [logit_rules.outside(native(scores)) for scores in extremes]
    if refuse:
        expected = "With from_logits=False, `preds` must be probabilities"
        for mask, scores in zip(masks, extremes, strict=True):
            bad = mask if counted is None else mask & counted
            check(refuse, bad, scores, expected, "For logits, leave from_logits out.")
    return tensor(masks[0] | masks[-1])


def _gaps(confidence: Tensor, outcome: Tensor, bins: Tensor, where: Tensor | None, size: int) -> Sum:
    if outcome.device != confidence.device:  # a device without float64 has left the confidences on the host
        outcome, bins, where = moved((outcome, bins, where), confidence.device)
    return Sum(confidence.add_(outcome, alpha=-1), bins=bins, size=size, where=where)

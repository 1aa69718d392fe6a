"""What calibration error adds up: each entry's confidence minus its outcome, and the bin of that confidence.

The `n_bins` bins are followed by one for a confidence of exactly 1, and one for the entries that have a score outside
[0, 1]. Ignored entries get the number after those.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from ...core.checks import ValidateArgs, check
from ...core.state.columns import moved
from ...kernels import extension
from ...kernels.arrays import Array, native, tensor, winners
from ...kernels.dispatch import can_read, kernel
from . import batches, logit_rules

Gaps = dict[str, tuple[Tensor, Tensor]]  # by reading, "as_probabilities" or "as_logits": the gaps and their bins

_LIMITS = logit_rules.LOWEST, logit_rules.HIGHEST, logit_rules.HUGE


def _compiled(
    preds: Tensor, target: Array, counted: Array | None, n_bins: int, from_logits: bool | None, validate: ValidateArgs
) -> Gaps:
    """It leaves to the reference all that a check might refuse, and images with a score for each class."""
    if type(target) is not np.ndarray or not can_read(preds) or not preds.is_floating_point():
        return NotImplemented
    shape, size, binary = target.shape, target.size, preds.ndim == target.ndim
    if not binary and len(shape) > 1:
        return NotImplemented
    scores = np.ascontiguousarray(native(preds))
    inputs = scores.reshape(-1, 1) if binary else scores, target.ravel(), None if counted is None else counted.ravel()
    edges = _edges(n_bins, binary, scores.itemsize)
    powers, outcomes = None if from_logits is False else np.empty(inputs[0].shape), np.empty(size, bool)
    gaps, bins = np.empty(size), np.empty(size, np.int32)
    outside = extension.functions.bin_probabilities(*inputs, edges[0], gaps, bins, powers, outcomes, *_LIMITS)
    if outside < 0 or (outside and from_logits is False):
        return NotImplemented
    found = {} if from_logits else {"as_probabilities": (torch.from_numpy(gaps), torch.from_numpy(bins))}
    if powers is not None:
        torch.from_numpy(powers).exp_()
        gaps, bins = np.empty(size), np.empty(size, np.int32)
        extension.functions.bin_logits(*inputs, edges[1], gaps, bins, powers, outcomes)
        found["as_logits"] = torch.from_numpy(gaps), torch.from_numpy(bins)
    return found if len(shape) == 1 else {name: (a.view(shape), b.view(shape)) for name, (a, b) in found.items()}


@functools.lru_cache(64)
def _edges(n_bins: int, binary: bool, itemsize: int) -> list[np.ndarray]:
    """The edges that the reference compares with under each reading, in float64."""
    own = torch.float32 if itemsize == 4 else torch.float64
    readings = (False, own), (binary, own if binary else torch.float64)
    return [logit_rules.grid_cuts(n_bins + 1, *each, torch.device("cpu")).double().numpy() for each in readings]


@kernel(compiled=_compiled)
def binned_gaps(
    preds: Tensor, target: Array, counted: Array | None, n_bins: int, from_logits: bool | None, validate: ValidateArgs
) -> Gaps:
    """From the fields of a `Labelled` batch, which is multiclass if `preds` has more axes. It checks the scores."""
    batch, multiclass = batches.Labelled(preds, target, counted), preds.ndim > target.ndim
    scores = batches.scores(batch, validate)
    outcome = tensor(winners(native(scores)) == target if multiclass else target == 1)
    edges, gaps = n_bins + 1, {}
    if from_logits is not True:
        confidence = scores.amax(1) if multiclass else scores
        extremes = [confidence, scores.amin(1)] if multiclass else [confidence]
        outside = _outside(extremes, counted, validate if from_logits is False else False)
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


def _gaps(
    confidence: Tensor, outcome: Tensor, bins: Tensor, where: Tensor | None, ignored: int
) -> tuple[Tensor, Tensor]:
    if outcome.device != confidence.device:  # a device without float64 has left the confidences on the host
        outcome, bins, where = moved((outcome, bins, where), confidence.device)
    return confidence.add_(outcome, alpha=-1), bins if where is None else torch.where(where, bins, ignored)

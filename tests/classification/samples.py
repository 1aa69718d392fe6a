"""Random inputs for any classification metric."""

import numpy as np
import torch
from scipy.special import expit, softmax


def draw(rng, n, task, options, scores="probabilities", trailing=()):
    """`scores` is "probabilities", "tied" (probabilities with many ties), "logits" or "labels"."""
    width = options.get("num_classes") or options.get("num_labels") or 4
    shape = (n, *trailing) if task == "binary" else (n, width, *trailing)
    if task == "multiclass":
        target = rng.integers(width, size=(n, *trailing))
        hint = np.moveaxis(np.eye(width)[target], -1, 1)
    else:
        target = hint = rng.integers(2, size=shape)
    preds = rng.normal(size=shape) + 1.5 * hint - 0.75
    if scores == "labels":
        preds = preds.argmax(1) if task == "multiclass" else (preds > 0).astype(np.int64)
    elif scores != "logits":
        preds = softmax(preds, 1) if task == "multiclass" else expit(preds)
        preds = (np.floor(preds * 16) + 0.375) / 16 if scores == "tied" else preds
    if options.get("ignore_index") is not None:
        ignored = rng.random(target.shape) < 0.15
        ignored[:1] = False
        target = np.where(ignored, options["ignore_index"], target)
    preds = torch.from_numpy(preds)
    return {"preds": preds if scores == "labels" else preds.float(), "target": torch.from_numpy(target)}

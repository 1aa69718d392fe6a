from functools import partial

import numpy as np
import torch

import exactmetrics as em
from tests.catalogue.row import Row
from tests.segmentation.naive import REFERENCES


def labels(rng, n):
    """Four classes, of which some images lack one or two."""
    target = rng.integers(4, size=(n, 3, 4)) % rng.integers(2, 5, size=(n, 1, 1))
    preds = np.where(rng.random(target.shape) < 0.7, target, rng.integers(4, size=target.shape))
    return {"preds": torch.from_numpy(preds), "target": torch.from_numpy(target)}


def logits_and_void(rng, n):
    target = labels(rng, n)["target"].masked_fill(torch.from_numpy(rng.random((n, 3, 4)) < 0.2), 255)
    return {"preds": torch.from_numpy(rng.normal(size=(n, 4, 3, 4))).float(), "target": target}


def masks(rng, n):
    return {name: torch.from_numpy(rng.integers(2, size=(n, 3, 2, 2, 2))) for name in ("preds", "target")}


def row(cls, data, stock=True, **options):
    return Row(cls, options, data, partial(REFERENCES[cls.__name__], **options), stock)


INDEX = {"num_classes": 4, "input_format": "index"}
VOID = {"num_classes": 4, "input_format": "mixed", "ignore_index": 255}

ROWS = [
    row(em.DiceScore, labels, **INDEX, average="none"),
    row(em.MeanIoU, masks, include_background=False),
    row(em.MeanIoU, logits_and_void, stock=False, **VOID, aggregation_level="global"),
    row(em.GeneralizedDiceScore, labels, stock=False, **INDEX),  # TorchMetrics takes weights from other images
]

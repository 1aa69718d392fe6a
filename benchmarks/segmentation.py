"""The segmentation metrics on 150 classes, beside TorchMetrics."""

from functools import partial

import torch
import torchmetrics.segmentation

import exactmetrics as em
from benchmarks import data
from benchmarks.measure import Case

CLASSES, BATCH, SIDE, VOID = 150, 4, 256, 255


def labels():
    """One batch. Each image has a dozen classes, in squares of 16 pixels, and a fifth of its squares are wrong."""
    rng, squares = data.generator(), (BATCH, (SIDE // 16) ** 2)
    present = torch.randint(CLASSES, (BATCH, 12), generator=rng)
    target, guess = (present.gather(1, torch.randint(12, squares, generator=rng)) for _ in range(2))
    preds = torch.where(torch.rand(squares, generator=rng) < 0.8, target, guess)
    return [
        each.view(BATCH, SIDE // 16, -1).repeat_interleave(16, 1).repeat_interleave(16, 2) for each in (preds, target)
    ]


def logits():
    preds, target = labels()
    return torch.rand(BATCH, CLASSES, SIDE, SIDE, generator=data.generator()).scatter_(1, preds[:, None], 2.0), target


def one_hot():
    return [torch.nn.functional.one_hot(each, CLASSES).movedim(-1, 1) for each in labels()]


def with_void():
    preds, target = labels()
    target[:, :16] = VOID
    return preds, target


def loop(make, preds, target, updates):
    metric = make()
    for _ in range(updates):
        metric.update(preds, target)
    return float(metric.compute())


def case(title, batch, ours, peers, images=40, target=3):
    return Case(
        f"{title}, {images} images of {SIDE} x {SIDE} in {CLASSES} classes",
        lambda scale: (*batch(), max(1, int(images * scale) // BATCH)),
        partial(loop, ours),
        {name: partial(loop, make) for name, make in peers.items()},
        target,
    )


def versus(title, name, batch, input_format):
    ours, theirs = (
        partial(getattr(package.segmentation, name), CLASSES, input_format=input_format)
        for package in (em, torchmetrics)
    )
    return case(title, batch, ours, {"TorchMetrics": theirs})


JACCARD = partial(torchmetrics.classification.MulticlassJaccardIndex, CLASSES, ignore_index=VOID, validate_args=False)

CASES = {
    "miou": versus("mean IoU of labels", "MeanIoU", labels, "index"),
    "miou_logits": versus("mean IoU of logits", "MeanIoU", logits, "mixed"),
    "dice": versus("Dice score of labels", "DiceScore", labels, "index"),
    "dice_one_hot": versus("Dice score of int64 one-hot masks", "DiceScore", one_hot, "one-hot"),
    "generalized_dice": versus("generalized Dice score of labels", "GeneralizedDiceScore", labels, "index"),
    # TorchMetrics has this figure only as a classification metric, which needs no one-hot copy either.
    "miou_global": case(
        "mIoU over the dataset, with void labels",
        with_void,
        partial(em.MeanIoU, CLASSES, input_format="index", aggregation_level="global", ignore_index=VOID),
        {"TorchMetrics' JaccardIndex": JACCARD},
        images=800,
        target=None,
    ),
}

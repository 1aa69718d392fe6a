"""The segmentation metrics from sets of pixels, in exact fractions. The functions take the classes' arguments."""

import math
from fractions import Fraction

import numpy as np


def pixel_sets(image, classes, has_channels):
    image = np.asarray(image)
    if has_channels and not (image.dtype.kind == "f" and len(image) > 1):
        return [set(np.flatnonzero(channel == 1).tolist()) for channel in image]
    labels = image.argmax(0) if has_channels else image
    return [set(np.flatnonzero(labels == each).tolist()) for each in range(classes)]


def images(preds, target, num_classes=None, include_background=True, input_format="one-hot", ignore_index=None):
    """For each image that has a pixel which counts, the (predicted, true) pixels of each class."""
    found = []
    for number, pair in enumerate(zip(preds, target, strict=True)):
        most = max(each.ndim for each in pair)
        channels = [input_format != "index" and each.ndim == most for each in pair]
        classes = num_classes or len(pair[channels.index(True)])
        guess, truth = (pixel_sets(each, classes, has) for each, has in zip(pair, channels, strict=True))
        labels = np.asarray(pair[1][0] if channels[1] else pair[1])
        if ignore_index in range(classes):
            ignored, guess[ignore_index] = truth[ignore_index], set()
        else:
            ignored = {pixel for pixel, label in enumerate(labels.ravel().tolist()) if label == ignore_index}
        sets = [
            [{(number, pixel) for pixel in each - ignored} for each in both] for both in zip(guess, truth, strict=True)
        ]
        if len(ignored) < labels.size:
            found.append(sets if include_background or classes == 1 else sets[1:])
    return found


def at_level(aggregation_level, found):
    if aggregation_level == "samplewise":
        return found
    return [[[set().union(*side) for side in zip(*pairs, strict=True)] for pairs in zip(*found, strict=True)]]


def mean(values, undefined=None):
    values = [each for each in values if each is not None]
    return sum(values) / Fraction(len(values)) if values else undefined


def mean_of_images(table, per_class, undefined=math.nan):
    if per_class:
        return np.array([float(mean(column, undefined)) for column in zip(*table, strict=True)]).squeeze()
    return float(mean(table, math.nan))


def dice_of(pairs):
    size = sum(len(p) + len(t) for p, t in pairs)
    return Fraction(2 * sum(len(p & t) for p, t in pairs), size) if size else None


def dice(preds, target, average="macro", aggregation_level="samplewise", **options):
    def score(pairs):
        scores = [dice_of([pair]) for pair in pairs]
        if average == "weighted" and any(each is not None for each in scores):
            return mean([each for each, (_, t) in zip(scores, pairs, strict=True) for _ in t], 0)
        return {"micro": dice_of(pairs), "macro": mean(scores), "weighted": None}.get(average, scores)

    found = at_level(aggregation_level, images(preds, target, **options))
    return mean_of_images(list(map(score, found)), average in ("none", None))


def mean_iou(preds, target, per_class=False, aggregation_level="samplewise", **options):
    found = at_level(aggregation_level, images(preds, target, **options))
    table = [[Fraction(len(p & t), len(p | t)) if p | t else None for p, t in pairs] for pairs in found]
    return mean_of_images(table if per_class else [each for row in table for each in row], per_class, -1)


def generalized_dice(
    preds, target, per_class=False, weight_type="square", absent_weight="zero", zero_division=0, **options
):
    power = ["linear", "simple", "square"].index(weight_type)
    empty = None if math.isnan(zero_division) else int(zero_division)

    def score(pairs):
        if per_class:
            numbered = enumerate(pairs, not options.get("include_background", True))
            scores = [(number, dice_of([(p, t)]) if p | t else empty) for number, (p, t) in numbered]
            return [None if number == options.get("ignore_index") else each for number, each in scores]
        if not any(p | t for p, t in pairs):
            return empty
        smallest = min((len(t) for _, t in pairs if t), default=1)
        absent = Fraction(1, smallest**power) if absent_weight == "max" or not power else 0
        weighted = [(Fraction(1, len(t) ** power) if t else absent, p, t) for p, t in pairs]
        overlap = sum(2 * w * len(p & t) for w, p, t in weighted)
        return overlap and overlap / sum(w * (len(p) + len(t)) for w, p, t in weighted)

    return mean_of_images(list(map(score, images(preds, target, **options))), per_class)


REFERENCES = {"DiceScore": dice, "GeneralizedDiceScore": generalized_dice, "MeanIoU": mean_iou}

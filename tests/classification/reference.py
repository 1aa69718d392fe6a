"""Every classification metric by another route: scikit-learn where it has the metric, else a plain float64 loop."""

import itertools

import numpy as np
from scipy.special import expit, softmax
from sklearn import metrics as sk


def split_name(name):
    """("multiclass", "AUROC") for "MulticlassAUROC"."""
    task = next(task for task in ("binary", "multiclass", "multilabel") if name.lower().startswith(task))
    return task, name[len(task) :]


def value(name, options, preds, target):
    task, family = split_name(name)
    preds, target = np.asarray(preds), np.asarray(target)
    counted = target != options.get("ignore_index")
    if preds.dtype.kind == "f":
        preds = preds.astype(np.float64)
        seen = np.moveaxis(preds, 1, -1)[counted] if task == "multiclass" else preds[counted]
        if options.get("from_logits", seen.min() < -0.01 or seen.max() > 1.01):
            preds = softmax(preds, 1) if task == "multiclass" else expit(preds)
    if family == "CalibrationError":
        return calibration_error(task, options, preds, target, counted)
    if family == "HingeLoss":
        return hinge_loss(task, options, columns(task, preds, target, counted))
    if family in RANKED:
        return ranked(task, RANKED[family], options, columns(task, preds, target, counted))
    decisions = decide(task, options, preds, target)
    if options.get("multidim_average") == "samplewise":
        samples = zip(decisions[:, None], target[:, None], counted[:, None], strict=True)
        return np.array([counting(task, family, options, *sample) for sample in samples])
    return counting(task, family, options, decisions, target, counted)


def decide(task, options, preds, target):
    if preds.dtype.kind != "f":
        return preds
    if task != "multiclass":
        return (preds > options.get("threshold", 0.5)).astype(int)
    best = np.argsort(-preds, 1, kind="stable")[:, : options.get("top_k", 1)]
    return np.where((best == target[:, None]).any(1), target, best[:, 0])


def columns(task, preds, target, counted):
    """The predictions and 0/1 targets of each class."""
    if task == "binary":
        return [(preds[counted], target[counted])]
    if task == "multiclass":
        return [(preds[:, c][counted], target[counted] == c) for c in range(preds.shape[1])]
    return [(preds[:, c][counted[:, c]], target[:, c][counted[:, c]]) for c in range(preds.shape[1])]


def pooled(pairs):
    return tuple(map(np.concatenate, zip(*pairs, strict=True)))


def averaged(task, options, score, pairs):
    average = options.get("average", "macro")
    if task == "binary" or average == "micro":
        return score(*pooled(pairs))
    scores = np.array([score(*pair) for pair in pairs])
    if average in (None, "none"):
        return scores
    return np.average(scores, 0, [target.sum() if average == "weighted" else 1 for _, target in pairs])


def counting(task, family, options, decisions, target, counted):
    predicted, truth = decisions[counted], target[counted]
    classes = list(range(options.get("num_classes", 2)))
    if family == "ExactMatch":
        right = (decisions == target) | ~counted
        return (right.reshape(len(right), -1) if task == "multiclass" else right).all(1).mean()
    if family == "CohenKappa":
        return sk.cohen_kappa_score(truth, predicted, labels=classes, weights=options.get("weights"))
    if family == "MatthewsCorrCoef":
        return sk.matthews_corrcoef(truth, predicted)
    if task == "multiclass":
        pairs = [(predicted == c, truth == c) for c in classes]
    else:
        pairs = columns(task, decisions, target, counted)
    if family == "ConfusionMatrix":
        each = pairs if task == "multilabel" else [(predicted, truth)]
        matrices = [sk.confusion_matrix(y, p, labels=classes, normalize=options.get("normalize")) for p, y in each]
        return np.array(matrices) if task == "multilabel" else matrices[0]
    if task == "multiclass" and options.get("average", "macro") == "macro" and family != "StatScores":
        pairs = [(p, y) for p, y in pairs if p.any() or y.any()]
    return averaged(task, options, lambda p, y: rate(task, family, options, p == 1, y == 1), pairs)


def rate(task, family, options, p, y):
    def share(mask, undefined=0):
        return mask.mean() if len(mask) else undefined

    undefined, weight = options.get("zero_division", 0), options.get("beta", 1) ** 2
    precision, recall = share(y[p], undefined), share(p[y], undefined)
    accuracy = share(p[y] if task == "multiclass" else p == y)
    harmonic = (1 + weight) / (1 / precision + weight / recall) if (p & y).any() else 0 if (p | y).any() else undefined
    return {
        "Accuracy": accuracy,
        "HammingDistance": 1 - accuracy,
        "Precision": precision,
        "Recall": recall,
        "Specificity": share(~p[~y]),
        "NegativePredictiveValue": share(~y[~p]),
        "F1Score": harmonic,
        "FBetaScore": harmonic,
        "JaccardIndex": share((p & y)[p | y], undefined),
        "StatScores": np.array([mask.sum() for mask in (p & y, p & ~y, ~p & ~y, ~p & y, y)]),
    }[family]


def calibration_error(task, options, preds, target, counted):
    if task == "multiclass":
        preds, target = preds.max(1), preds.argmax(1) == target
    confidence, outcome = preds[counted], target[counted]
    bins = np.floor(confidence * options.get("n_bins", 15)).clip(max=options.get("n_bins", 15) - 1)
    gaps = np.array([abs(confidence[bins == b].mean() - outcome[bins == b].mean()) for b in bins])
    return {"l1": gaps.mean(), "l2": np.sqrt((gaps**2).mean()), "max": gaps.max()}[options.get("norm", "l1")]


def hinge_loss(task, options, pairs):
    scores, positive = (np.array(side).T for side in zip(*pairs, strict=True))
    margins = np.where(positive, scores, -scores)
    if task == "multiclass" and options.get("multiclass_mode") != "one-vs-all":
        margins = np.array([row[own][0] - max(row[~own]) for row, own in zip(scores, positive, strict=True)])
    return np.squeeze((np.maximum(1 - margins, 0) ** (2 if options.get("squared") else 1)).mean(0))


def ranked(task, function, options, pairs):
    grid = options.get("thresholds")
    grid = np.linspace(0, 1, grid) if isinstance(grid, int) else None if grid is None else np.array(grid)
    if function in (average_precision, auroc):
        if grid is not None:  # the scores, rounded down to the grid
            pairs = [(np.digitize(scores, grid), target) for scores, target in pairs]
        return averaged(task, options, lambda scores, target: function(scores, target, options), pairs)
    if task == "binary" or options.get("average") == "micro":
        return function(*pooled(pairs), grid, options)
    if function in (equal_error_rate, log_auc):
        values = [function(*pair, grid, options) for pair in pairs]
        return np.mean(values) if options.get("average") == "macro" else values
    parts = list(zip(*(function(*pair, grid, options) for pair in pairs), strict=True))
    if len(parts) == 3 and grid is not None:
        parts[2] = parts[2][0]
    return parts


def average_precision(scores, target, options):
    return sk.average_precision_score(target, scores)


def auroc(scores, target, options):
    return sk.roc_auc_score(target, scores, max_fpr=options.get("max_fpr"))


def roc(scores, target, grid, options):
    if grid is None:
        fpr, tpr, thresholds = sk.roc_curve(target, scores, drop_intermediate=False)
        return fpr, tpr, np.append(1, thresholds[1:])
    return *((scores[target == side, None] >= grid[::-1]).mean(0) for side in (0, 1)), grid[::-1]


def precision_recall_curve(scores, target, grid, options):
    if grid is None:
        return sk.precision_recall_curve(target, scores)
    precision = [target[scores >= cut].mean() if scores.max() >= cut else np.nan for cut in grid]
    return np.append(precision, 1), np.append((scores[target == 1, None] >= grid).mean(0), 0), grid


def recall_at_fixed_precision(scores, target, grid, options):
    points = zip(*precision_recall_curve(scores, target, grid, options), strict=False)
    allowed = [(recall, cut) for precision, recall, cut in points if precision >= options["min_precision"] and recall]
    return max(allowed, default=(0, np.nan))


def sensitivity_at_specificity(scores, target, grid, options):
    points = zip(*roc(scores, target, grid, options), strict=True)
    return max((tpr, cut) for fpr, tpr, cut in points if 1 - fpr >= options["min_specificity"])


def specificity_at_sensitivity(scores, target, grid, options):
    points = zip(*roc(scores, target, grid, options), strict=True)
    return max(((1 - fpr, cut) for fpr, tpr, cut in points if tpr >= options["min_sensitivity"]), default=(0, 1e6))


def precision_at_fixed_recall(scores, target, grid, options):
    points = zip(*precision_recall_curve(scores, target, grid, options), strict=False)
    return max((point for point in points if point[1] >= options["min_recall"] and point[1]), default=(0, 0, np.nan))[
        ::2
    ]


def equal_error_rate(scores, target, grid, options):
    fpr, tpr, _ = roc(scores, target, grid, options)
    closest = np.argmin(abs(np.float32(fpr) - (1 - np.float32(tpr))))
    return np.mean([fpr[closest], 1 - tpr[closest]])


def log_auc(scores, target, grid, options):
    low, high = options.get("fpr_range", (0.001, 0.1))
    points, area = [(0, 0), *zip(*roc(scores, target, grid, options)[:2], strict=True), (1, 1)], 0
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        if (left := max(x0, low)) < (right := min(x1, high)):
            area += np.interp([left, right], [x0, x1], [y0, y1]).mean() * (np.log10(right) - np.log10(left))
    return area / np.log10(high / low)


RANKED = {
    "SpecificityAtSensitivity": specificity_at_sensitivity,
    "PrecisionAtFixedRecall": precision_at_fixed_recall,
    "EER": equal_error_rate,
    "LogAUC": log_auc,
    "AveragePrecision": average_precision,
    "AUROC": auroc,
    "ROC": roc,
    "PrecisionRecallCurve": precision_recall_curve,
    "RecallAtFixedPrecision": recall_at_fixed_precision,
    "SensitivityAtSpecificity": sensitivity_at_specificity,
}

"""Areas under curves, calibration error and perplexity, beside TorchMetrics."""

import math
from functools import partial

import torch
import torchmetrics

import exactmetrics as em
from benchmarks import data
from benchmarks.loops import loop, scikit_learn, versus
from benchmarks.measure import Case

VOCABULARY = 32_000


def binary(scale, rows=5_000_000, positives=0.1, form=torch.sigmoid):
    """`form` makes the scores from logits."""
    rng = data.generator()
    target = (torch.rand(int(rows * scale), generator=rng) < positives).long()
    return form(torch.randn(len(target), generator=rng) + 1.5 * target), target


def in_float64(logits):
    return (logits + 1e-4 * torch.rand(len(logits), generator=data.generator(1), dtype=torch.float64)).sigmoid()


SCORES = {
    "": ("", binary),
    "_balanced": (", half of them positive", partial(binary, positives=0.5)),
    "_rare": (", 0.1% positive", partial(binary, positives=0.001)),
    "_logits": (", logits", partial(binary, form=torch.clone)),
    "_float64": (", float64", partial(binary, form=in_float64)),
    "_tied": (", 101 distinct", partial(binary, form=lambda logits: logits.sigmoid().round(decimals=2))),
}


def areas(key, title, name, function):
    return {
        key + suffix: versus(
            f"binary {title}, 5 million scores{kind}",
            make_data,
            name,
            {"task": "binary"},
            65_536,
            8,
            **{"scikit-learn": partial(scikit_learn, function)},
        )
        for suffix, (kind, make_data) in SCORES.items()
    }


def probabilities(scale):
    logits, target = data.class_logits(int(50_000 * scale), int(1000 * scale**0.5))
    return logits.softmax(1), target


def multiclass_ap(package, preds, target):
    return loop(partial(package.AveragePrecision, task="multiclass", num_classes=preds.shape[1]), 256, preds, target)


def three_curves(package, preds, target):
    names = "AUROC", "AveragePrecision", "ROC"
    metrics = torchmetrics.MetricCollection({name: getattr(package, name)(task="binary") for name in names})
    for batch in data.batches(65_536, preds, target):
        metrics.update(*batch)
    values = metrics.compute()
    return [float(values[name]) for name in names[:2]]


def beside_indexed(key, title, make_data, run, tolerance=1e-5):
    """Two cases: beside TorchMetrics, and with `index=` beside ourselves without. `run` takes the package first."""
    ours, theirs = partial(run, em), {"TorchMetrics": partial(run, torchmetrics)}
    return {
        key: Case(title, make_data, ours, theirs, 1, tolerance),
        f"{key}_indexed": Case(f"{title}, with index=", make_data, partial(ours, indexed=True), {"without": ours}, 0.5),
    }


def calibration(key, title, make_data, **options):
    def run(package, *columns, indexed=False):
        return loop(partial(package.CalibrationError, **options), 256, *columns, indexed=indexed)

    return beside_indexed(key, f"calibration error, {title}, batches of 256", make_data, run, 1e-3)


def ten_classes(scale, form=torch.clone):
    logits, target = data.class_logits(int(500_000 * scale), 10)
    return form(logits), target


def tokens(dtype, scale):
    """Sequences of 512 tokens, of which up to a quarter at the end are padding."""
    rng, sequences = data.generator(), max(1, int(16 * scale))
    target = torch.randint(VOCABULARY, (sequences, 512), generator=rng)
    logits = torch.empty(sequences, 512, VOCABULARY, dtype=dtype).normal_(0, 2, generator=rng)
    logits.scatter_(2, target[..., None], 10.0)
    lengths = torch.randint(384, 513, (sequences, 1), generator=rng)
    return logits, target.masked_fill(torch.arange(512) >= lengths, -100)


def log_perplexity(package, *columns, indexed=False):
    return math.log(loop(partial(package.text.Perplexity, ignore_index=-100), 4, *columns, indexed=indexed))


def perplexity(key, name, tolerance):
    title = f"perplexity, {name} logits of 4 x 512 x {VOCABULARY:,}"
    return beside_indexed(key, title, partial(tokens, getattr(torch, name)), log_perplexity, tolerance)


TEN_CLASSES = {"task": "multiclass", "num_classes": 10}
SOFTMAX = partial(torch.softmax, dim=1)

CASES = {
    **areas("ap", "AP", "AveragePrecision", "average_precision_score"),
    **areas("auroc", "AUROC", "AUROC", "roc_auc_score"),
    "curves": Case(
        "binary AUROC, AP and ROC in one collection, 5 million scores",
        binary,
        partial(three_curves, em),
        {"TorchMetrics": partial(three_curves, torchmetrics)},
    ),
    "multiclass_ap": Case(
        "multiclass AP, 50,000 x 1,000",
        probabilities,
        partial(multiclass_ap, em),
        {
            "TorchMetrics": partial(multiclass_ap, torchmetrics),
            "scikit-learn": partial(scikit_learn, "average_precision_score"),
        },
        6,
    ),
    "auroc_small": versus(
        "binary AUROC, batches of 64",
        lambda scale: data.binary_scores(int(100_000 * scale)),
        "AUROC",
        {"task": "binary"},
        64,
        None,
    ),
    **calibration("calibration", "logits of 10 classes", ten_classes, **TEN_CLASSES),
    **calibration("calibration_softmax", "10 probabilities", partial(ten_classes, form=SOFTMAX), **TEN_CLASSES),
    **calibration("calibration_binary", "binary", partial(binary, rows=500_000), task="binary"),
    **calibration("calibration_logit", "binary logits", partial(binary, rows=500_000, form=torch.clone), task="binary"),
    **perplexity("perplexity", "float32", 1e-5),
    **perplexity("perplexity_bfloat16", "bfloat16", 0.05),  # TorchMetrics rounds each batch's sum to bfloat16
}

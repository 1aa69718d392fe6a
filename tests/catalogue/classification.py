import exactmetrics as em
from tests.catalogue.row import Row
from tests.classification import reference
from tests.classification.samples import draw

GRID = [0.0, 0.2, 0.45, 0.7, 1.0]


def row(cls, scores="probabilities", trailing=(), **kwargs):
    """Multiclass and multilabel rows get three classes unless they say otherwise."""
    name = kwargs.get("task", "").title() + cls.__name__
    task, _ = reference.split_name(name)
    if task != "binary":
        kwargs.setdefault("num_classes" if task == "multiclass" else "num_labels", 3)

    def spoil(inputs):
        return {**inputs, "target": inputs["target"] + 300}

    return Row(
        cls,
        kwargs,
        data=lambda rng, n: draw(rng, n, task, kwargs, scores, trailing),
        reference=lambda preds, target: reference.value(name, kwargs, preds, target),
        spoil=spoil,
    )


ROWS = [
    row(em.Accuracy, "logits", task="multiclass", average="micro", num_classes=10),
    row(em.BinaryAccuracy, "logits", threshold=0.3),
    row(em.MulticlassAccuracy, top_k=2, average="weighted", num_classes=5),
    row(em.MultilabelAccuracy, trailing=(4,), multidim_average="samplewise", ignore_index=-1),
    row(em.StatScores, task="binary"),
    row(em.BinaryStatScores, "logits", (5,), multidim_average="samplewise"),
    row(em.MulticlassStatScores, "labels", average=None, num_classes=40),
    row(em.MultilabelStatScores, average="weighted"),
    row(em.Precision, task="multilabel", average="micro"),
    row(em.BinaryPrecision, "labels"),
    row(em.MulticlassPrecision, average=None, num_classes=40, zero_division=1),
    row(em.MultilabelPrecision, "logits", threshold=0.7),
    row(em.Recall, task="binary", ignore_index=-1),
    row(em.BinaryRecall, trailing=(6, 6)),
    row(em.MulticlassRecall, trailing=(6,), multidim_average="samplewise", average=None),
    row(em.MultilabelRecall, average="weighted"),
    row(em.F1Score, task="multiclass", average="macro", num_classes=40),
    row(em.BinaryF1Score, "tied"),
    row(em.MulticlassF1Score, "logits", (5,), ignore_index=-100),
    row(em.MultilabelF1Score, "labels", average=None),
    row(em.FBetaScore, task="binary", beta=2.0),
    row(em.BinaryFBetaScore, "logits", beta=0.5),
    row(em.MulticlassFBetaScore, beta=2.0, average="weighted"),
    row(em.MultilabelFBetaScore, beta=0.5, average="micro"),
    row(em.Specificity, task="multiclass", average="micro"),
    row(em.BinarySpecificity),
    row(em.MulticlassSpecificity, "labels"),
    row(em.MultilabelSpecificity, average=None),
    row(em.HammingDistance, task="multilabel", average="micro"),
    row(em.BinaryHammingDistance),
    row(em.MulticlassHammingDistance),
    row(em.MultilabelHammingDistance, "logits", ignore_index=-1),
    row(em.ExactMatch, "labels", (2,), task="multiclass", multidim_average="samplewise"),
    row(em.MulticlassExactMatch, trailing=(3,), ignore_index=-100),
    row(em.MultilabelExactMatch, "logits", (2,), ignore_index=-1),
    row(em.JaccardIndex, "labels", (12, 12), task="multiclass", num_classes=40, ignore_index=255),
    row(em.BinaryJaccardIndex),
    row(em.MulticlassJaccardIndex, "logits", (6, 6), ignore_index=255),
    row(em.MultilabelJaccardIndex, average="micro"),
    row(em.ConfusionMatrix, task="multiclass", normalize="true"),
    row(em.BinaryConfusionMatrix, "logits"),
    row(em.MulticlassConfusionMatrix, "labels", num_classes=40),
    row(em.MultilabelConfusionMatrix, normalize="all"),
    row(em.CohenKappa, task="multiclass", num_classes=40),
    row(em.BinaryCohenKappa),
    row(em.MulticlassCohenKappa, weights="quadratic", num_classes=5),
    row(em.MatthewsCorrCoef, task="binary"),
    row(em.BinaryMatthewsCorrCoef, "logits"),
    row(em.MulticlassMatthewsCorrCoef),
    row(em.MultilabelMatthewsCorrCoef),
    row(em.CalibrationError, "logits", task="multiclass", norm="l2"),
    row(em.BinaryCalibrationError, "logits", n_bins=5),
    row(em.MulticlassCalibrationError, trailing=(2,), norm="max", ignore_index=-1),
    row(em.AveragePrecision, "logits", task="multiclass", thresholds=11),
    row(em.BinaryAveragePrecision, "tied"),
    row(em.MulticlassAveragePrecision, "logits", (2,), ignore_index=-1),
    row(em.MultilabelAveragePrecision, average="micro", ignore_index=-1),
    row(em.AUROC, "tied", task="binary", max_fpr=0.3),
    row(em.BinaryAUROC, "logits", thresholds=GRID),
    row(em.MulticlassAUROC, "tied", average="weighted"),
    row(em.MultilabelAUROC, "logits", average=None),
    row(em.ROC, task="multilabel", thresholds=GRID),
    row(em.BinaryROC, "logits"),
    row(em.MulticlassROC, "logits", average="micro"),
    row(em.MultilabelROC, "tied", ignore_index=-1),
    row(em.PrecisionRecallCurve, task="binary", thresholds=11),
    row(em.BinaryPrecisionRecallCurve, "tied"),
    row(em.MulticlassPrecisionRecallCurve, "logits"),
    row(em.MultilabelPrecisionRecallCurve, "logits", (2,), thresholds=GRID),
    row(em.RecallAtFixedPrecision, task="binary", min_precision=0.75, thresholds=11),
    row(em.BinaryRecallAtFixedPrecision, "logits", min_precision=0.8),
    row(em.MulticlassRecallAtFixedPrecision, min_precision=0.7),
    row(em.MultilabelRecallAtFixedPrecision, "tied", min_precision=0.75),
    row(em.SensitivityAtSpecificity, task="multiclass", min_specificity=0.77, thresholds=11),
    row(em.BinarySensitivityAtSpecificity, "tied", min_specificity=0.77),
    row(em.MulticlassSensitivityAtSpecificity, "logits", min_specificity=0.77),
    row(em.MultilabelSensitivityAtSpecificity, min_specificity=0.77),
    row(em.MulticlassAccuracy, "labels", (5,), num_classes=40, average="micro", multidim_average="samplewise"),
    row(em.MulticlassF1Score, "labels", (5,), num_classes=40, multidim_average="samplewise", ignore_index=-1),
]

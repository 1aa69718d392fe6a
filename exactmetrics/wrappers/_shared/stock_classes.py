"""Which of TorchMetrics' classes may be reduced, and the special handling that some of them need.

A class may be *reduced* if an update with a batch does to its states what updates with each sample alone would do.
tests/wrappers/test_table.py proves that for every entry of `_REDUCIBLE`. All other classes are replayed, because they

- keep their inputs in any case, as the clustering scores and ERGAS do;
- look at their whole batch, to guess at logits, to find a data range or to weigh absent classes;
- have rows so short that one update for each would take far longer than keeping them, as CRPS has; or
- need weights or a package that the tests cannot have.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from . import stand_ins

Named = dict[Any, Any]  # the arguments of one update, by name

_ALWAYS_REDUCIBLE = """
    ComplexScaleInvariantSignalNoiseRatio PerceptualEvaluationSpeechQuality PermutationInvariantTraining
    ScaleInvariantSignalDistortionRatio ScaleInvariantSignalNoiseRatio ShortTimeObjectiveIntelligibility
    SignalDistortionRatio SignalNoiseRatio SourceAggregatedSignalDistortionRatio

    CompleteIntersectionOverUnion DistanceIntersectionOverUnion GeneralizedIntersectionOverUnion IntersectionOverUnion
    MeanAveragePrecision ModifiedPanopticQuality PanopticQuality

    FrechetInceptionDistance InceptionScore KernelInceptionDistance LearnedPerceptualImagePatchSimilarity
    MemorizationInformedFrechetInceptionDistance RootMeanSquaredErrorUsingSlidingWindow SpatialCorrelationCoefficient
    TotalVariation VisualInformationFidelity

    CLIPImageQualityAssessment CLIPScore DiceScore HausdorffDistance MeanIoU ProcrustesDisparity

    BLEUScore CharErrorRate CHRFScore EditDistance ExtendedEditDistance MatchErrorRate ROUGEScore SacreBLEUScore SQuAD
    TranslationEditRate WordErrorRate WordInfoLost WordInfoPreserved
"""
_REDUCIBLE: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_ALWAYS_REDUCIBLE.split(), lambda metric: True),
    "GeneralizedDiceScore": lambda metric: metric.weight_type == "linear",
    "MultiScaleStructuralSimilarityIndexMeasure": lambda metric: metric.data_range is not None,
    "StructuralSimilarityIndexMeasure": lambda metric: metric.data_range is not None,
    "SpectralAngleMapper": lambda metric: metric.reduction not in (None, "none"),
    "UniversalImageQualityIndex": lambda metric: metric.reduction not in (None, "none"),
}

_STAND_INS: dict[str, Callable[[Any], Metric]] = {
    "FrechetInceptionDistance": stand_ins.FeatureLists,
    "RootMeanSquaredErrorUsingSlidingWindow": stand_ins.WindowErrorSum,
    "TotalVariation": stand_ins.without_unused_list,
}

# These also take one sample without a batch axis: a tensor with this many dimensions.
_SAMPLE_DIMENSIONS = {
    "CLIPScore": 3,
    "ComplexScaleInvariantSignalNoiseRatio": 3,
    "DeepNoiseSuppressionMeanOpinionScore": 1,
    "NonIntrusiveSpeechQualityAssessment": 1,
    "PerceptualEvaluationSpeechQuality": 1,
    "ScaleInvariantSignalDistortionRatio": 1,
    "ScaleInvariantSignalNoiseRatio": 1,
    "ShortTimeObjectiveIntelligibility": 1,
    "SignalDistortionRatio": 1,
    "SignalNoiseRatio": 1,
    "SourceAggregatedSignalDistortionRatio": 2,
    "SpeechReverberationModulationEnergyRatio": 1,
}


def is_reducible(metric: Any) -> bool:
    """Whether this is one of TorchMetrics' own classes, with arguments for which reducing is proved right."""
    rule = _REDUCIBLE.get(_stock_name(metric))
    return rule is not None and rule(metric)


def as_reduced(metric: Any) -> Any:
    """The metric, or one with the same value whose states suit reducing."""
    stand_in = _STAND_INS.get(_stock_name(metric))
    return metric if stand_in is None else stand_in(metric)


def takes_one_update(metric: Any) -> bool:
    """BERTScore remembers which references belong together only for its last update."""
    return _stock_name(metric, ("update",)) == "BERTScore"


def takes_range_from_inputs(metric: Any) -> bool:
    """SSIM without a `data_range` takes that of each update. A replay gives it that of the whole dataset."""
    return _stock_name(metric, ("update",)) == "StructuralSimilarityIndexMeasure" and metric.data_range is None


def with_nan_for_absent(metric: Any, value: Any) -> Any:
    """Some classes report -1 for a class or an object size that does not occur. That must not count as a score."""
    name = _stock_name(metric)
    if name != "MeanAveragePrecision":
        return _nan_for_minus_one(value) if name == "MeanIoU" else value
    unasked = () if metric.class_metrics else [key for key in value if key.endswith("_per_class")]
    return {key: each if key in unasked else _nan_for_minus_one(each) for key, each in value.items()}


def with_a_row_per_sample(metric: Any, named: Named) -> Named:
    """The arguments, rewritten if they are in a form of this class's own that has no row for each sample."""
    name = _stock_name(metric, ("update",))
    if name == "SQuAD":
        return _paired_by_id(named)
    if name in ("CHRFScore", "ExtendedEditDistance", "ROUGEScore", "TranslationEditRate"):
        return _with_references_nested(named)
    if (dimensions := _SAMPLE_DIMENSIONS.get(name)) is None:
        return named
    return {key: value[None] if _dimensions(value) == dimensions else value for key, value in named.items()}


def _stock_name(metric: Any, methods: tuple[str, ...] = ("update", "compute")) -> str:
    """The name of the stock class that the metric is of; "" if a user's subclass has overridden one of the methods."""
    for cls in type(metric).__mro__:
        is_stock = cls.__module__.startswith("torchmetrics.")
        if is_stock and not cls.__name__.startswith("_"):
            return cls.__name__
        if not is_stock and any(method in vars(cls) for method in methods):
            break
    return ""


def _nan_for_minus_one(leaf: Any) -> Any:
    return leaf.masked_fill(leaf == -1, math.nan) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf


def _dimensions(value: Any) -> int | None:
    """A complex number counts as a last axis of two."""
    return value.ndim + value.is_complex() if isinstance(value, Tensor) else None


def _with_references_nested(named: Named) -> Named:
    """A lone prediction may come with a flat list of its references."""
    preds, target = named["preds"], named["target"]
    if isinstance(preds, (list, tuple)) and len(preds) == 1 and all(isinstance(each, str) for each in target):
        return {**named, "target": [target if isinstance(target, str) else list(target)]}
    return named


def _paired_by_id(named: Named) -> Named:
    """SQuAD's predictions come in any order. One that is missing gets another id, so that it scores 0 as it would."""
    preds, target = ([each] if isinstance(each, dict) else each for each in (named["preds"], named["target"]))
    if not all(isinstance(each, dict) and "id" in each for each in (*preds, *target)):
        return named
    by_id, unanswered = {each["id"]: each for each in preds}, {"id": None, "prediction_text": ""}
    return {"preds": [by_id.get(each["id"], unanswered) for each in target], "target": target}

"""Arguments and data for every class that is generated around one of TorchMetrics', if its packages are here."""

import numpy as np
import torch
import torchmetrics as tm

N = 7
WORDS = ["the", "cat", "sat", "on", "a", "mat", "dog", "ran"]


def sentence(rng):
    return " ".join(rng.choice(WORDS, rng.integers(4, 9)))


def sentences(rng):
    return {name: [sentence(rng) for _ in range(N)] for name in ("preds", "target")}


def translations(rng):
    preds = [sentence(rng) for _ in range(N)]
    return {"preds": preds, "target": [[f"{p} mat", sentence(rng)][: rng.integers(1, 3)] for p in preds]}


def answers(rng):
    def truth(number):
        return {"id": str(number), "answers": {"text": [sentence(rng)], "answer_start": [0]}}

    preds = [{"id": str(number), "prediction_text": sentence(rng)} for number in range(N)]
    return {"preds": preds, "target": [truth(number) for number in range(N)]}


def signals(*shape, names=("preds", "target")):
    """The samples differ in scale, which shows a class that looks at its whole batch."""

    def data(rng):
        target = torch.from_numpy(rng.random((N, *shape)) * rng.uniform(0.3, 1, (N, *[1] * len(shape)))).float()
        preds = (target + 0.2 * torch.from_numpy(rng.random(target.shape)).float()) / 1.2
        return dict(zip(names, (preds, target), strict=False))

    return data


def uneven(*shape):
    """The first samples are faint and the others are not, so each alone has another range and other blocks."""

    def data(rng):
        scale = torch.where(torch.arange(N) < 4, 0.02, 1).reshape(N, 1, 1, 1)
        inputs = {name: each * scale for name, each in signals(*shape)(rng).items()}
        inputs["preds"][4:, ..., 8:] *= 0.2
        return inputs

    return data


def labels(*shape):
    return lambda rng: {name: torch.from_numpy(rng.integers(0, 3, (N, *shape))) for name in ("preds", "target")}


def masks(rng):
    """Some images lack a class."""
    inputs = labels(6, 6)(rng)
    inputs["target"][::3].clamp_(max=1)
    inputs["preds"][::2].clamp_(max=1)
    return inputs


def one_hot(rng):
    return {name: torch.nn.functional.one_hot(mask, 3).movedim(-1, 1) for name, mask in masks(rng).items()}


def points(rng):
    return {"data": torch.from_numpy(rng.normal(size=(N, 4))).float(), "labels": torch.arange(N) % 3}


def queries(rng):
    return {"preds": signals()(rng)["preds"], "target": torch.arange(N) % 2, "indexes": torch.arange(N) % 3}


def panoptic(rng):
    target = torch.from_numpy(rng.integers(0, 2, (N, 5, 5, 2)))
    return {
        "preds": torch.where(torch.from_numpy(rng.random(target.shape)) < 0.1, 1 - target, target),
        "target": target,
    }


def rankings(rng):
    return {"preds": signals(4)(rng)["preds"], "target": torch.from_numpy(rng.integers(0, 2, (N, 4)))}


def groups(rng):
    return {"preds": signals()(rng)["preds"], "target": torch.arange(N) // 2 % 2, "groups": torch.arange(N) % 2}


class Features(torch.nn.Module):
    """A small network with dropout, which must be off."""

    num_features = 3

    def __init__(self):
        super().__init__()
        self.weight, self.dropout = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0])), torch.nn.Dropout()

    def forward(self, images):
        return self.dropout(images.float().mean((2, 3)) * self.weight)


pictures, sounds = signals(3, 16, 16), signals(2, 64)
picture, in_range = signals(3, 16, 16, names=["img"]), {"data_range": 1.0}
scales, indices = {"betas": (0.5, 0.5), "kernel_size": 3, "sigma": 0.3}, {"num_classes": 3, "input_format": "index"}
things = {"things": {0}, "stuffs": {1}}

# Each is a class's name, its arguments and its data.
REDUCED = [
    ("ComplexScaleInvariantSignalNoiseRatio", {}, signals(5, 6, 2)),
    ("PermutationInvariantTraining", {"metric_func": tm.functional.audio.signal_noise_ratio}, sounds),
    ("ScaleInvariantSignalDistortionRatio", {}, sounds),
    ("ScaleInvariantSignalNoiseRatio", {}, sounds),
    ("SignalDistortionRatio", {"filter_length": 8}, sounds),
    ("SignalNoiseRatio", {"zero_mean": True}, sounds),
    ("SourceAggregatedSignalDistortionRatio", {}, sounds),
    ("ModifiedPanopticQuality", things, panoptic),
    ("PanopticQuality", {**things, "return_per_class": True, "return_sq_and_rq": True}, panoptic),
    ("InceptionScore", {"feature": Features().eval(), "splits": 2}, signals(3, 4, 4, names=["imgs"])),
    ("MultiScaleStructuralSimilarityIndexMeasure", {**scales, **in_range}, pictures),
    ("RootMeanSquaredErrorUsingSlidingWindow", {}, pictures),
    ("SpatialCorrelationCoefficient", {}, pictures),
    ("SpectralAngleMapper", {}, pictures),
    ("StructuralSimilarityIndexMeasure", in_range, pictures),
    ("StructuralSimilarityIndexMeasure", {"data_range": (0.1, 0.5), "reduction": "none"}, pictures),
    ("StructuralSimilarityIndexMeasure", {**in_range, "return_full_image": True}, pictures),
    ("TotalVariation", {}, picture),
    ("TotalVariation", {"reduction": "none"}, picture),
    ("UniversalImageQualityIndex", {}, pictures),
    ("VisualInformationFidelity", {}, signals(1, 41, 41)),
    ("DiceScore", {**indices, "average": "weighted"}, masks),
    ("DiceScore", {**indices, "average": "macro", "aggregation_level": "global"}, masks),
    ("GeneralizedDiceScore", {**indices, "weight_type": "linear"}, masks),
    ("HausdorffDistance", indices, labels(6, 6)),
    ("MeanIoU", {**indices, "per_class": True}, masks),
    ("MeanIoU", {"include_background": False}, one_hot),
    ("ProcrustesDisparity", {}, signals(5, 3, names=["point_cloud1", "point_cloud2"])),
    ("BLEUScore", {}, translations),
    ("CharErrorRate", {}, sentences),
    ("CHRFScore", {"n_char_order": 2, "n_word_order": 1, "return_sentence_level_score": True}, translations),
    ("EditDistance", {}, sentences),
    ("EditDistance", {"reduction": "none"}, sentences),
    ("ExtendedEditDistance", {}, translations),
    ("MatchErrorRate", {}, sentences),
    ("ROUGEScore", {"rouge_keys": ("rouge2", "rougeL")}, translations),
    ("SacreBLEUScore", {}, translations),
    ("SQuAD", {}, answers),
    ("TranslationEditRate", {}, translations),
    ("WordErrorRate", {}, sentences),
    ("WordInfoLost", {}, sentences),
    ("WordInfoPreserved", {}, sentences),
]
# These give another value if they see each sample alone.
LOOK_AT_THE_BATCH = [
    ("GeneralizedDiceScore", indices, masks),
    ("MultiScaleStructuralSimilarityIndexMeasure", scales, pictures),
    ("PeakSignalNoiseRatioWithBlockedEffect", in_range, uneven(1, 16, 16)),
    ("StructuralSimilarityIndexMeasure", {}, uneven(3, 16, 16)),
]
REPLAYED = [
    *LOOK_AT_THE_BATCH,
    ("AdjustedRandScore", {}, labels()),
    ("BinaryFairness", {"num_groups": 2}, groups),
    ("CalinskiHarabaszScore", {}, points),
    ("ContinuousRankedProbabilityScore", {}, lambda rng: {**signals(4)(rng), "target": signals()(rng)["target"]}),
    ("ErrorRelativeGlobalDimensionlessSynthesis", {}, pictures),
    ("KendallRankCorrCoef", {"t_test": True}, signals()),
    ("MultilabelRankingLoss", {"num_labels": 4}, rankings),
    ("RetrievalFallOut", {"top_k": 2}, queries),
    ("SpectralAngleMapper", {"reduction": "none"}, pictures),
]


def made(case):
    """The generated class with its arguments filled in, the stock one likewise, and the inputs.

    A class that has become native keeps its generated one, for old pickles and to prove the table.
    """
    import exactmetrics as em
    from exactmetrics.core.compat.twins import stock_class
    from exactmetrics.wrappers._shared.generated import exact_class

    name, arguments, data = case
    cls = exact_class(stock_class(getattr(em, name)))
    return (
        lambda **more: cls(**arguments, **more),
        lambda: cls._stock_class(**arguments),
        data(np.random.default_rng(0)),
    )

"""Exact on stock metrics of every domain: their value for the whole dataset, with the same bits for any split."""

import numpy as np
import pytest
import torchmetrics as tm
from torchmetrics import audio, clustering, detection, image, nominal, segmentation, text

import exactmetrics as em
from tests.helpers import alone, assert_close, bits, feed
from tests.wrappers.stock import (
    answers,
    labels,
    panoptic,
    pictures,
    points,
    queries,
    sentences,
    signals,
    sounds,
    translations,
)

best_order = audio.PermutationInvariantTraining

STOCK = {
    "WordErrorRate": (text.WordErrorRate, sentences),
    "CharErrorRate": (text.CharErrorRate, sentences),
    "WordInfoLost": (text.WordInfoLost, sentences),
    "EditDistance": (lambda: text.EditDistance(reduction="none"), sentences),
    "BLEUScore": (text.BLEUScore, translations),
    "SacreBLEUScore": (text.SacreBLEUScore, translations),
    "CHRFScore": (lambda: text.CHRFScore(n_char_order=2, n_word_order=1), translations),
    "SQuAD": (text.SQuAD, answers),
    "PeakSignalNoiseRatio": (lambda: image.PeakSignalNoiseRatio(1.0), pictures),
    "StructuralSimilarityIndexMeasure": (image.StructuralSimilarityIndexMeasure, pictures),
    "UniversalImageQualityIndex": (image.UniversalImageQualityIndex, pictures),
    "SpectralAngleMapper": (image.SpectralAngleMapper, pictures),
    "TotalVariation": (image.TotalVariation, lambda rng: {"img": pictures(rng)["preds"]}),
    "DiceScore": (lambda: segmentation.DiceScore(3, average="macro", input_format="index"), labels(6, 6)),
    "SignalNoiseRatio": (audio.SignalNoiseRatio, sounds),
    "ScaleInvariantSignalDistortionRatio": (audio.ScaleInvariantSignalDistortionRatio, sounds),
    "PermutationInvariantTraining": (lambda: best_order(tm.functional.audio.signal_noise_ratio), sounds),
    "AdjustedRandScore": (clustering.AdjustedRandScore, labels()),
    "NormalizedMutualInfoScore": (clustering.NormalizedMutualInfoScore, labels()),
    "CalinskiHarabaszScore": (clustering.CalinskiHarabaszScore, points),
    "PanopticQuality": (lambda: detection.PanopticQuality({0}, {1}), panoptic),
    "TheilsU": (lambda: nominal.TheilsU(3), labels()),
    "KendallRankCorrCoef": (lambda: tm.KendallRankCorrCoef(t_test=True), signals()),
    "ConcordanceCorrCoef": (tm.ConcordanceCorrCoef, signals()),
    "RetrievalFallOut": (lambda: tm.retrieval.RetrievalFallOut(top_k=2), queries),
    "MetricCollection": (lambda: tm.MetricCollection([tm.LogCoshError(), tm.MeanSquaredLogError()]), signals()),
}
every_metric = pytest.mark.parametrize("name", STOCK)


def case(name):
    make, data = STOCK[name]
    return make, data(np.random.default_rng(0))


@every_metric
def test_the_stock_value_with_the_same_bits_for_any_split(name):
    make, inputs = case(name)
    assert_close(alone(em.Exact(make()), inputs), alone(make(), inputs), 1e-6)
    em.testing.assert_rank_invariant(lambda: em.Exact(make()), **inputs)


def in_three_processes(rank):
    ways = ["tracked", "indexed"]
    return [
        bits(feed(em.Exact(make()), inputs, rank, 3, ways[number % 2], batch_size=3).compute())
        for number, (make, inputs) in enumerate(map(case, STOCK))
    ]


def test_in_real_processes_where_the_metric_would_sync_by_itself(pool):
    expected = [bits(alone(em.Exact(make()), inputs)) for make, inputs in map(case, STOCK)]
    assert pool.run(3, in_three_processes) == [expected] * 3


# The first of these keeps its rows' order, and the second takes its data range from each batch.
@pytest.mark.parametrize("name", sorted(STOCK.keys() - {"EditDistance", "StructuralSimilarityIndexMeasure"}))
def test_without_replay_the_right_samples_count(name):
    make, inputs = case(name)
    results = em.testing.simulate(
        3, lambda rank: feed(em.Exact(make(), False), inputs, rank, 3, batch_size=3).compute()
    )
    assert_close(results[0], alone(make(), inputs), 1e-5)
    assert bits(results) == [bits(results[0])] * 3

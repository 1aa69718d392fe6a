"""`em.compare(..., by=)` against each slice compared alone, and its macro mean against references."""

import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
import scipy.stats
import torch
from matplotlib import pyplot

import exactmetrics as em
from tests.analysis.samples import classified, fed, scored
from tests.analysis.test_intervals import placements
from tests.analysis.test_retrieval import EMBEDDINGS, LABELS
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = np.arange(400)
TASKS = np.random.default_rng(0).choice(["code", "maths", "trivia"], 400, p=[0.2, 0.3, 0.5])
ROWS = {task: np.flatnonzero(task == TASKS) for task in ["code", "maths", "trivia"]}
OLD, NEW = scored(seed=0, decimals=2), scored(seed=1, lead=1.5, decimals=2)


def models(make, *batches, **columns):
    """The old and the new model, each fed the rows of each batch."""
    found = make(), make()
    for metric, (preds, target) in zip(found, (OLD, NEW), strict=True):
        for rows in batches or [IDS]:
            keywords = {name: column[rows] for name, column in {"index": IDS, **columns}.items()}
            metric.update(preds[rows], target[rows], slices={"task": TASKS[rows], "odd": IDS[rows] % 2}, **keywords)
    return found


def unadjusted(comparison):
    return dataclasses.replace(comparison, p_value=comparison.unadjusted_p_value)


@pytest.mark.parametrize(
    ("make", "columns", "method"),
    [
        (em.BinaryAccuracy, {}, "wilson"),
        (em.BinaryAUROC, {}, "delong"),
        (em.BinaryPrecision, {}, "bootstrap"),
        (em.MeanSquaredError, {"sample_weight": IDS % 4 / 3}, "bootstrap"),
        (em.BinaryAUROC, {"cluster": IDS // 3}, "bootstrap"),
    ],
)
def test_a_slice_is_compared_as_if_alone_on_any_split(make, columns, method):
    old, new = models(make, **columns)
    found = em.compare(old, new, by="task", replicates=120)
    assert list(found) == list(ROWS) and found.macro.method == method
    for task, rows in ROWS.items():
        assert unadjusted(found[task]) == em.compare(*models(make, rows, **columns), replicates=120)
    assert (found.macro.baseline, found.macro.candidate) == (
        em.by_slice(old, "task").macro,
        em.by_slice(new, "task").macro,
    )

    def evaluate(rank):  # no rank has every task, and the models are split in different ways
        shards = np.array_split(np.argsort(TASKS)[::-1].copy(), 3)
        old = models(make, *np.array_split(shards[rank], 2), **columns)[0]
        new = models(make, shards[rank - 1], **columns)[1]
        return em.compare(old, new, by="task", replicates=120).to_dict()

    assert em.testing.simulate(3, evaluate) == [found.to_dict()] * 3


def test_names_cross_and_holms_correction_counts_the_slices():
    found = em.compare(*models(em.BinaryAUROC), by=["task", "odd"])
    assert list(found) == [(task, odd) for task in ROWS for odd in (0, 1)] and found.names == ("task", "odd")
    least = 0.0
    for place, each in enumerate(sorted(found.values(), key=lambda each: each.unadjusted_p_value)):
        least = max(least, min(1, (6 - place) * each.unadjusted_p_value.item()))
        assert each.p_value == least
    assert found.macro.p_value == found.macro.unadjusted_p_value
    with pytest.warns(UserWarning, match="3 slices leaves no p-value below"):
        em.compare(*models(em.MeanSquaredError), by="task", replicates=20)


def test_the_macro_mean_of_proportions_has_a_weighted_mcnemar_test():
    old, new = (((scores > 0.5) == target).double().numpy() for scores, target in (OLD, NEW))
    gains = np.concatenate([(new - old)[rows] / len(rows) / 3 for rows in ROWS.values()])
    found = em.compare(*models(em.BinaryAccuracy), by="task").macro
    p_value = 2 * scipy.stats.norm.sf(abs(gains.sum()) / np.linalg.norm(gains))
    assert_close((found.difference, found.p_value), (gains.sum(), p_value))
    stderr = math.hypot(*(scipy.stats.sem((new - old)[rows]) for rows in ROWS.values())) / 3
    expected = scipy.stats.norm.interval(0.95, gains.sum(), stderr)
    assert [found.low.item(), found.high.item()] == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("other", [0, 1])
def test_proportions_on_slices_of_one_size_are_pooled(other):
    pair = models(em.BinaryAccuracy)[0], models(em.BinaryAccuracy)[other]
    found, pooled = em.compare(*pair, by="odd").macro, em.compare(*pair)
    assert_close((found.low, found.high, found.p_value), (pooled.low, pooled.high, pooled.p_value))


def test_the_macro_mean_of_aurocs_adds_delongs_variances():
    differences, variance = [], 0.0
    for rows in ROWS.values():
        old, new = (placements(scores[rows], target[rows]) for scores, target in (OLD, NEW))
        differences.append(new[0].mean() - old[0].mean())
        variance += sum(scipy.stats.sem(b - a) ** 2 for a, b in zip(old, new, strict=True))
    difference, stderr = np.mean(differences), math.sqrt(variance) / 3
    found = em.compare(*models(em.BinaryAUROC), by="task").macro
    assert_close((found.low, found.high), scipy.stats.norm.interval(0.95, difference, stderr))
    assert_close(found.p_value, 2 * scipy.stats.norm.sf(abs(difference) / stderr))


def test_the_macro_means_bootstrap_agrees_with_scipys():
    gains = ((NEW[0] - NEW[1]).abs() - (OLD[0] - OLD[1]).abs()).numpy()
    expected = scipy.stats.bootstrap(
        [gains[rows] for rows in ROWS.values()],
        lambda *tasks, axis: np.mean([task.mean(axis) for task in tasks], 0),
        method="percentile",
        random_state=0,
    )
    found = em.compare(*models(em.MeanAbsoluteError), by="task").macro
    assert [found.low.item(), found.high.item()] == pytest.approx(expected.confidence_interval, abs=0.004)


def test_retrieval_slices_select_queries():
    hard, spaces = torch.arange(240) % 3 == 0, (EMBEDDINGS[:, :3], EMBEDDINGS)

    def pair(rows=slice(None), **keywords):
        columns = {"cluster": LABELS[rows], "index": torch.arange(240)[rows], "slices": {"hard": hard[rows]}}
        return [
            fed(em.RetrievalMetrics(["recall@1", "map"]), each[rows], LABELS[rows], **columns, **keywords)
            for each in spaces
        ]

    found = em.compare(*pair(), by="hard", replicates=80)
    alone = em.compare(*pair(is_query=hard, is_gallery=True), replicates=80)
    assert {name: unadjusted(each[True]) for name, each in found.items()} == alone
    for split in em.testing.simulate(2, lambda rank: em.compare(*pair(slice(rank, None, 2)), by="hard", replicates=80)):
        assert split == found and split["map"].macro == found["map"].macro


def test_collections_and_values_for_each_class():
    def collection(seed):
        members = {"recall": em.MulticlassRecall(5, average=None), "accuracy": em.MulticlassAccuracy(5)}
        return fed(em.MetricCollection(members), *classified(seed=seed), slices={"odd": IDS % 2})

    old, new = collection(0), collection(1)
    found = em.compare(old, new, by="odd", replicates=80)
    assert found.keys() == {"recall", "accuracy"}
    assert torch.equal(found["recall"].macro.candidate, em.by_slice(new)["recall"].macro)
    assert len(repr(found["recall"]).splitlines()) == 2 + 3 * 5


def test_the_macro_mean_leaves_out_a_slice_that_is_undefined_for_either_model():
    preds = torch.where(torch.from_numpy(TASKS == "code"), 0, NEW[0])
    old, new = (fed(em.BinaryPrecision(), each, NEW[1], slices={"task": TASKS}) for each in (OLD[0], preds))
    with pytest.warns(UserWarning, match="in the slice 'code'"):
        found = em.compare(old, new, by="task", replicates=120)
    assert found.macro.baseline == (found["maths"].baseline + found["trivia"].baseline) / 2
    assert found.macro.low < found.macro.difference < found.macro.high and "left out: code" in repr(found)


def test_a_nan_among_the_samples_is_not_left_out():
    losses = OLD[0], torch.where(torch.arange(400) == ROWS["code"][0], torch.nan, NEW[0])
    pair = (fed(em.MeanSquaredError(), each, NEW[1], slices={"task": TASKS}) for each in losses)
    found = em.compare(*pair, by="task", replicates=120)
    assert found.macro.difference.isnan() and found.macro.p_value.isnan() and found["maths"].p_value.isfinite()
    assert "left out" not in repr(found)


def test_no_samples_give_no_slices():
    with pytest.warns(UserWarning, match="no sample has arrived"):
        found = em.compare(em.BinaryAccuracy(), em.BinaryAccuracy(), by="task")
    assert not found and found.macro.p_value.isnan() and "macro mean" in repr(found)


def test_it_prints_plots_and_is_stored():
    found = em.compare(*models(em.BinaryAccuracy), by="task")
    header, *rows, _ = repr(found).splitlines()
    assert header.split()[:4] == ["task", "baseline", "candidate", "difference"]
    code = found["code"]
    assert rows[0].split()[:4] == ["code", f"{code.baseline:.4f}", f"{code.candidate:.4f}", f"{code.difference:+.4f}"]
    stored = json.loads(json.dumps(found.to_dict()))
    assert stored["slices"][0] == {"key": "code", **code.to_dict()} and stored["macro"] == found.macro.to_dict()
    assert pickle.loads(pickle.dumps(found)).to_dict() == stored
    figure, ax = found.plot()
    assert [label.get_text() for label in ax.get_yticklabels()] == [*ROWS, "macro mean"]
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("slices", "message"),
    [
        ({"task": TASKS[::-1].copy()}, "their slices differ"),
        ({"task": np.char.upper(TASKS)}, "their slices differ"),
        ({"topic": TASKS}, "no slices named 'task'"),
    ],
)
def test_models_whose_slices_differ_are_refused(slices, message):
    with pytest.raises(em.InputError, match=message):
        em.compare(models(em.BinaryAccuracy)[0], fed(em.BinaryAccuracy(), *NEW, index=IDS, slices=slices), by="task")


def test_by_takes_names_and_two_models():
    old, new = models(em.BinaryAccuracy)
    for by in [], 3, ["task", None]:
        with pytest.raises(em.InputError, match="a name from slices="):
            em.compare(old, new, by=by)
    for several in ({"old": old, "new": new},), (old, {"new": new}):
        with pytest.raises(em.InputError, match="two models with by="):
            em.compare(*several, by="task")

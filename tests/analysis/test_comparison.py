"""`em.compare` against the tests that it stands for, and what it refuses."""

import dataclasses
import json
import math

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
import torchmetrics

import exactmetrics as em
from tests.analysis.samples import classified, fed, scored
from tests.analysis.test_intervals import placements
from tests.helpers import assert_close, feed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def model(make, seed=0, lead=1.0, **keywords):
    return fed(make(keep_samples=True), *scored(seed=seed, lead=lead, decimals=2), **keywords)


def test_delongs_paired_test():
    old, new = (placements(*scored(seed=seed, lead=lead, decimals=2)) for seed, lead in [(0, 1.0), (1, 1.3)])
    covariance = sum(np.cov(a, b) / len(a) for a, b in zip(old, new, strict=True))
    difference, stderr = new[0].mean() - old[0].mean(), math.sqrt([1, -1] @ covariance @ [1, -1])
    found = em.compare(model(em.BinaryAUROC), model(em.BinaryAUROC, 1, 1.3))
    assert found.method == "delong"
    assert_close((found.difference, found.stderr), (difference, stderr))
    assert_close((found.low, found.high), scipy.stats.norm.interval(0.95, difference, stderr))
    assert_close(found.p_value, 2 * scipy.stats.norm.sf(abs(difference) / stderr))


@pytest.mark.parametrize(("wins", "losses", "n"), [(12, 3, 100), (0, 6, 40), (7, 7, 14)])
def test_mcnemars_test_and_the_score_interval(wins, losses, n):
    same = [1] * (n - wins - losses)
    old, new = ([right] * wins + [1 - right] * losses + same for right in (0, 1))
    found = em.compare(*(fed(em.BinaryAccuracy(), preds, [1] * n, index=range(n)) for preds in (old, new)))
    assert_close((found.difference, found.p_value), ((wins - losses) / n, scipy.stats.chisquare([wins, losses]).pvalue))
    for bound in found.low.item(), found.high.item():  # at a bound, the score statistic is 1.96

        def unlikelihood(q, bound=bound):
            return -scipy.special.xlogy([wins, losses, len(same)], [q + bound, q, 1 - 2 * q - bound]).sum()

        allowed = max(0, -bound), (1 - bound) / 2
        q = scipy.optimize.minimize_scalar(unlikelihood, bounds=allowed, options={"xatol": 1e-12}).x
        assert abs(wins - losses - n * bound) / math.sqrt(n * (2 * q + bound - bound**2)) == pytest.approx(
            1.959964, 1e-5
        )


def test_the_bootstrap_is_paired():
    rng = np.random.default_rng(0)
    losses = rng.normal(0, 10, 500)
    better = losses + rng.normal(-0.08, 1, 500)
    found = em.compare(*(fed(em.MeanMetric(keep_samples=True), each) for each in (losses, better)), replicates=4000)
    test = scipy.stats.ttest_rel(better, losses)
    assert found.p_value.item() == pytest.approx(test.pvalue, abs=0.015)
    assert [found.low.item(), found.high.item()] == pytest.approx(test.confidence_interval(), abs=0.008)


def test_two_precisions_are_of_different_samples():
    models = model(em.BinaryPrecision), model(em.BinaryPrecision, 1)
    assert em.compare(*models, replicates=10).method == "bootstrap"
    with pytest.raises(em.InputError, match="different ones"):
        em.compare(*models, method="wilson")


@pytest.mark.parametrize("make", [em.BinaryAccuracy, em.BinaryAUROC, em.BinaryF1Score])
def test_a_snapshot_of_another_split_can_be_either_side(make):
    inputs = [dict(zip(("preds", "target"), scored(seed=seed), strict=True)) for seed in (0, 1)]
    stored = em.testing.simulate(
        3, lambda rank: feed(make(keep_samples=True), inputs[0], rank, 3, batch_size=50).snapshot()
    )[0]
    old, new = (fed(make(keep_samples=True), **each) for each in inputs)

    def evaluate(rank):
        restored, live = make(), feed(make(), inputs[1], rank, 2, "indexed", batch_size=50)
        restored.restore(stored)
        return em.compare(restored, live, replicates=30), em.compare(live, restored, replicates=30)

    assert (
        em.testing.simulate(2, evaluate)
        == [(em.compare(old, new, replicates=30), em.compare(new, old, replicates=30))] * 2
    )


@pytest.mark.parametrize("make", [em.BinaryAccuracy, em.BinaryAUROC])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index": range(1, 401)}, "sample ids differ"),
        ({"target": scored()[1].roll(1)}, "targets differ"),
        ({"sample_weight": 2}, "weights differ"),
        ({"cluster": range(400)}, "clusters differ"),
    ],
)
def test_different_data_is_refused(make, change, message):
    inputs = dict(zip(("preds", "target"), scored(), strict=True))
    with pytest.raises(em.InputError, match=message):
        em.compare(fed(make(keep_samples=True), **inputs), fed(make(keep_samples=True), **{**inputs, **change}))


@pytest.mark.parametrize(
    "make",
    [em.BinaryAUROC, em.SpearmanCorrCoef, lambda: em.Exact(torchmetrics.MeanSquaredError()), lambda: em.RecallAtK(1)],
)
def test_metrics_that_keep_their_rows_need_no_keep_samples(make):
    preds, target = scored(60)
    preds = preds[:, None] if isinstance(make(), em.RecallAtK) else preds
    assert (
        em.compare(fed(make(), preds, target), fed(make(), preds, target, index=range(60)), replicates=5).p_value == 1
    )
    with pytest.raises(em.InputError, match="targets differ"):
        em.compare(fed(make(), preds, target), fed(make(), preds, target.roll(1)))


def test_different_metrics_and_bad_calls_are_refused():
    plain = model(em.BinaryAccuracy)
    for arguments, message in [
        ((plain, em.BinaryAccuracy(threshold=0.3)), "threshold=0.5 and candidate has threshold=0.3"),
        ((plain, em.BinaryRecall()), "a BinaryAccuracy and candidate a BinaryRecall"),
        ((plain, em.BinaryAccuracy()), "candidate has none"),
        ((plain, em.BinaryAccuracy(sync_on_compute=False)), "sync in different ways"),
        ((plain, torchmetrics.MetricCollection(plain)), "the same metrics for every model"),
        ((plain,), "takes two metrics"),
        (({"only": plain},), "from 2 to 100 models"),
        ((plain, {"baseline": plain}), "is taken"),
    ]:
        with pytest.raises(em.InputError, match=message):
            em.compare(*arguments)


def test_several_models_have_holms_correction():
    models = {
        name: model(em.BinaryAUROC, seed, lead)
        for seed, (name, lead) in enumerate({"s": 1, "m": 1.2, "l": 1.4}.items())
    }
    found = em.compare(models)
    assert list(found) == [("s", "m"), ("s", "l"), ("m", "l")]
    raw = {pair: em.compare(models[pair[0]], models[pair[1]]).p_value.item() for pair in found}
    adjusted = 0
    for factor, pair in zip((3, 2, 1), sorted(raw, key=raw.get), strict=True):
        adjusted = min(1, max(adjusted, factor * raw[pair]))
        assert (found[pair].p_value, found[pair].unadjusted_p_value) == (adjusted, raw[pair])
    assert found.estimates["m"] == em.interval(models["m"])
    against = em.compare(models.pop("s"), models)
    assert list(against) == ["m", "l"]
    assert min(each.p_value for each in against.values()) == 2 * min(raw["s", "m"], raw["s", "l"])
    assert len(json.loads(json.dumps(found.to_dict()))["comparisons"]) == 3
    lines = str(found).splitlines()
    assert lines[0].split() == ["model", "BinaryAUROC", "95%", "interval"] and lines[5].endswith("p (Holm)")
    assert lines[6].split()[:4] == ["m", "-", "s", f"{found['s', 'm'].difference:+.4f}"]


@pytest.mark.parametrize("prefixes", [("val/", "val/"), ("old/", "new/")])
def test_collections_are_compared_member_by_member(prefixes):
    members = torchmetrics.MetricCollection(
        {"f1": em.MulticlassF1Score(5, average=None), "auroc": em.MulticlassAUROC(5)}
    )
    old, new = (
        fed(members.clone(prefix), *classified(seed=seed), index=range(400)) for seed, prefix in enumerate(prefixes)
    )
    found, prefix = em.compare(old, new, replicates=10), "val/" * (prefixes[0] == prefixes[1])
    alone = {prefix + name: em.compare(old[name], new[name], replicates=10) for name in ("auroc", "f1")}
    assert found == {key: dataclasses.replace(each, name=key) for key, each in alone.items()}
    assert found[prefix + "f1"].p_value.shape == (5,)


def test_too_few_replicates_for_holms_correction_warn():
    models = {n: fed(em.MeanMetric(keep_samples=True), torch.arange(40) + n) for n in range(3)}
    with pytest.warns(UserWarning, match=r"no p-value below 0.05.*replicates=600"):
        em.compare(models, replicates=100)
    assert all(each.p_value < 0.05 for each in em.compare(models, replicates=600).values())


def test_tracked_rows_that_nothing_pairs_warn():
    def evaluate():
        metric = em.MeanMetric(keep_samples=True)
        for batch in em.track(torch.utils.data.DataLoader(range(40), 8, shuffle=True), metric, trim=True):
            for loss in batch:
                metric.update(loss)
        return metric

    with pytest.warns(em.InexactWarning, match="neither ids nor targets"):
        em.compare(evaluate(), evaluate(), replicates=5)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_model_that_has_diverged_is_not_called_better(bad):
    preds, target = scored(lead=3)
    preds[0] = bad
    diverged = fed(em.MeanSquaredError(), preds, target, slices={"site": torch.arange(400) % 3})
    found = em.compare(model(em.MeanSquaredError), diverged, replicates=50)
    assert found.low.isnan() and found.high.isnan() and found.p_value.isnan()
    sites = em.by_slice(diverged, interval=True, replicates=50)
    assert sites.worst_key == 0 and not sites.macro.value.isfinite() and sites.macro.high.isnan()
    assert sites[1].high.isfinite()


def test_a_standard_error_of_zero_is_no_certainty():
    perfect, constant = (fed(em.BinaryAUROC(), preds, [0, 0, 1, 1]) for preds in ([0.1, 0.2, 0.8, 0.9], [0.5] * 4))
    with pytest.warns(UserWarning, match="standard error is 0"):
        assert em.compare(constant, perfect).p_value.isnan()
    with pytest.warns(UserWarning, match="standard error is 0"):
        em.interval(perfect)
    assert em.compare(perfect, perfect).p_value == 1


def test_two_dicts_of_metrics_are_two_models():
    slices = {"half": torch.arange(len(scored()[1])) % 2}
    old, new = (
        {"acc": model(em.BinaryAccuracy, seed, slices=slices), "auc": model(em.BinaryAUROC, seed, slices=slices)}
        for seed in (0, 1)
    )
    whole, tables = em.compare(old, new), em.compare(old, new, by="half")
    for name in old:  # the results differ only in their names
        assert str(whole[name]) == str(em.compare(old[name], new[name]))
        assert str(tables[name][1]) == str(em.compare(old[name], new[name], by="half")[1])
    assert str(tables) == f"acc:\n{tables['acc']}\n\nauc:\n{tables['auc']}"
    with pytest.raises(em.InputError, match="the same metrics for every model"):
        em.compare(old, {"acc": new["acc"]})
    with pytest.raises(em.InputError, match="takes two metrics"):
        em.compare(old, new["acc"])

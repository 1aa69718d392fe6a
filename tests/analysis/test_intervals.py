"""`em.interval` against formulas and SciPy, and what it refuses or warns of."""

import json
import math
import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.stats
import torch
import torchmetrics
from sklearn import metrics
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from exactmetrics.analysis import draws, labels
from exactmetrics.distributed.simulation import _ThreadTransport
from tests.analysis.samples import classified, fed, scored
from tests.helpers import assert_close, bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def bounds(estimate):
    return estimate.low, estimate.high


def test_draws_are_poisson_and_independent():
    counts = np.hstack([draws.counts(labels.hashed(torch.arange(4000)), 0, range(n, n + 64)) for n in (0, 64)])
    observed = np.bincount(counts.ravel().clip(max=6))
    expected = np.append(scipy.stats.poisson.pmf(range(6), 1), scipy.stats.poisson.sf(5, 1))
    assert scipy.stats.chisquare(observed, expected * counts.size).pvalue > 0.001
    assert abs(np.corrcoef(counts.T) - np.eye(128)).max() < 5 / math.sqrt(4000)
    assert abs(np.corrcoef(counts[:-1].ravel(), counts[1:].ravel())[0, 1]) < 4 / math.sqrt(counts.size)


def test_the_draws_never_change():
    keys = np.concatenate([labels.hashed(ids) for ids in (torch.tensor([0, -7]), ["a.png"], [("a", 1)], [2**64 - 7])])
    assert draws.counts(keys, 1, range(70, 78)).tolist() == [
        [1, 1, 2, 0, 2, 1, 1, 2],
        [2, 0, 0, 3, 1, 0, 1, 3],
        [2, 1, 2, 1, 4, 2, 2, 0],
        [0, 0, 1, 0, 0, 1, 2, 1],
        [2, 0, 0, 3, 1, 0, 1, 3],
    ]


@pytest.mark.parametrize(("hits", "n"), [(81, 263), (0, 20), (20, 20), (1, 29)])
@pytest.mark.parametrize("level", [0.95, 0.8])
def test_wilson(hits, n, level):
    found = em.interval(fed(em.BinaryAccuracy(keep_samples=True), [1] * hits + [0] * (n - hits), [1] * n), level)
    assert_close(bounds(found), scipy.stats.binomtest(hits, n).proportion_ci(level, "wilson"))
    assert_close(found.stderr, math.sqrt(hits / n * (1 - hits / n) / n))
    assert (found.method, found.samples, found.clusters) == ("wilson", n, None)


@pytest.mark.parametrize("classes", [5, 40])
def test_wilson_counts_only_the_samples_of_the_proportion(classes):
    preds, target = classified(classes=classes)
    hits = preds.argmax(1) == target
    accuracy = fed(em.MulticlassAccuracy(classes, average="micro", ignore_index=0), preds, target, index=range(400))
    test = scipy.stats.binomtest(int(hits[target > 0].sum()), int((target > 0).sum()))
    assert_close(bounds(em.interval(accuracy)), test.proportion_ci(method="wilson"))
    preds, target = scored()
    test = scipy.stats.binomtest(int(target[preds > 0.5].sum()), int((preds > 0.5).sum()))
    assert_close(
        bounds(em.interval(fed(em.BinaryPrecision(keep_samples=True), preds, target))),
        test.proportion_ci(method="wilson"),
    )


def placements(preds, target):
    """DeLong's two components, from all pairs."""
    wins = (np.sign(preds[target == 1].numpy()[:, None] - preds[target == 0].numpy()) + 1) / 2
    return wins.mean(1), wins.mean(0)


@pytest.mark.parametrize("decimals", [1, 9])
def test_delong(decimals):
    preds, target = scored(decimals=decimals)
    stderr = math.sqrt(sum(side.var(ddof=1) / len(side) for side in placements(preds, target)))
    area = metrics.roc_auc_score(target, preds)
    found = em.interval(fed(em.BinaryAUROC(), preds, target))
    assert found.method == "delong"
    assert_close(
        (found.value, found.stderr, *bounds(found)), (area, stderr, *scipy.stats.norm.interval(0.95, area, stderr))
    )


def macro_f1(preds, target):
    matrix = np.bincount(5 * target + preds, minlength=25).reshape(5, 5)
    return np.mean(2 * matrix.diagonal() / (matrix.sum(0) + matrix.sum(1)))


def auroc(preds, target):
    return (scipy.stats.rankdata(preds)[target == 1].mean() - (target.sum() + 1) / 2) / (1 - target).sum()


@pytest.mark.parametrize(
    ("make", "data", "statistic"),
    [
        (partial(em.MulticlassF1Score, 5), (classified()[0].argmax(1), classified()[1]), macro_f1),
        (em.BinaryAUROC, scored(), auroc),
        (em.MeanSquaredError, scored(), lambda preds, target: np.mean((preds - target) ** 2)),
    ],
)
def test_the_bootstrap_is_scipys_within_monte_carlo_error(make, data, statistic):
    found = em.interval(fed(make(keep_samples=True), *data), method="bootstrap", replicates=2000)
    arrays = [each.numpy() for each in data]
    theirs = scipy.stats.bootstrap(
        arrays, statistic, paired=True, n_resamples=2000, method="percentile", random_state=0
    )
    # Two runs of 2,000 differ by 2.2% in the standard error, and by 0.085 of it in a bound.
    assert found.stderr.item() == pytest.approx(theirs.standard_error, rel=0.08)
    assert list(map(float, bounds(found))) == pytest.approx(theirs.confidence_interval, abs=0.3 * theirs.standard_error)


def test_clusters_owners_and_views_are_drawn_whole():
    values = torch.randn(50, generator=torch.Generator().manual_seed(0))
    expected = em.interval(fed(em.MeanMetric(keep_samples=True), values))
    copies, patient = values.repeat(8), torch.arange(50).repeat(8)
    by_views = em.MeanMetric()
    for view in range(8):
        by_views.update(values, index=range(50), part=view)
    clustered, owned = (
        fed(em.MeanMetric(), copies, cluster=patient),
        fed(em.MeanMetric(keep_samples=True), copies, owner=patient),
    )
    for metric in clustered, owned, by_views:
        assert bounds(em.interval(metric)) == bounds(expected)
    assert (em.interval(clustered).samples, em.interval(clustered).clusters, em.interval(owned).samples) == (
        400,
        50,
        50,
    )
    assert em.interval(fed(em.MeanMetric(keep_samples=True), copies)).stderr < expected.stderr / 2.5


@pytest.mark.parametrize(
    ("make", "keywords", "reason"),
    [
        (em.BinaryAccuracy, {"sample_weight": 2}, "neither weights nor clusters"),
        (em.BinaryAUROC, {"cluster": range(400)}, "neither weights nor clusters"),
        (em.BinaryAccuracy, {"owner": torch.arange(400) // 2}, "several rows"),
        (em.BinaryAccuracy, {"shape": (100, 4)}, "several tokens"),
        (em.BinaryAUROC, {"shape": (100, 4)}, "several scores"),
        (partial(em.BinaryAUROC, max_fpr=0.5), {}, "it is for a binary AUROC without"),
        (em.BinaryF1Score, {}, "it is for a plain proportion"),
    ],
)
def test_formulas_are_used_only_where_they_hold(make, keywords, reason):
    data = (each.reshape(keywords.get("shape", -1)) for each in scored())
    metric = fed(make(keep_samples=True), *data, **{name: x for name, x in keywords.items() if name != "shape"})
    assert em.interval(metric, replicates=10).method == "bootstrap"
    with pytest.raises(em.InputError, match=reason):
        em.interval(metric, method="delong" if isinstance(metric, em.BinaryAUROC) else "wilson")


@pytest.mark.filterwarnings("ignore:Metric .* will save all")
@pytest.mark.parametrize(
    "make",
    [
        em.BinaryAUROC,
        em.BinaryAveragePrecision,
        em.BinaryRecall,
        partial(em.Exact, torchmetrics.AUROC("binary")),
        partial(em.EpochMetric, metrics.roc_auc_score),
    ],
)
def test_an_undefined_replicate_is_counted_and_is_never_zero(make):
    target = torch.arange(40) >= 38
    metric = fed(make(), torch.linspace(0, 1, 40), target.long(), index=range(40))
    counts = np.hstack([draws.counts(labels.hashed(torch.arange(38, 40)), 0, range(n, n + 64)) for n in (0, 64)])
    lacking = int((counts.sum(0) == 0).sum())
    with pytest.warns(UserWarning, match=f"undefined in {lacking} of 128 replicates"):
        found = em.interval(metric, method="bootstrap", replicates=128)
    assert (found.undefined, found.low, found.high) == (lacking, pytest.approx(1), pytest.approx(1))
    assert f"undefined in {lacking} of 128" in str(found)


def test_an_average_of_areas_takes_no_zero_from_a_class_that_was_not_drawn():
    target = torch.cat([torch.arange(60) % 2, torch.tensor([2])])
    preds = torch.nn.functional.one_hot(target).double()
    with pytest.warns(UserWarning, match="skip_absent=True"):
        assert em.interval(fed(em.MulticlassAUROC(3), preds, target), replicates=50).low == 1
    found = em.interval(fed(em.MulticlassAUROC(3, skip_absent=True), preds, target), replicates=50)
    assert (found.low, found.undefined) == (1, 0)


def test_a_shift_by_resampling_warns_and_the_basic_method_corrects_it():
    target = torch.arange(1500) % 300
    preds = torch.where(torch.arange(1500) % 7 < 5, target, torch.arange(1500) * 11 % 300)
    metric = fed(em.MulticlassF1Score(300, keep_samples=True), preds, target)
    with pytest.warns(UserWarning, match=r'resampling shifts the value .* method="basic"'):
        shifted = em.interval(metric, replicates=200)
    basic = em.interval(metric, method="basic", replicates=200)
    assert_close(bounds(basic), (2 * shifted.value - shifted.high, 2 * shifted.value - shifted.low))
    assert (basic.method, basic.replicates) == ("basic", 200)


def test_flattened_samples_are_not_taken_for_independent_in_silence():
    preds, target = (each.view(40, 10) for each in scored())

    def evaluate(**keywords):
        metric = em.BinaryAccuracy(keep_samples=True)
        for rows in em.track(DataLoader(range(40), 8), metric):
            given = {"owner": torch.arange(80) // 10, "cluster": rows.repeat_interleave(10)}
            metric.update(preds[rows].ravel(), target[rows].ravel(), **{name: given[name] for name in keywords})
        return metric

    with pytest.warns(UserWarning, match="held 40 samples, but 400 rows came"):
        em.interval(evaluate())
    with pytest.warns(em.InexactWarning, match="only numbers them as they came"):
        em.per_sample(evaluate())
    expected = bounds(em.interval(fed(em.BinaryAccuracy(keep_samples=True), preds, target), replicates=30))
    for keyword in "owner", "cluster":
        assert bounds(em.interval(evaluate(**{keyword: True}), replicates=30)) == expected


def test_few_clusters_warn_and_one_has_no_bounds():
    with pytest.warns(UserWarning, match="only 8 clusters"):
        em.interval(fed(em.BinaryAccuracy(), *scored(), cluster=torch.arange(400) % 8), replicates=20)
    with pytest.warns(UserWarning):
        assert em.interval(fed(em.BinaryAccuracy(), *scored(), cluster="one"), replicates=20).low.isnan()


@pytest.mark.parametrize("weights", [None, torch.linspace(0, 1, 400)])
@pytest.mark.parametrize(("classes", "average"), [(5, "macro"), (5, None), (150, "weighted"), (150, "micro")])
def test_replicates_that_are_finished_together_have_the_bits_of_single_ones(classes, average, weights):
    class OneByOne(em.MulticlassJaccardIndex):
        def finish(self, data):
            return super().finish(data)

    together, single = (
        em.interval(
            fed(cls(classes, average), *classified(classes=classes), index=range(400), sample_weight=weights),
            method="basic",
            replicates=70,
        )
        for cls in (em.MulticlassJaccardIndex, OneByOne)
    )
    assert bits([together.low, together.high, together.stderr]) == bits([single.low, single.high, single.stderr])


@pytest.mark.usefixtures("several_threads")
def test_the_seed_decides_and_memory_threads_and_generators_do_not():
    metric = fed(em.MulticlassAveragePrecision(5), *classified(3000), sample_weight=torch.linspace(0, 1, 3000))
    state, expected = torch.get_rng_state(), em.interval(metric, replicates=70)
    assert torch.equal(state, torch.get_rng_state())
    assert (
        em.interval(metric, replicates=70, max_memory="1MB") == expected != em.interval(metric, replicates=70, seed=1)
    )


def test_working_memory_follows_max_memory():
    metric = fed(em.BinaryAveragePrecision(), *scored(100_000))

    def peak(**keywords):
        tracemalloc.start()
        em.interval(metric, method="bootstrap", **keywords)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(replicates=64, max_memory="8MB") < peak(replicates=1) + 8e6 < peak(replicates=64)


@pytest.mark.parametrize("method", ["wilson", "bootstrap"])
def test_ranks_send_totals_and_not_rows(monkeypatch, method):
    sent = []
    for name in ("all_gather", "all_reduce", "all_to_all", "broadcast"):
        original = getattr(_ThreadTransport, name)
        monkeypatch.setattr(
            _ThreadTransport, name, lambda self, x, *more, f=original: sent.append(x.nbytes) or f(self, x, *more)
        )

    def traffic(n):
        def evaluate(rank):
            models = [em.BinaryAccuracy(keep_samples=True) for _ in range(2)]
            loader = DataLoader(range(n), 5000, sampler=DistributedSampler(range(n), 2, rank))
            for rows in em.track(loader, *models):
                for seed, model in enumerate(models):
                    model.update(*(each[rows] for each in scored(n, seed)), slices={"odd": rows % 2})
            em.compare(*models, method=method, replicates=10)
            em.by_slice(models[0], interval=True, method=method, replicates=10)

        sent.clear()
        em.testing.simulate(2, evaluate)
        return sum(sent)

    assert traffic(20_000) <= 1.02 * traffic(2000)


def test_totals_alone_are_refused_with_the_fix():
    metric = fed(em.BinaryAccuracy(), *scored())
    for analyse in em.interval, em.per_sample, em.by_slice:
        with pytest.raises(em.InputError, match="keep_samples=True"):
            analyse(metric)
    with pytest.raises(em.InputError, match="in every update"):
        em.interval(fed(metric, *scored(), cluster=range(400)))
    with pytest.raises(em.InputError, match=r"400 of the 800 samples .* without cluster="):
        em.interval(fed(fed(em.BinaryAccuracy(keep_samples=True), *scored()), *scored(), cluster=range(400)))


def test_a_collection_keeps_samples_only_for_the_members_that_ask():
    collection = torchmetrics.MetricCollection({"a": em.BinaryAccuracy(), "b": em.BinaryRecall(keep_samples=True)})
    fed(fed(collection, *scored()), *scored(seed=1))
    assert em.interval(collection["b"]).samples == 800


def test_several_ranks_need_ids():
    preds, target = scored()

    def untracked(rank):
        with pytest.raises(em.InputError, match="several ranks without ids"):
            em.interval(fed(em.BinaryAccuracy(keep_samples=True), preds[rank::2], target[rank::2]))

    def presharded(rank, **keywords):
        metric = em.BinaryF1Score(keep_samples=True)
        for rows in em.track(DataLoader(range(rank, 400, 2), 50), metric, presharded=True):
            metric.update(preds[rows], target[rows], **{name: rows // size for name, size in keywords.items()})
        return em.interval(metric, replicates=20)

    em.testing.simulate(2, untracked)
    with pytest.raises(em.InputError, match="pass index="):
        em.testing.simulate(2, presharded)
    for name, size in ("index", 1), ("cluster", 3):
        expected = em.interval(
            fed(em.BinaryF1Score(), preds, target, **{name: torch.arange(400) // size}), replicates=20
        )
        assert em.testing.simulate(2, partial(presharded, **{name: size})) == [expected] * 2


def test_a_loop_that_sorts_its_batches_is_noticed():
    preds, target = scored()

    def evaluate(says_so):
        metric = em.MeanSquaredError(keep_samples=True)
        for x, y in em.track(DataLoader(torch.utils.data.TensorDataset(preds, target), 50), metric):
            order = x.argsort()
            metric.update(x[order], y[order], owner=order if says_so else None)
        metric.compute()
        return metric

    with pytest.warns(em.InexactWarning, match="not in the order of their batch"):
        em.per_sample(evaluate(False))
    assert em.per_sample(evaluate(True))["value"].tolist() == ((preds - target) ** 2).tolist()


def test_ranks_must_agree_on_the_options():
    def evaluate(rank):
        em.interval(fed(em.MeanMetric(), [1.0], index=[rank]), seed=rank)

    with pytest.raises(em.SyncError, match=r"seed=0.*seed=1"):
        em.testing.simulate(2, evaluate)


@pytest.mark.parametrize(
    "keywords",
    [{"level": 95}, {"level": "0.9"}, {"method": "bca"}, {"replicates": 0}, {"replicates": 10**7}, {"seed": -1}],
)
def test_bad_options(keywords):
    with pytest.raises(em.InputError, match=next(iter(keywords))):
        em.interval(em.MeanMetric(), **keywords)


def test_what_is_no_exact_metric_or_too_large_is_refused():
    for given, message in (torchmetrics.MeanMetric(), "wrap this one in em.Exact"), (torch.ones(()), "not its value"):
        with pytest.raises(em.InputError, match=message):
            em.interval(given)
    with pytest.raises(em.InputError, match="fewer `replicates`"):
        em.interval(fed(em.MulticlassConfusionMatrix(1000), [0], [0], index=[0]))
    with pytest.raises(em.InputError, match="shape of its value changes"):
        em.interval(fed(em.Exact(torchmetrics.ROC("binary")), *scored()))
    with pytest.raises(em.InputError, match="merge into one query"):
        em.interval(fed(em.Exact(torchmetrics.retrieval.RetrievalMRR()), *scored(), torch.arange(400) // 5))
    with pytest.raises(em.InputError, match="Pass one that it holds"):
        em.interval(torchmetrics.MetricTracker(em.BinaryAccuracy()))
    with pytest.raises(em.InputError, match="a maximum"):
        em.interval(fed(em.Exact(torchmetrics.MaxMetric()), torch.ones(3)))


def test_no_samples_give_no_interval():
    with pytest.warns(em.InexactWarning, match="no sample"):
        found = em.interval(em.MeanMetric())
    assert found.samples == 0 and found.value.isnan() and found.low.isnan()


def test_collections_wrappers_and_tuples_keep_their_shape():
    data = classified()
    collection = torchmetrics.MetricCollection(
        {
            "f1": em.MulticlassF1Score(5),
            "each": torchmetrics.ClasswiseWrapper(em.MulticlassF1Score(5, average=None), list("abcde"), prefix="f1 "),
            "point": em.MulticlassRecallAtFixedPrecision(5, 0.5),
        },
        prefix="val/",
    )
    for rows in torch.arange(400).split(100):
        collection.update(data[0][rows], data[1][rows], index=rows)
    found, values = em.interval(collection, replicates=20), collection.compute()
    assert found.keys() == values.keys()
    assert bits([each.value for each in found.pop("val/point")]) == bits(values.pop("val/point"))
    assert bits({key: each.value for key, each in found.items()}) == bits(values)
    by_class = em.interval(fed(em.MulticlassF1Score(5, average=None, keep_samples=True), *data), replicates=20)
    assert [found[f"val/f1 {name}"].low for name in "abcde"] == by_class.low.tolist()


class Percent(em.BinaryAccuracy):
    def compute(self):
        return 100 * super().compute()


def test_a_subclass_with_its_own_compute_is_resampled_through_it():
    found, plain = (
        em.interval(fed(cls(keep_samples=True), *scored()), method=m)
        for cls, m in [(Percent, "auto"), (em.BinaryAccuracy, "bootstrap")]
    )
    assert_close((found.value, *bounds(found)), (100 * plain.value, 100 * plain.low, 100 * plain.high))


class WithChild(em.BinaryAccuracy):
    def __init__(self):
        super().__init__(keep_samples=True)
        self.recall = em.BinaryRecall()

    def update(self, preds, target):
        super().update(preds, target)
        self.recall.update(preds, target)

    def compute(self):
        return super().compute() * self.recall.compute()


def test_a_compute_that_reads_another_metric_is_refused():
    with pytest.raises(em.InputError, match=r"holds the metrics \['recall'\]"):
        em.interval(fed(WithChild(), *scored()))


class ByPatient(em.ExactMetric):
    def update(self, right, patient):
        self.accumulate({"right": right, "patient": patient})

    def derive(self, job):
        rows = job.ordered()
        patients, unit = rows["patient"].unique(return_inverse=True)
        return em.Units({"right": em.Sum(torch.bincount(unit, rows["right"]) > 0)}, ids=patients)

    def finish(self, data):
        return data.mean("right")


class ByPatientWithMembers(ByPatient):
    def derive_per_unit(self, job):
        unit = job.ordered()["patient"].unique(return_inverse=True)[1]
        return self.derive(job)._replace(members=(range(len(unit)), unit))


def test_units_of_a_users_own_are_resampled():
    right, patient = (torch.arange(120) % 5 == 0).double(), torch.arange(120) // 3
    by_hand = fed(em.MeanMetric(), right.view(40, 3).amax(1), slices={"late": torch.arange(40) > 9})
    own = [fed(cls(), right, patient, slices={"late": patient > 9}) for cls in (ByPatient, ByPatientWithMembers)]
    assert bounds(em.interval(own[0])) == bounds(em.interval(by_hand))
    with pytest.raises(em.InputError, match="derive_per_unit"):
        em.by_slice(own[0])
    assert dict(em.by_slice(own[1])) == dict(em.by_slice(by_hand))


def test_an_estimate_prints_pickles_and_becomes_json():
    found = em.interval(fed(em.MeanMetric(), (torch.arange(60) + 0.5) * 1e-5, cluster=torch.arange(60) // 2), level=0.9)
    assert (
        str(found)
        == f"0.00030 (90% interval {found.low:.5f} to {found.high:.5f}; bootstrap, 60 samples in 30 clusters)"
    )
    assert pickle.loads(pickle.dumps(found)) == found
    assert json.loads(json.dumps(found.to_dict()))["high"] == found.high.item()


@pytest.mark.parametrize("progress", [True, False])
def test_a_long_run_shows_progress(monkeypatch, capsys, progress):
    monkeypatch.setattr("exactmetrics.analysis.run._LONG", 0)
    em.interval(fed(em.MeanMetric(keep_samples=True), torch.arange(50)), progress=progress)
    assert ("interval" in capsys.readouterr().err) == progress

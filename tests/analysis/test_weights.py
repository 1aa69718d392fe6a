"""`sample_weight=` against scikit-learn and exact fractions, and what it refuses."""

import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import scipy.stats
import torch
import torchmetrics
from sklearn import metrics
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em
from exactmetrics.distributed import codec
from tests.analysis.samples import classified, fed, scored
from tests.helpers import assert_close, bits

WEIGHTS = np.random.default_rng(1).lognormal(0, 2, 400) * (np.arange(400) % 9 > 0)


def decided(function, **options):
    return lambda y, p, **more: function(y, p.argmax(1) if p.ndim > 1 else p > 0.5, **options, **more)


def one_against_rest(function, **options):
    return lambda y, p, **more: function(np.eye(p.shape[1])[y], p, **options, **more)


BINARY = [
    (em.BinaryAccuracy, decided(metrics.accuracy_score)),
    (em.BinaryPrecision, decided(metrics.precision_score)),
    (em.BinaryRecall, decided(metrics.recall_score)),
    (em.BinarySpecificity, decided(metrics.recall_score, pos_label=0)),
    (partial(em.BinaryFBetaScore, 2.0), decided(metrics.fbeta_score, beta=2)),
    (em.BinaryJaccardIndex, decided(metrics.jaccard_score)),
    (em.BinaryHammingDistance, decided(metrics.hamming_loss)),
    (em.BinaryAUROC, metrics.roc_auc_score),
    (partial(em.BinaryAUROC, max_fpr=0.2), partial(metrics.roc_auc_score, max_fpr=0.2)),
    (em.BinaryAveragePrecision, metrics.average_precision_score),
    (em.BinaryPrecisionRecallCurve, metrics.precision_recall_curve),
    (em.MeanSquaredError, metrics.mean_squared_error),
    (em.MeanAbsoluteError, metrics.mean_absolute_error),
    (em.R2Score, metrics.r2_score),
    (em.ExplainedVariance, metrics.explained_variance_score),
    (partial(em.EpochMetric, metrics.log_loss), metrics.log_loss),
]
MULTICLASS = [
    (partial(em.MulticlassAccuracy, average="micro"), decided(metrics.accuracy_score)),
    (em.MulticlassAccuracy, decided(metrics.balanced_accuracy_score)),
    (partial(em.MulticlassAccuracy, average="micro", top_k=2), partial(metrics.top_k_accuracy_score, k=2)),
    (em.MulticlassF1Score, decided(metrics.f1_score, average="macro")),
    (partial(em.MulticlassPrecision, average="weighted"), decided(metrics.precision_score, average="weighted")),
    (em.MulticlassConfusionMatrix, decided(metrics.confusion_matrix)),
    (em.MulticlassMatthewsCorrCoef, decided(metrics.matthews_corrcoef)),
    (em.MulticlassCohenKappa, decided(metrics.cohen_kappa_score)),
    (partial(em.MulticlassCohenKappa, weights="linear"), decided(metrics.cohen_kappa_score, weights="linear")),
    (em.MulticlassAUROC, one_against_rest(metrics.roc_auc_score)),
    (partial(em.MulticlassAUROC, average="weighted"), one_against_rest(metrics.roc_auc_score, average="weighted")),
    (
        partial(em.MulticlassAveragePrecision, average=None),
        one_against_rest(metrics.average_precision_score, average=None),
    ),
]


def in_batches(metric, preds, target, weights=WEIGHTS):
    for rows in torch.arange(len(preds)).split(37):
        metric.update(preds[rows], target[rows], sample_weight=weights[rows])
    return metric.compute()


@pytest.mark.parametrize(("make", "reference"), BINARY)
def test_binary_and_regression_values_are_scikit_learns(make, reference):
    preds, target = scored(decimals=2)
    kept = WEIGHTS > 0
    assert_close(
        in_batches(make(), preds, target),
        reference(target.numpy()[kept], preds.numpy()[kept], sample_weight=WEIGHTS[kept]),
    )


@pytest.mark.parametrize(("make", "reference"), MULTICLASS)
@pytest.mark.parametrize("classes", [5, 34])
def test_multiclass_values_are_scikit_learns(make, reference, classes):
    preds, target = classified(classes=classes)
    assert_close(
        in_batches(make(classes), preds, target), reference(target.numpy(), preds.numpy(), sample_weight=WEIGHTS)
    )


def test_correlations():
    preds, target = scored(decimals=1)[0], scored(seed=1, decimals=2)[0]

    def pearson(x, y):
        covariance = np.cov(x, y, aweights=WEIGHTS)
        return covariance[0, 1] / math.sqrt(covariance[0, 0] * covariance[1, 1])

    positions = [[WEIGHTS @ ((x < each) + (x == each) / 2) for each in x] for x in (preds.numpy(), target.numpy())]
    assert_close(in_batches(em.PearsonCorrCoef(), preds, target), pearson(preds, target))
    assert_close(in_batches(em.SpearmanCorrCoef(), preds, target), pearson(*positions))
    whole = np.arange(400) % 3
    expected = scipy.stats.spearmanr(preds.numpy().repeat(whole), target.numpy().repeat(whole)).statistic
    assert_close(in_batches(em.SpearmanCorrCoef(), preds, target, whole), expected)


@pytest.mark.parametrize("shape", [(), (3,), (20, 20)])
def test_weighted_sums_are_exact_for_any_range(shape):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, *shape)) * 10.0 ** rng.integers(-150, 150, (60, *shape))
    weights = np.append(rng.random(58) * 10.0 ** rng.integers(-300, 100, 58), [5e-324, 1e100])
    exact = sum(Fraction(w) * sum(map(Fraction, row.ravel().tolist())) for w, row in zip(weights, values, strict=True))
    for keywords in {}, {"index": range(60)}:
        assert fed(em.SumMetric(), values, sample_weight=weights, **keywords).compute().item() == float(exact)
        mean = fed(em.MeanMetric(), values, sample_weight=weights, **keywords).compute().item()
        assert mean == float(exact / sum(map(Fraction, weights)) / math.prod(shape))


def test_a_collection_uses_the_weights():
    preds, target = scored(decimals=2)
    members = {
        "a": em.BinaryAccuracy,
        "f": em.BinaryF1Score,
        "u": em.BinaryAUROC,
        "p": em.BinaryAveragePrecision,
        "r": em.BinaryROC,
    }
    collection = torchmetrics.MetricCollection({name: make() for name, make in members.items()})
    found = in_batches(collection, preds, target)
    assert bits(found) == bits({name: in_batches(make(), preds, target) for name, make in members.items()})
    assert found["a"] != fed(em.BinaryAccuracy(), preds, target).compute()


@pytest.mark.parametrize("make", [partial(em.MulticlassF1Score, 5), partial(em.MulticlassAUROC, 5, thresholds=9)])
def test_weights_do_not_make_the_state_grow(make):
    def size(updates):
        metric = make()
        for _ in range(updates):
            metric.update(*classified(), sample_weight=WEIGHTS)
        return len(metric.snapshot()["state"])

    assert size(40) <= size(1) + 16  # the digits of the row count


def test_a_release_without_weights_would_refuse_only_a_weighted_state():
    def fields(**keywords):
        return set(codec.decode(fed(em.BinaryAccuracy(), [1], [1], **keywords).snapshot()["state"].numpy()[32:]))

    assert fields(sample_weight=[2]) - fields() == {"weighted"}


def test_counts_are_integers_while_the_weights_are_whole():
    def matrix(weights):
        return fed(em.BinaryConfusionMatrix(), [0, 1], [0, 0], sample_weight=weights).compute()

    assert bits(matrix([2.0, 3_000_000.0])) == bits(torch.tensor([[2, 3_000_000], [0, 0]]))
    assert bits(matrix([2.0, 0.5])) == bits(torch.tensor([[2, 0.5], [0, 0]], dtype=torch.float64))
    assert matrix([1e30, 1e30])[0].tolist() == [1e30, 1e30]


def test_a_weight_of_zero_hides_a_bad_label_and_a_logit():
    assert fed(em.BinaryAccuracy(), [0.4, 0.6, 70.0], [0, 1, -5], sample_weight=[1, 1, 0]).compute() == 1


def test_weights_that_are_all_zero_give_no_number():
    metric = em.MeanSquaredError()
    assert metric([1.0], [2.0], sample_weight=[0]).isnan()
    with pytest.warns(em.InexactWarning, match="every sample has the weight 0"):
        assert metric.compute().isnan()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "must lie in 0 to .* row 1"),
        ([1, math.nan], "must lie in 0 to"),
        ([math.inf, 1], "must lie in 0 to"),
        ([1, 2, 3], "2 rows but `sample_weight` has 3"),
        ([0, 2, 3], "2 rows but `sample_weight` has 3"),
        ([[1, 2], [3, 4]], "one number for each sample"),
        (["a", "b"], "must be a tensor"),
    ],
)
def test_bad_weights_are_refused_and_lose_nothing(weights, message):
    metric = fed(em.BinaryAccuracy(), [1, 0], [1, 1], sample_weight=[3, 1])
    with pytest.raises(em.InputError, match=message):
        metric.update([1, 1], [1, 1], sample_weight=weights)
    assert metric.compute() == 0.75


def test_one_weight_holds_for_a_whole_update_and_is_copied():
    metric, weights = em.MeanMetric(), torch.tensor([3.0], dtype=torch.float64)
    metric.update([1.0, 2.0], sample_weight=weights)
    weights += 100
    metric.update([9.0], sample_weight=2)
    metric.update([0.0])
    assert metric.compute() == 3


@pytest.mark.parametrize("way", ["tracked", "indexed", "lists"])
def test_a_sample_with_several_rows_has_one_weight(way):
    rng = np.random.default_rng(0)
    nodes, weights = [torch.from_numpy(rng.random(n)) for n in rng.integers(1, 6, 23)], torch.from_numpy(rng.random(23))
    sizes = torch.tensor([len(each) for each in nodes])

    def evaluate(rank):
        metric, loader = em.MeanMetric(), DataLoader(range(23), 4, sampler=DistributedSampler(range(23), 3, rank))
        for batch in loader if way == "indexed" else em.track(loader, metric):
            values, keywords = (
                [nodes[n] for n in batch],
                {"sample_weight": weights[batch], "slices": {"odd": batch % 2}},
            )
            if way == "lists":
                metric.update(values, **keywords)
            else:
                owner = torch.arange(len(batch)).repeat_interleave(sizes[batch]).flip(0)
                metric.update(
                    torch.cat(values).flip(0), owner=owner, index=batch if way == "indexed" else None, **keywords
                )
        return metric.compute(), em.by_slice(metric)[1], em.per_sample(metric)["value"]

    each = weights.repeat_interleave(sizes).numpy()
    odd = np.average(torch.cat(nodes), weights=each * (np.arange(23) % 2).repeat(sizes))
    for found in em.testing.simulate(3, evaluate):
        assert_close(found, (np.average(torch.cat(nodes), weights=each), odd, [x.mean() for x in nodes]))


def test_with_owner_a_weight_for_each_row_is_refused():
    for keywords in {}, {"index": [7, 8]}:
        with pytest.raises(em.InputError, match="for each of the 2 samples, not for each row"):
            em.MeanMetric().update([1.0, 2.0, 3.0], owner=[0, 0, 1], sample_weight=[1, 2, 3], **keywords)


class Median(em.ExactMetric):
    def contribute(self, preds, target):
        return {"error": preds - target}

    def finish(self, data):
        return data.ordered("error")["error"].median()


class HeaviestError(Median):
    def finish(self, data):
        rows, weights = data.weighted("error")
        return rows["error"][weights.argmax()]


class Share(em.ExactMetric):
    def update(self, flags):
        self.accumulate({"flags": em.Sum(flags)})

    def finish(self, data):
        return data["flags"] / data.samples


def test_users_metrics_have_weights():
    errors, zeros = torch.tensor([1.0, 2.0, 9.0]), torch.zeros(3)
    assert fed(Share(), torch.tensor([1, 0]), sample_weight=[0.75, 0.25]).compute() == 0.75
    assert fed(Median(), errors, zeros, sample_weight=[1, 1, 5]).compute() == 9
    with pytest.raises(em.InputError, match=r"only whole numbers .* data\.weighted"):
        fed(Median(), errors, zeros, sample_weight=[1, 1.5, 1]).compute()
    assert fed(HeaviestError(), errors, zeros, sample_weight=[1, 1.5, 1]).compute() == 2


def test_repeating_rows_has_a_limit():
    with pytest.raises(em.InputError, match="4 GiB of copies"):
        fed(Median(), [1.0], [1.0], sample_weight=[10**10]).compute()


class OwnWeights(em.ExactMetric):
    def update(self, value, sample_weight, cluster=0):
        self.accumulate({"sum": em.Sum(value * sample_weight + cluster)})

    def finish(self, data):
        return data["sum"]


class StockWithWeights(torchmetrics.SumMetric):
    def update(self, value, sample_weight):
        super().update(value * sample_weight)


def test_arguments_of_these_names_keep_their_meaning():
    value, weights = torch.tensor([1.0, 2.0]), torch.tensor([-0.5, 2.0])
    assert fed(OwnWeights(), value, sample_weight=weights, cluster=0.5).compute() == 4.5
    for wrapped in StockWithWeights(), torchmetrics.MetricCollection(StockWithWeights()):
        found = fed(em.Exact(wrapped), value=value, sample_weight=weights).compute()
        assert (found if torch.is_tensor(found) else found["StockWithWeights"]) == 3.5
    assert bits(fed(em.Collect(), cluster=value, sample_weight=weights).compute()) == bits(
        {"cluster": value, "sample_weight": weights}
    )


class Forgetful(em.BinaryAccuracy):
    def update(self, preds, target, **kwargs):
        super().update(preds, target)


class PassingOn(em.BinaryAccuracy):
    def update(self, preds, target, **kwargs):
        super().update(preds, target, **kwargs)


class ReadingKwargs(em.SumMetric):
    def update(self, value, **kwargs):
        super().update(value * kwargs["sample_weight"])


def test_weights_that_would_be_dropped_warn():
    with pytest.warns(em.InexactWarning, match="took `sample_weight` into its"):
        Forgetful().update([1, 0], [1, 1], sample_weight=[3, 1])
    assert fed(PassingOn(), [1, 0], [1, 1], sample_weight=[3, 1]).compute() == 0.75
    assert fed(ReadingKwargs(), torch.ones(2), sample_weight=3).compute() == 6
    with pytest.warns(UserWarning, match="Did you mean `sample_weight`"):
        torchmetrics.MetricCollection(em.BinaryAccuracy()).update([1, 0], [1, 1], sample_weights=[3, 1])


def test_a_stock_metric_refuses_real_weights_at_once():
    metric = fed(em.Exact(torchmetrics.MeanMetric()), torch.tensor([1.0, 4.0]), sample_weight=[2, 1])
    with pytest.raises(em.InputError, match="only whole numbers"):
        metric.update(torch.tensor([1.0]), sample_weight=[0.5])
    assert metric.compute() == 2
    with pytest.raises(em.InputError, match="replay=False no row is kept"):
        em.Exact(torchmetrics.MeanMetric(), replay=False).update(torch.ones(1), slices={"site": ["a"]})


def test_curves_of_images_of_different_sizes():
    rng = np.random.default_rng(0)
    scores = [torch.from_numpy(rng.normal(size=(3, n, 4))) for n in (2, 5, 3)]
    masks = [torch.from_numpy(rng.integers(-1, 3, (n, 4))) for n in (2, 5, 3)]
    weighted = fed(em.MulticlassAUROC(3, ignore_index=-1), scores, masks, sample_weight=[0.5, 2, 1.25]).compute()
    target, each = np.concatenate([mask.ravel() for mask in masks]), np.repeat([0.5, 2, 1.25], [8, 20, 12])
    flat = torch.cat([image.softmax(0).flatten(1).T for image in scores]).numpy()[target >= 0]
    assert_close(weighted, metrics.roc_auc_score(np.eye(3)[target[target >= 0]], flat, sample_weight=each[target >= 0]))

import math
from fractions import Fraction

import numpy as np
import pytest
import scipy.stats
import torch
import torchmetrics
from sklearn import metrics
from torchmetrics import MetricCollection

import exactmetrics as em
from tests.catalogue.sums import per_column
from tests.helpers import assert_close, bits
from tests.sums.classes import REGRESSION as ALL
from tests.sums.classes import STRICT

SCALE_FREE = [em.R2Score, em.ExplainedVariance, em.PearsonCorrCoef, em.SpearmanCorrCoef]
MULTIOUTPUT = ["raw_values", "uniform_average", "variance_weighted"]


def noisy(*shape, seed=0):
    rng = np.random.default_rng(seed)
    target = rng.normal(size=shape)
    return torch.from_numpy(rng.uniform(-1, 1) * target + rng.normal(size=shape)), torch.from_numpy(target)


def configurations(outputs):
    raw, n = {"multioutput": "raw_values"}, {"num_outputs": outputs}
    yield em.MeanSquaredError, n, lambda p, t: metrics.mean_squared_error(t, p, **raw)
    yield em.MeanSquaredError, {"squared": False}, lambda p, t: metrics.mean_squared_error(t, p) ** 0.5
    yield em.MeanAbsoluteError, n, lambda p, t: metrics.mean_absolute_error(t, p, **raw)
    yield em.MeanAbsolutePercentageError, {}, lambda p, t: metrics.mean_absolute_percentage_error(t, p)
    yield em.PearsonCorrCoef, n, per_column(scipy.stats.pearsonr)
    yield em.SpearmanCorrCoef, n, per_column(scipy.stats.spearmanr)
    for how in ({"multioutput": how} for how in MULTIOUTPUT):
        yield em.R2Score, how, lambda p, t, how=how: metrics.r2_score(t, p, **how)
        yield em.ExplainedVariance, how, lambda p, t, how=how: metrics.explained_variance_score(t, p, **how)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.filterwarnings("ignore:Metric `Spearman")
def test_against_scikit_learn_scipy_and_torchmetrics(seed):
    outputs, n = seed % 3 + 1, [5, 17, 300, 20_000][seed % 4]
    dtype = [torch.float32, torch.float64][seed // 6]
    preds, target = (x.to(dtype).squeeze(1) for x in noisy(n, outputs, seed=seed))
    preds = preds.round(decimals=1)  # ties
    for cls, options, reference in configurations(outputs):
        metric = cls(**options)
        for batch in zip(preds.chunk(3), target.chunk(3), strict=True):
            metric.update(*batch)
        assert_close(metric.compute(), np.squeeze(reference(preds.double().numpy(), target.double().numpy())))
        assert_close(metric.compute(), getattr(torchmetrics, cls.__name__)(**options)(preds, target), 1e-4)


def test_a_large_mean_with_unit_noise():
    preds, target = (1e9 + x for x in noisy(300))
    p, t = ([Fraction(value) for value in x.tolist()] for x in (preds, target))

    def centred(values):
        mean = sum(values) / len(values)
        return [value - mean for value in values]

    def dot(a, b):
        return sum(x * y for x, y in zip(a, b, strict=True))

    error = [y - x for x, y in zip(p, t, strict=True)]
    total = dot(centred(t), centred(t))
    assert em.R2Score()(preds, target) == float(1 - dot(error, error) / total)
    assert em.ExplainedVariance()(preds, target) == float(1 - dot(centred(error), centred(error)) / total)
    assert_close(em.PearsonCorrCoef()(preds, target), scipy.stats.pearsonr(preds - 1e9, target - 1e9)[0], 1e-15)
    em.testing.assert_rank_invariant(em.R2Score, preds[:30], target[:30])


@pytest.mark.parametrize("cls", SCALE_FREE)
@pytest.mark.parametrize("power", [-950, -30, 400, 1000])
def test_scale_changes_no_bit_even_where_squares_overflow(cls, power):
    preds, target = noisy(40)
    assert bits(cls()(preds * 2.0**power, target * 2.0**power)) == bits(cls()(preds, target))


@pytest.mark.parametrize("cls", [em.R2Score, em.ExplainedVariance])
@pytest.mark.parametrize("multioutput", MULTIOUTPUT)
def test_constant_targets_score_as_in_torchmetrics(cls, multioutput):
    preds = torch.tensor([[2.0, 3.0, 1.0, 1.0], [2.0, 3.0, 5.0, 2.0]])
    target = torch.tensor([[2.0, 2.0, 2.0, 0.0], [2.0, 2.0, 2.0, 4.0]])
    for columns in (slice(4), slice(3)):
        inputs = preds[:, columns], target[:, columns]
        stock = getattr(torchmetrics, cls.__name__)(multioutput=multioutput)
        assert_close(cls(multioutput=multioutput)(*inputs), stock(*inputs), 1e-6)


def test_correlation_with_a_constant():
    pearson = em.PearsonCorrCoef(2)
    assert_close(pearson([[0.1, 1], [0.1, 2], [0.1, 3]], [[1, 3], [2, 2], [3, 1]]), np.array([math.nan, -1]))
    with pytest.warns(UserWarning, match="variance of predictions or target is zero"):
        assert pearson.compute()[0].isnan()
    assert em.SpearmanCorrCoef()([1, 1, 1], [1, 2, 3]) == 0


def test_an_outlier_is_no_reason_for_nan():
    preds = torch.zeros(20_000)
    preds[0] = 1
    assert em.PearsonCorrCoef()(preds, preds) == 1


def test_too_few_samples_for_r2():
    score = em.R2Score(adjusted=2)
    assert score([1.0], [2.0]).isnan()
    with pytest.raises(em.InputError, match="at least two samples"):
        score.compute()
    score.update([3.0, 4.0], [3.0, 4.0])
    with pytest.warns(UserWarning, match="more than 3 samples, got 3"):
        assert score.compute() == 0.5


@pytest.mark.parametrize("cls", ALL)
def test_nan_gives_nan(cls):
    assert cls()([1.0, math.nan, 2.0], [1.0, 2.0, 4.0]).isnan()
    assert cls()([1.0, 3.0, 2.0], [1.0, math.nan, 4.0]).isnan()


def test_infinite_predictions():
    inputs = [-math.inf, 0.0, math.inf], [1.0, 2.0, 4.0]
    assert em.MeanSquaredError()(*inputs) == math.inf
    assert em.R2Score()(*inputs) == -math.inf
    assert em.PearsonCorrCoef()(*inputs).isnan()
    assert em.SpearmanCorrCoef()(*inputs) == 1


def test_spearman_tells_large_integers_apart():
    assert em.SpearmanCorrCoef()([2**60, 2**60 + 1, 2**60 + 2], [3, 2, 1]) == -1


def test_a_zero_target_has_torchmetrics_floor():
    assert em.MeanAbsolutePercentageError()([1.0], [0.0]) == 1 / 1.17e-6


def test_rows_with_several_axes():
    preds, target = noisy(9, 2, 3)
    assert_close(em.MeanAbsoluteError()(preds, target), (preds - target).abs().mean())
    assert_close(em.ExplainedVariance("raw_values")(preds, target), 1 - (target - preds).var(0) / target.var(0))


@pytest.mark.parametrize("cls", ALL)
def test_ordinary_spellings(cls):
    preds, target = torch.tensor([3.0, 0.0, 100.0, 7.0]), torch.tensor([1.0, 1.0, 0.0, 1.0])
    expected = bits(cls()(preds, target))
    for dtype in torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.int64:
        assert bits(cls()(preds.to(dtype), target.to(dtype))) == expected
    columns = [] if cls in STRICT else [(preds[:, None], target), (preds, target[:, None])]
    for inputs in *columns, (preds[:, None], target[:, None]), (preds.tolist(), target.bool()):
        assert bits(cls()(*inputs)) == expected
    mixed = cls()
    mixed.update(preds[:2, None].half(), (target[:2, None] if cls in STRICT else target[:2]).long(), index=[2**60, -5])
    mixed.update(preds[2], target[2], index=0)
    mixed.update([7], [1], index=[9])
    mixed.update([], [], index=[])
    assert bits(mixed.compute()) == expected


@pytest.mark.parametrize("cls", ALL)
def test_shapes_are_never_broadcast(cls):
    with pytest.raises(em.InputError, match=r"\(4, 2\).*\(4,\)"):
        cls().update(torch.ones(4, 2), torch.ones(4))
    with pytest.raises(em.InputError, match=r"4 rows.*has 3"):
        cls().update(torch.ones(4), torch.ones(3))


@pytest.mark.parametrize("cls", [em.MeanSquaredError, em.MeanAbsoluteError, em.PearsonCorrCoef, em.SpearmanCorrCoef])
def test_num_outputs_must_fit(cls):
    with pytest.raises(em.InputError, match=r"num_outputs=3.*\(4, 2\)"):
        cls(num_outputs=3).update(torch.ones(4, 2), torch.ones(4, 2))
    with pytest.raises(em.InputError, match="num_outputs"):
        cls(num_outputs=0)


def test_num_outputs_must_fit_in_a_compute_group():
    collection = torchmetrics.MetricCollection([em.R2Score(), em.PearsonCorrCoef(2)], compute_groups=True)
    with pytest.raises(em.InputError, match="num_outputs=2"):
        collection.update(*noisy(5, 3))


def test_the_number_of_outputs_may_not_change():
    score = em.R2Score()
    score.update(*noisy(4, 2))
    with pytest.raises(em.InputError, match=r"shape of a row was \[2\].*\[3\]"):
        score.update(*noisy(4, 3))


@pytest.mark.parametrize("cls", ALL)
def test_update_does_not_wait_for_the_device(cls):
    metric = cls()
    for rows in (5, 40_000):
        metric.update(torch.empty(rows, device="meta"), torch.empty(rows, device="meta"))
    assert metric.update_count == 2


def test_a_collection_does_not_drop_the_mask_of_a_subclass_silently():
    class WithoutMask(em.MeanSquaredError):
        def update(self, preds, target):
            super().update(preds, target)

    class WithMask(em.MeanSquaredError):
        def update(self, preds, target, mask=None):
            super().update(preds, target, mask=mask)

    inputs, mask = ([0.0, 10.0], [0.0, 0.0]), [True, False]
    with pytest.warns(em.InexactWarning, match="no argument `mask`"):
        MetricCollection([WithoutMask()]).update(*inputs, mask=mask)
    assert MetricCollection([WithMask()])(*inputs, mask=mask) == {"WithMask": 0}

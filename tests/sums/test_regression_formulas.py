"""The options, edge cases and last bits of the regression metrics that are one formula each."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics
from torchmetrics.utilities.exceptions import TorchMetricsUserError

import exactmetrics as em
from tests.helpers import alone, assert_close, bits, feed

ELEMENTWISE = [
    ("MeanSquaredLogError", {}),
    ("LogCoshError", {}),
    ("SymmetricMeanAbsolutePercentageError", {}),
    *(("MinkowskiDistance", {"p": p}) for p in (1, 2, 2.5, 7)),
    *(("TweedieDevianceScore", {"power": power}) for power in (-1.5, -1, 0, 1, 1.5, 2, 3)),
]
OF_ELEMENTS = [
    *ELEMENTWISE,
    ("WeightedMeanAbsolutePercentageError", {}),
    ("RelativeSquaredError", {}),
    ("ConcordanceCorrCoef", {}),
    ("CriticalSuccessIndex", {"threshold": 1.0}),
    *(("NormalizedRootMeanSquaredError", {"normalization": by}) for by in ("mean", "range", "std", "l2")),
]
OF_ROWS = [
    ("CosineSimilarity", {}),
    *((name, {"log_prob": logs}) for name in ("KLDivergence", "JensenShannonDivergence") for logs in (False, True)),
]
OF_MATRICES = [
    *((name, {**options, "reduction": how}) for name, options in OF_ROWS for how in ("mean", "sum", "none", None)),
    *((name, {"num_outputs": 3}) for name in ("LogCoshError", "RelativeSquaredError", "ConcordanceCorrCoef")),
    *(("NormalizedRootMeanSquaredError", {"normalization": "range", "num_outputs": outputs}) for outputs in (1, 3)),
    *(("CriticalSuccessIndex", {"threshold": 1.0, "keep_sequence_dim": axis}) for axis in (0, 1)),
]


def positive(*shape):
    return torch.from_numpy(np.random.default_rng(0).lognormal(0, 0.7, (2, *shape)))


def each_of(cases):
    return pytest.mark.parametrize(("name", "options"), cases, ids=str)


@pytest.mark.parametrize(("cases", "shape"), [(OF_ELEMENTS, (40,)), (OF_MATRICES, (40, 3))])
def test_torchmetrics_value_and_attributes(cases, shape):
    for name, options in cases:
        ours, theirs = (getattr(library, name)(**options) for library in (em, torchmetrics.regression))
        assert_close(ours(*positive(*shape)), theirs(*positive(*shape)), 1e-5)
        assert (ours.plot_lower_bound, ours.plot_upper_bound) == (theirs.plot_lower_bound, theirs.plot_upper_bound)


@each_of(ELEMENTWISE + OF_ROWS)
def test_a_rows_bits_depend_on_neither_its_position_nor_the_batch(name, options):
    """Vectorised kernels treat the last few elements of a tensor, and strided ones, by other code."""
    metric = getattr(em, name)(**options)

    def values(preds, target):
        (term,) = metric.contribute(preds, target).values()
        return term.values.flatten().tolist()

    for shape in [()] if (name, options) in ELEMENTWISE else [(3,), (17,)]:
        preds, target = positive(200, *shape)
        whole = values(preds, target)
        for size in (1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33):
            batches = zip(preds.split(size), target.split(size), strict=True)
            assert [value for batch in batches for value in values(*batch)] == whole
        assert values(*(torch.stack([x, x], -1)[..., 0] for x in (preds, target))) == whole
        assert values(*(x.t().contiguous().t() for x in (preds, target))) == whole


@each_of(OF_ELEMENTS)
def test_a_mask_gives_the_bits_of_the_valid_elements(name, options):
    preds, target = positive(9, 2, 4)
    mask = preds.flip(0) > 0.8
    metric, plain = (getattr(em, name)(**options) for _ in range(2))
    for rows in torch.arange(9).split(4):
        metric.update(preds.where(mask, -5)[rows], target.where(mask, math.inf)[rows], mask=mask[rows], index=rows)
    assert bits(metric.compute()) == bits(plain(preds[mask], target[mask]))


def test_a_collection_keeps_different_formulas_apart():
    members = {f"{number}": getattr(em, name)(**options) for number, (name, options) in enumerate(OF_ELEMENTS)}
    preds, target = positive(20)
    expected = {key: metric.clone()(preds, target) for key, metric in members.items()}
    collection = torchmetrics.MetricCollection(members)
    for rows in torch.arange(20).split(7):
        collection.update(preds[rows], target[rows])
    assert bits(collection.compute()) == bits(expected)


def test_an_update_does_not_wait_for_the_device():
    for cases, shape in (OF_ELEMENTS, (5,)), (OF_MATRICES, (5, 3)):
        for name, options in cases:
            metric = getattr(em, name)(**options, **({"validate_args": False} if options.get("power") else {}))
            metric.update(*torch.empty(2, *shape, device="meta"))
            assert metric.update_count == 1


@each_of([case for case in OF_MATRICES if case[1].get("normalization") or case[1].get("keep_sequence_dim") == 0])
def test_extremes_and_lists_on_any_split(name, options):
    inputs = dict(zip(("preds", "target"), positive(23, 3), strict=True))
    em.testing.assert_rank_invariant(lambda: getattr(em, name)(**options), **inputs)
    with pytest.raises(em.InputError, match="no interval"):
        em.interval(feed(getattr(em, name)(**options), inputs, way="indexed"))


def test_the_critical_success_index_of_masked_positions():
    preds, target = positive(9, 2, 4)
    mask = preds.flip(0) > 0.8
    found = em.CriticalSuccessIndex(1.0, 2)(preds, target, mask=mask)
    expected = [metrics.jaccard_score(*(x[..., n][mask[..., n]] >= 1 for x in (target, preds))) for n in range(4)]
    assert_close(found, expected)


def test_a_value_at_the_threshold_is_an_event_and_nan_is_none():
    assert em.CriticalSuccessIndex(0.7)(torch.tensor([0.7, math.nan]), torch.tensor([1, 1])) == 0.5
    assert em.CriticalSuccessIndex(0.7)([0.0], [0.0]) == 0


def test_log_cosh_of_tiny_and_huge_errors():
    for error, expected in (1e-9, 5e-19), (1e4, 1e4 - math.log(2)), (math.inf, math.inf):
        assert em.LogCoshError()([error], [0.0]).item() == pytest.approx(expected, rel=1e-15, abs=0)


@pytest.mark.parametrize("cls", [em.WeightedMeanAbsolutePercentageError, em.RelativeSquaredError])
def test_ratios_do_not_depend_on_the_scale(cls):
    assert cls()(*positive(20) * 2.0**-60) == cls()(*positive(20))


def test_denominators_of_zero():
    assert em.WeightedMeanAbsolutePercentageError()([1.0], [0.0]) == 1 / 1.17e-6
    assert [em.RelativeSquaredError()([1.0, last], [1.0, 1.0]) for last in (1.0, 2.0)] == [0, math.inf]
    assert em.NormalizedRootMeanSquaredError()([1.0, 1.0], [1.0, -1.0]) == math.inf
    assert em.NormalizedRootMeanSquaredError()([-1.0], [-2.0]) == -0.5
    assert em.CosineSimilarity()([[0.0, 0.0]], [[1.0, 2.0]]).isnan()
    with pytest.warns(UserWarning, match="variance of predictions or target is zero"):
        assert alone(em.ConcordanceCorrCoef(), {"preds": [1.0, 1.0], "target": [1.0, 2.0]}).isnan()


@pytest.mark.parametrize("cls", [em.KLDivergence, em.JensenShannonDivergence])
def test_probabilities_of_zero_as_logarithms(cls):
    p, q = torch.tensor([[[0.5, 0.5, 0.0], [1.0, 0.0, 0.0]], [[0.25, 0.75, 0.0], [0.0, 0.5, 0.5]]]).double()
    expected = cls(reduction="none")(p, q)
    assert not expected.isnan().any()
    assert_close(cls(log_prob=True, reduction="none")(p.log(), q.log()), expected)


@pytest.mark.parametrize(
    ("power", "pred", "target", "message"),
    [
        (-1, 0, 1, "`preds` must be above 0"),
        (1, 1, -1, "`targets` must be at least 0"),
        (2, 1, 0, "`targets` must be above"),
    ],
)
def test_values_without_a_deviance_are_refused_unless_left_out(power, pred, target, message):
    preds, targets, metric = [2, pred], [3, target], em.TweedieDevianceScore(power)
    with pytest.raises(em.InputError, match=f"{message}.*row 1.*mask="):
        metric.update(preds, targets)
    for keywords in {"mask": [True, False]}, {"sample_weight": [1, 0]}:
        assert_close(metric(preds, targets, **keywords), metrics.mean_tweedie_deviance([3], [2], power=power))


@pytest.mark.parametrize(("power", "target"), [(-1.5, -2.0), (1, 0.0), (1.5, 0.0)])
def test_the_lowest_targets_that_have_a_deviance(power, target):
    expected = metrics.mean_tweedie_deviance([target], [2.0], power=power)
    assert_close(em.TweedieDevianceScore(power)([2.0], [target]), expected)


def test_rows_are_vectors_and_take_weights_but_no_mask():
    preds, target = positive(2, 2, 3)
    metric = em.CosineSimilarity()
    for inputs in (preds, target), (preds[0, 0], target[0, 0]):
        with pytest.raises(em.InputError, match=r"shape \(N, D\).*x\[None\].*flatten"):
            metric.update(*inputs)
    expected = torch.cosine_similarity(preds, target, -1)
    assert_close(metric(preds.flatten(0, -2), target.flatten(0, -2)), expected.sum())
    assert_close(metric(preds[0, 0][None], target[0, 0][None]), expected[0, 0])
    for each in metric, torchmetrics.MetricCollection([em.KLDivergence()]):
        with pytest.raises(em.InputError, match=r"no mask.*`sample_weight` of 0"):
            each.update(preds[0], target[0], mask=[True, False])
    assert_close(metric(preds[0], target[0], sample_weight=[1, 0]), expected[0, 0])


@pytest.mark.parametrize(
    ("call", "stock_error"),
    [
        (lambda library: library.MinkowskiDistance(0.5), TorchMetricsUserError),
        (lambda library: library.TweedieDevianceScore(0.5), ValueError),
        (lambda library: library.KLDivergence(log_prob=1), TypeError),
        (lambda library: library.CosineSimilarity("max"), ValueError),
        (lambda library: library.NormalizedRootMeanSquaredError("max"), ValueError),
        (lambda library: library.CriticalSuccessIndex("high"), ValueError),
        (lambda library: library.CriticalSuccessIndex(0.5, -1), ValueError),
        (lambda library: library.CriticalSuccessIndex(0.5, 2)(*positive(4, 2)), ValueError),
        (lambda library: library.LogCoshError()(*positive(4, 2)), ValueError),
        (lambda library: library.RelativeSquaredError()(*positive(4, 2, 2)), ValueError),
        (lambda library: library.MeanSquaredLogError()(torch.ones(4), torch.ones(3)), RuntimeError),
        (lambda library: library.KLDivergence()(torch.ones(4, 2), torch.ones(4, 3)), RuntimeError),
    ],
)
def test_a_refusal_has_torchmetrics_type(call, stock_error):
    with pytest.raises(stock_error):
        call(torchmetrics.regression)
    with pytest.raises(stock_error) as caught:
        call(em)
    assert isinstance(caught.value, em.InputError)

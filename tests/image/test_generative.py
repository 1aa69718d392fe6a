"""The values of FID, KID and the Inception score, from features."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
import torch
from torch.utils.data import DataLoader

import exactmetrics as em
from exactmetrics.image._shared import feature_table, fixed_tiles, frechet
from tests.catalogue import generative as reference
from tests.helpers import alone, assert_close, bits, feed

FID, KID, SCORE = em.FrechetInceptionDistance, em.KernelInceptionDistance, em.InceptionScore
simulate = em.testing.simulate


def features(count, width, seed=0):
    """Correlated and not negative, like those of Inception."""
    rng = np.random.default_rng(seed)
    return torch.from_numpy(np.maximum(rng.normal(size=(count, width)) @ rng.normal(size=(width, width)), -1) + 1)


def filled(metric, real, fake, **rows):
    metric.update(real, real=True, **rows)
    metric.update(fake, real=False, **rows)
    return metric


def fid_by_singular_values(real, fake):
    """Right to the last digits also where a matrix square root is not."""
    x, y = ((each - each.mean(0)).numpy() / (len(each) - 1) ** 0.5 for each in (real, fake))
    offset = (real.mean(0) - fake.mean(0)).square().sum().item()
    return offset + (x**2).sum() + (y**2).sum() - 2 * scipy.linalg.svdvals(x @ y.T).sum()


@pytest.fixture
def small_blocks(monkeypatch):
    """So that little data has several lanes, blocks and tiles, and more ranks than workers."""
    monkeypatch.setattr(frechet, "_BLOCK", 8)
    monkeypatch.setattr(frechet, "_SHORTEST_LANE", 20)
    monkeypatch.setattr(fixed_tiles, "_HOST_TILE", 4)
    monkeypatch.setattr(feature_table, "MOST_WORKERS", 3)
    monkeypatch.setattr(em.image.inception, "_BLOCK", 8)


@pytest.mark.parametrize("counts", [(300, 200), (2, 2), (10, 200), (200, 24), (25, 25), (7, 12)])
def test_fid_equals_scipy_with_more_or_fewer_images_than_features(counts):
    real, fake = features(counts[0], 24), features(counts[1], 24, seed=1)
    value = filled(FID(None), real, fake).compute()
    assert_close(value, fid_by_singular_values(real, fake))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a singular matrix
        expected = reference.fid(real, fake)
    if np.isnan(expected) and scipy.__version__.startswith("1.11."):
        pytest.xfail("this SciPy finds no square root of a singular matrix")
    assert_close(value, expected, 1e-12 if min(counts) > 100 else 1e-6)


HARD = {
    "a constant feature": lambda x: x.index_fill(1, torch.tensor([2]), 5.0),
    "dependent features": lambda x: torch.cat([x[:, :3], x[:, :3] * 2, x[:, 3:5] + x[:, :2]], 1),
    "scales far apart": lambda x: x * torch.logspace(-9, 0, 8, dtype=torch.float64),
    "repeated images": lambda x: x[:3].repeat(30, 1),
    "one image": lambda x: x[:1].repeat(30, 1),
}


@pytest.mark.parametrize("name", HARD)
def test_fid_of_singular_covariances(name):
    real, fake = HARD[name](features(90, 8)), features(70, 8, seed=1)
    assert_close(filled(FID(None), real, fake).compute(), fid_by_singular_values(real, fake))
    assert 0 <= filled(FID(None), real, real.flip(0)).compute() < 1e-12


def test_a_mean_far_from_zero_costs_no_digit():
    real, fake = (features(90, 8, seed).mul(64).round() / 64 for seed in range(2))
    assert_close(filled(FID(None), real + 2**30, fake + 2**30).compute(), reference.fid(real, fake))


def test_kid_and_the_score_equal_their_definitions(small_blocks):
    real, fake = features(40, 6), features(33, 6, seed=1)
    for options in {}, {"degree": 2, "gamma": 0.5, "coef": 3.0}:
        assert_close(
            filled(KID(None, 5, 10, **options), real, fake).compute(), reference.kid(real, fake, 5, 10, **options)
        )
    for splits in 2, 7, 12:
        assert_close(alone(SCORE(None, splits), {"imgs": fake}), reference.inception_score(fake, splits))


def test_a_class_that_no_image_has_adds_nothing_to_the_score():
    mean, deviation = alone(SCORE(None, 1), {"imgs": torch.eye(4)[[0, 1, 2] * 3] * 1e4})
    assert_close(mean, 3)
    assert deviation.isnan()


def test_the_global_generator_is_neither_read_nor_advanced():
    values = []
    for seed in range(2):
        before = torch.manual_seed(seed).get_state()
        values.append([filled(KID(None, 3, 5), features(20, 4), features(20, 4, 1)).compute()])
        values[-1].append(alone(SCORE(None, 3), {"imgs": features(20, 4)}))
        assert torch.equal(torch.get_rng_state(), before)
    assert bits(values[0]) == bits(values[1])


def on_shards(rank, ranks, count=110, width=10):
    real, fake = features(count, width).float(), features(count - 9, width, seed=1)
    distances = FID(None), KID(None, 7, min(count // 3, 200))
    for metric in distances:
        feed(metric, {"imgs": real, "real": torch.ones(len(real), dtype=torch.bool)}, rank, ranks, "indexed", 700)
        rows = torch.arange(len(fake))[rank::ranks]
        metric.update(fake[rows], real=False, index=rows)
    return bits(
        [each.compute() for each in (*distances, feed(SCORE(None, 4), {"imgs": fake}, rank, ranks, batch_size=700))]
    )


@pytest.mark.parametrize("ranks", [2, 5])
def test_ranks_share_the_work_and_get_the_same_bits(ranks, small_blocks):
    assert simulate(ranks, lambda rank: on_shards(rank, ranks)) == [on_shards(0, 1)] * ranks
    real, fake = features(110, 10), features(101, 10, seed=1)
    assert_close(filled(FID(None), real, fake).compute(), reference.fid(real, fake))


def test_real_processes_get_the_same_bits(pool):
    assert pool.run(2, on_shards, 2, 8300) == [on_shards(0, 1, 8300)] * 2


def test_the_number_of_threads_changes_no_bit(request):
    expected = on_shards(0, 1, 700, 600)
    request.getfixturevalue("several_threads")
    with torch.inference_mode():
        assert on_shards(0, 1, 700, 600) == expected
    assert torch.get_num_threads() == 3


def test_fid_needs_no_ids_but_kid_does():
    real, fake = features(30, 4), features(30, 4, seed=1)

    def evaluate(metric, rank=0, ranks=1):
        for rows in em.track(DataLoader(range(30)[rank::ranks], 4), metric, presharded=True):
            filled(metric, real[rows], fake[rows])
        return bits(metric.compute())

    expected = bits(filled(FID(None), real.flip(0), fake).compute())
    assert simulate(3, lambda rank: evaluate(FID(None), rank, 3)) == [expected] * 3
    with pytest.warns(em.InexactWarning, match="order of its rows"):
        simulate(3, lambda rank: evaluate(KID(None, 2, 5), rank, 3))


def test_a_second_compute_takes_the_first_ones_work(monkeypatch):
    metric = filled(FID(None), features(30, 4), features(30, 4, seed=1))
    expected = bits(metric.compute())
    with monkeypatch.context() as patch:
        patch.setattr(FID, "_score", lambda *args: pytest.fail("computed again"))
        assert bits(metric.compute()) == expected
    assert metric.coverage().samples == 60
    metric.update(features(5, 4, seed=2), real=True)
    assert_close(metric.compute(), reference.fid(torch.cat([features(30, 4), features(5, 4, 2)]), features(30, 4, 1)))


@pytest.mark.parametrize("make", [lambda **kw: FID(None, **kw), lambda **kw: KID(None, 3, 5, **kw)], ids=["fid", "kid"])
def test_real_features_outlast_a_reset_and_a_pickle(make):
    real, fake = features(30, 4), features(30, 4, seed=1)
    metric = filled(make(reset_real_features=False), real, real)
    metric.compute()
    metric.reset()
    metric = pickle.loads(pickle.dumps(metric))
    assert all(each.isnan() for each in torch.utils._pytree.tree_leaves(metric(fake, real=False)))
    assert bits(metric.compute()) == bits(filled(make(), real, fake).compute())
    with pytest.raises(em.InputError, match="one flag for the whole batch"):
        metric.update(real, real=torch.ones(30, dtype=torch.bool))


def test_batches_are_joined_so_that_they_do_not_fragment_the_heap():
    metric, rows = KID(None), torch.rand(33, 40, 2048)
    for batch in rows:
        metric.update(batch, real=False)
    assert [len(chunk["features"]) for chunk in metric._state.streams[0].chunks] == [32 * 40, 40]
    assert torch.equal(metric.fake_features[0].float(), rows.flatten(0, 1))


def test_float64_features_that_fit_float32_are_kept_so():
    real, fake = features(100, 64).float().double(), features(100, 64, seed=1)
    sizes = [filled(FID(None), real, each).snapshot()["state"].numel() for each in (fake, fake.float().double())]
    assert sizes[0] - sizes[1] > 0.99 * fake.nbytes / 2
    mixed, parts = torch.cat([real, fake]), FID(None, duplicates="first")
    for rows in torch.arange(200).split(30):
        filled(parts, mixed[rows], mixed[rows] * 2, index=rows)
    filled(parts, mixed[89:101:11], mixed[89:101:11] * 2, index=[89, 100])  # a copy that is kept in the other dtype
    assert bits(parts.compute()) == bits(filled(FID(None), mixed, mixed * 2).compute())


def test_torchmetrics_states_can_be_read():
    real, fake = features(9, 4), features(7, 4, seed=1)
    assert FID(None).real_features_num_samples == 0 and KID(None).fake_features == []
    metric = filled(FID(None), real, fake)
    assert (metric.real_features_num_samples, metric.fake_features_num_samples) == (9, 7)
    assert_close([metric.real_features_sum, metric.fake_features_cov_sum], [real.sum(0), fake.T @ fake])
    assert torch.equal(torch.cat(filled(KID(None), real, fake).fake_features), fake)
    with pytest.raises(em.InputError, match="is a state"):
        metric.real_features_sum = real.sum(0)


@pytest.mark.parametrize(
    ("imgs", "real", "message"),
    [
        (torch.tensor([[0.0, 1, 2, torch.nan]]), True, "must be finite.* row 0"),
        (torch.tensor([[0.0, 1, 2, 1e200]], dtype=torch.float64), False, "must be finite"),
        (torch.zeros(2, 5), True, "number of features was 4"),
        (torch.zeros(2, 3, 2, 2), False, "one vector of features for each image"),
        (torch.zeros(2, 4), 2, "True or False"),
        (torch.zeros(2, 4), "yes", "`real` must be"),
        (torch.zeros(2, 4), [True] * 3, "2 rows"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(imgs, real, message):
    metric = filled(FID(None), features(9, 4), features(7, 4, seed=1))
    before = bits(metric.compute())
    with pytest.raises(em.InputError, match=message):
        metric.update(imgs, real)
    assert bits(metric.compute()) == before


def test_the_two_sets_need_the_same_features():
    with pytest.raises(em.InputError, match="4 features and others 5"):
        filled(FID(None), features(9, 4), features(9, 5))

    def evaluate(rank):
        metric = FID(None)
        metric.update(features(9, 4 + rank), real=bool(rank), index=range(9))
        metric.compute()

    with pytest.raises(em.InputError, match="4 features and others 5"):
        simulate(2, evaluate)


def test_too_few_images_are_refused_and_more_may_follow():
    for metric, message in (FID(None), "More than one sample"), (KID(None, 2, 4), "`subset_size` is 4"):
        with pytest.raises(em.InputError, match=f"{message}.* 9 real and 1 generated"):
            filled(metric, features(9, 4), features(1, 4)).compute()
        metric.update(features(5, 4), real=False)
        assert not any(each.isnan() for each in torch.utils._pytree.tree_leaves(metric.compute()))


def test_slices_select_real_and_generated_images():
    real, fake, sites = features(31, 4), features(31, 4, seed=1), ["a", "b"] * 15 + ["c"]
    with pytest.warns(UserWarning, match="slice 'c'.*More than one sample"):
        found = em.by_slice(filled(FID(None), real, fake, slices={"site": sites}))
    assert bits(found["b"]) == bits(filled(FID(None), real[1::2], fake[1::2]).compute())
    assert found["c"].isnan()


def normal(seed, shift=0.0):
    return torch.randn(60, 12, generator=torch.Generator().manual_seed(seed)) + shift


def test_the_interval_of_fid_is_centered_and_tells_of_the_bias():
    metric = filled(FID(None), normal(0), normal(1))
    with pytest.warns(UserWarning, match="value is biased"):
        estimate = em.interval(metric, replicates=40)
    assert estimate.method == "centered" and estimate.low < estimate.value < estimate.high
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert em.interval(metric, method="centered", replicates=40).to_dict() == estimate.to_dict()
    for method in "bootstrap", "basic":
        with pytest.warns(UserWarning, match='are off. Pass method="centered"'):
            shifted = em.interval(metric, method=method, replicates=40)
        assert not shifted.low < shifted.value < shifted.high
        assert_close(shifted.high - shifted.low, estimate.high - estimate.low)


@pytest.mark.filterwarnings("error")
def test_intervals_and_comparisons_that_need_no_warning():
    mean, _ = em.interval(filled(KID(None, 2, 20), normal(0), normal(1)), replicates=40)
    assert mean.method == "centered" and mean.low < 0 < mean.high
    models = (filled(FID(None), normal(0), normal(1, shift)) for shift in (0, 1))
    found = em.compare(*models, method="centered", replicates=40)
    assert 0 < found.low < found.difference < found.high and found.p_value < 0.05


def test_per_sample_values():
    logits = features(12, 5)
    probabilities, weights = scipy.special.softmax(logits.numpy(), 1), np.arange(12) % 3 + 1
    expected = scipy.stats.entropy(probabilities, np.average(probabilities, 0, weights), axis=1)
    score = SCORE(None, 1)
    score.update(logits, sample_weight=weights)
    assert_close(em.per_sample(score)["value"], expected)
    assert_close(np.exp(np.average(expected, weights=weights)), score.compute()[0])
    score.reset()
    score.update(logits, index=list("abcd"), owner=np.arange(12) // 3)
    expected = scipy.stats.entropy(probabilities, probabilities.mean(0), axis=1)
    assert_close(em.per_sample(score)["value"], expected.reshape(4, 3).mean(1))
    for metric in FID(None), KID(None, 2, 3):
        with pytest.raises(em.InputError, match="no value for a single image"):
            em.per_sample(filled(metric, logits, logits))


def test_a_plot_shows_the_mean():
    metric = filled(KID(None, 2, 3), features(9, 4), features(9, 4, seed=1))
    _, axes = metric.plot()
    assert axes.lines[0].get_ydata().tolist() == [metric.compute()[0].item()]

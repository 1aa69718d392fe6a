import pickle
import random

import numpy as np
import pytest
import torch
import torchmetrics as tm
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance

import exactmetrics as em
from tests.helpers import alone, assert_close, bits, feed, take, with_copies

simulate = em.testing.simulate


def pairs(n=13):
    rng = np.random.default_rng(0)
    return {name: torch.from_numpy(rng.random(n)).float() for name in ("preds", "target")}


class Calls(tm.Metric):
    """Its value is the calls that it got."""

    def __init__(self):
        super().__init__()
        self.add_state("calls", [])

    def update(self, *args, **kwargs):
        self.calls.append([list(args), kwargs])

    def compute(self):
        return repr(self.calls)


class Features(torch.nn.Module):
    num_features = 3

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, images):
        return images.float().mean((2, 3)) * self.weight


@with_copies
def test_chunks_do_not_depend_on_the_batches_and_are_never_empty():
    metric = em.Exact(Calls(), chunk_size=2)
    for rows in [3], [], [2, 0, 1], [0]:
        metric.update(rows, extra={"x": torch.tensor(rows), "unit": "m"}, index=rows)
    expected = [[[rows], {"extra": {"x": torch.tensor(rows), "unit": "m"}}] for rows in ([0, 1], [2, 3])]
    assert metric.compute() == repr(expected)


def test_arguments_by_position_or_name_and_in_ordinary_spellings():
    inputs = pairs(6)
    preds, target = (x.double() for x in inputs.values())
    metric = em.Exact(tm.MeanAbsoluteError())
    metric.update(preds[:2].tolist(), target[:2].numpy())
    metric.update(target=target[2:5].float(), preds=preds[2:5])
    metric.update(preds[5], target=target[5].item())
    assert bits(metric.compute()) == bits(em.Exact(tm.MeanAbsoluteError())(preds, target))


def test_lone_strings_are_one_sample():
    rate, bleu = em.Exact(tm.text.WordErrorRate()), em.Exact(tm.text.BLEUScore(1))
    rate.update("a cat", "a cat", index=0)
    rate.update(["a dog"], "the dog", index=1)
    rate.update(np.array(["a dog"]), ("the dog",), index=[2])
    assert_close(rate.compute(), 1 / 3, 1e-7)
    assert bleu("a cat", ["a dog", "the cat"]) == 1


def test_batches_that_differ_in_trailing_shape():
    rng = np.random.default_rng(0)
    pictures = [torch.from_numpy(rng.random((1, 1, 4 + n // 3 % 2, 5))).float() for n in range(8)]

    def evaluate(rank, ranks):
        metric = em.Exact(tm.image.TotalVariation(reduction="none"))
        for number in DistributedSampler(pictures, ranks, rank):
            metric.update(pictures[number], index=number)
        return metric.compute()

    expected = torch.stack([tm.functional.image.total_variation(picture) for picture in pictures])
    assert_close(evaluate(0, 1), expected, 1e-6)
    assert bits(simulate(3, lambda rank: evaluate(rank, 3))) == [bits(evaluate(0, 1))] * 3


def generative(metric, rank, ranks, way):
    real, fake = torch.from_numpy(np.random.default_rng(0).integers(0, 255, (2, 14, 3, 4, 4), np.uint8))
    loader = DataLoader(range(14), 3, sampler=DistributedSampler(real, ranks, rank), generator=torch.Generator())
    for rows in em.track(loader, metric) if way == "tracked" else loader:
        index = {"index": rows} if way == "indexed" else {}
        metric.update(real[rows], real=True, **index)
        metric.update(fake[rows] // 2, False, **index)
    return metric.compute()


@pytest.mark.parametrize(("way", "replay"), [("tracked", True), ("indexed", True), ("tracked", False)])
def test_an_argument_for_the_whole_call(way, replay):
    def make():
        return FrechetInceptionDistance(Features(), input_img_size=(3, 4, 4))

    results = simulate(3, lambda rank: generative(em.Exact(make(), replay), rank, 3, way))
    assert_close(results[0], generative(make(), 0, 1, "plain"), 1e-6)
    if replay:
        assert bits(results) == [bits(generative(em.Exact(make()), 0, 1, "indexed"))] * 3


@with_copies
def test_a_number_for_the_whole_call_does_not_make_copies_distinct():
    mean = em.Exact(tm.MeanMetric())
    mean.update(torch.tensor([1.0, 4.0]), weight=2, index=[0, 1])
    mean.update(torch.tensor([1.0]), weight=1, index=[0])
    assert mean.compute() == 2.5


@pytest.mark.filterwarnings("ignore:Metric `Kernel")
def test_a_random_metric_is_repeatable():
    def evaluate(rank, ranks):
        metric = em.Exact(KernelInceptionDistance(Features(), subsets=3, subset_size=5))
        torch.manual_seed(rank + ranks)
        return bits(generative(metric, rank, ranks, "tracked"))

    with torch.random.fork_rng():
        assert simulate(3, lambda rank: evaluate(rank, 3)) == [evaluate(0, 1)] * 3


class Draws(tm.MeanMetric):
    def compute(self):
        return torch.rand(()), np.random.random(), random.random()


@pytest.mark.usefixtures("several_threads")
def test_the_global_generators_and_threads_are_left_alone():
    def surroundings():
        return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate(), torch.get_num_threads()

    metric, before = em.Exact(Draws()), surroundings()
    first = metric(torch.ones(3))
    assert bits(metric.compute()) == bits(first)
    assert surroundings() == before
    assert bits(Draws()(1.0)) != bits(first)  # which moves the generators on
    assert bits(metric.compute()) == bits(first)


def test_a_stock_bootstrap_is_repeatable():
    em.testing.assert_rank_invariant(lambda: em.Exact(tm.BootStrapper(tm.MeanSquaredError(), 3)), *pairs().values())


def test_the_thread_count_changes_no_bit():
    inputs, threads, ours, stock = pairs(300_000), torch.get_num_threads(), set(), set()
    try:
        for count in (1, 2, 3, 5):
            torch.set_num_threads(count)
            ours.add(alone(em.Exact(tm.MeanAbsolutePercentageError()), inputs).item())
            stock.add(alone(tm.MeanAbsolutePercentageError(), inputs).item())
    finally:
        torch.set_num_threads(threads)
    assert len(ours) == 1 < len(stock)


def test_inputs_are_private_from_the_caller_and_from_the_metric():
    class Destructive(tm.MeanMetric):
        def update(self, items):
            for item in items:
                super().update(item.pop("x").mul_(2))

    items, template = [{"x": torch.ones(2)}], Destructive()
    metric = em.Exact(template)
    metric.update(items)
    items[0].pop("x").zero_()
    assert metric.compute() == metric.compute() == 2
    assert not template.update_called


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["cat"], ["dog"]),
        (torch.tensor([1]), torch.tensor([2])),
        ([{"boxes": torch.ones(1, 4)}], [{"boxes": torch.ones(2, 4)}]),
        ({"a": torch.ones(1), "b": ["x"]}, {"a": torch.ones(1), "b": ["y"]}),
    ],
)
def test_copies_are_compared_by_their_target(first, second):
    def evaluate(rank, target):
        metric = em.Exact(Calls())
        metric.update(preds=[rank], target=target if rank else first, index=[7])
        metric.compute()
        return metric.coverage().samples

    assert simulate(2, lambda rank: evaluate(rank, first)) == [1, 1]
    with pytest.raises(em.CoverageError, match="id 7"):
        simulate(2, lambda rank: evaluate(rank, second))


@with_copies
def test_copies_may_differ_in_their_ignored_padding():
    metric = em.Exact(tm.text.Perplexity(ignore_index=-100))
    metric.update(torch.zeros(1, 1, 4), [[1]], index=[0])
    metric.update(torch.zeros(2, 2, 4), [[1, -100], [2, 3]], index=[0, 1])
    assert_close(metric.compute(), 4, 1e-6)


def test_an_error_of_the_metric_reaches_every_rank_and_loses_nothing():
    def evaluate(rank):
        metric = em.Exact(tm.R2Score())
        if rank:
            metric.update([1.0], [1.0], index=[0])
        with pytest.raises((ValueError, em.SyncError), match="at least two samples"):
            metric.compute()
        metric.update([2.0], [3.0], index=[1])
        return metric.compute()

    assert simulate(2, evaluate) == [0.5, 0.5]


def test_ranks_must_wrap_the_same_metric():
    with pytest.raises(em.SyncError, match="squared=False"):
        simulate(2, lambda rank: em.Exact(tm.MeanSquaredError(squared=bool(rank))).compute())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: em.Exact(tm.MeanMetric), "instance"),
        (lambda: em.Exact(em.MeanMetric(), replay=False), "exact already"),
        (lambda: em.Exact(tm.MeanMetric(), replay=False).update([1.0], index=[0]), "em.track"),
        (lambda: em.Exact(tm.MeanSquaredError()).update([1.0], [1.0], indx=[0]), r"takes \(preds, target\).*indx"),
        (lambda: em.Exact(Calls()).update([object()]), r"args\[0\]` holds a object"),
        (lambda: em.Exact(Calls()).update([1, 2], x={"y": [1]}), r"x\['y'\]` has 1 rows.*has 2"),
        (lambda: em.Exact(Calls()).update(), "at least one"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(em.InputError, match=message):
        call()


def test_an_exact_metric_may_be_wrapped_too():
    em.testing.assert_rank_invariant(lambda: em.Exact(em.MeanSquaredError()), **pairs())


def test_it_looks_like_its_metric():
    assert em.Exact(tm.R2Score()).higher_is_better is True
    assert pickle.loads(pickle.dumps(em.Exact(tm.MeanSquaredError()))).higher_is_better is False
    matrix = em.Exact(tm.ConfusionMatrix("binary"))
    matrix.update([0, 1, 1], [0, 1, 0])
    assert [text.get_text() for text in matrix.plot(labels=["no", "yes"])[1].texts] == ["1", "1", "0", "1"]
    collection = em.Exact(tm.MetricCollection([tm.MeanSquaredError(), tm.R2Score()]))
    collection.update(**pairs())
    assert len(collection.plot()[1].lines) == 2


# Without replay.


def streaming():
    return em.Exact(tm.CatMetric(), replay=False)


def test_streaming_keeps_no_rows():
    sizes = [
        len(pickle.dumps(feed(em.Exact(tm.MeanSquaredError(), False), pairs(n), batch_size=50))) for n in (50, 999)
    ]
    assert sizes[1] < sizes[0] + 50


@pytest.mark.parametrize(("ranks", "shards", "samples"), [(3, 3, 13), (4, 4, 2), (3, 1, 13), (4, 2, 13)])
def test_streaming_counts_each_sample_once_whatever_the_padding_and_replicas(ranks, shards, samples):
    inputs = {"value": torch.arange(float(samples))}
    for result in simulate(
        ranks, lambda rank: feed(streaming(), inputs, rank % shards, shards, batch_size=2).compute()
    ):
        assert sorted(result.tolist()) == list(range(samples))


def test_streaming_states_can_be_copied_merged_and_stored():
    inputs = {"value": torch.arange(7.0)}
    first, second = (feed(streaming(), inputs, rank, 2) for rank in range(2))
    merged, restored = pickle.loads(pickle.dumps(first)), streaming()
    merged.merge_state(second)
    restored.restore(merged.snapshot())
    assert sorted(restored.compute().tolist()) == list(range(7))


def test_streaming_draws_other_random_numbers_for_each_batch():
    class Noise(tm.CatMetric):
        def update(self, value):
            super().update(torch.rand_like(value))

    inputs = {"value": torch.ones(12)}
    drawn = simulate(2, lambda rank: feed(em.Exact(Noise(), False), inputs, rank, 2, batch_size=2).compute())[0]
    assert len(drawn.unique()) == 12


def test_streaming_forward_clone_and_a_refused_batch():
    inputs, metric = pairs(), em.Exact(tm.MeanSquaredError(), replay=False)
    first, second = take(inputs, range(5)), take(inputs, range(5, 13))
    with torch.inference_mode():
        metric.update(**first)
    twin = metric.clone()
    with pytest.raises(RuntimeError, match="same shape"):
        metric.update(torch.ones(2, 2), torch.ones(2))
    assert_close(metric(**second), tm.MeanSquaredError()(**second), 1e-6)
    assert_close(metric.compute(), tm.MeanSquaredError()(**inputs), 1e-6)
    assert_close(twin.compute(), tm.MeanSquaredError()(**first), 1e-6)

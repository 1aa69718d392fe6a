"""A wrapped metric keeps what the stock one has besides `update` and `compute`, and sheds its faults."""

import pickle
import time
from contextlib import nullcontext
from datetime import timedelta

import numpy as np
import pytest
import torch
import torchmetrics as tm
import transformers
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.inception import InceptionScore
from torchmetrics.segmentation import MeanIoU

import exactmetrics as em
from exactmetrics.distributed import Peers
from exactmetrics.wrappers._shared import generated, replay
from tests.helpers import alone, assert_close, bits, feed, take
from tests.wrappers.stock import Features, one_hot, pictures, uneven

pytestmark = pytest.mark.filterwarnings("ignore:Metric `")
simulate = em.testing.simulate
REAL, FAKE = torch.from_numpy(np.random.default_rng(0).integers(0, 255, (2, 14, 3, 4, 4), np.uint8))
FID = {"input_img_size": (3, 4, 4)}


def test_a_collections_members_stay_apart_after_a_first_batch_on_which_they_agree():
    def make(**options):
        members = {name: tm.JaccardIndex("binary", threshold=cut) for name, cut in (("low", 0.3), ("high", 0.7))}
        return tm.MetricCollection(members, **options)

    metrics = em.Exact(make()), make(compute_groups=False)
    for metric in metrics:
        metric.update(torch.zeros(1, 2, 2), torch.zeros(1, 2, 2).long())
        metric.update(torch.tensor([[[0.5, 0.9, 0.0]]]), torch.tensor([[[1, 1, 0]]]))
    assert metrics[0].compute() == metrics[1].compute() == {"low": 1, "high": 0.5}


def test_streaming_keeps_the_attributes_that_an_update_sets():
    inputs = one_hot(np.random.default_rng(0))
    metric = feed(em.Exact(MeanIoU(), replay=False), inputs, batch_size=2)
    assert_close(metric.compute(), alone(MeanIoU(), inputs), 1e-6)


def test_streaming_warns_where_the_order_matters():
    def evaluate(rank):
        metric = feed(em.Exact(InceptionScore(Features(), splits=3), replay=False), {"imgs": REAL // 40}, rank, 2)
        with pytest.warns(em.InexactWarning, match="order of its samples.*reduce=True"):
            metric.compute()

    simulate(2, evaluate)


class Letters:
    """A tokeniser for BERTScore."""

    def __call__(self, texts, *args, **options):
        ids = torch.tensor([[1, *(ord(letter) % 30 + 2 for letter in text.ljust(4)), 1] for text in texts])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def test_bert_score_with_several_references_scores_every_sample():
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=32, **size)).eval()
    options = {"model": model, "user_tokenizer": Letters(), "max_length": 6}
    inputs = {"preds": [f"a{n}" for n in range(70)], "target": [[f"b{n}", f"a{n // 2}"] for n in range(70)]}
    expected = alone(tm.text.BERTScore(**options), inputs)
    assert len(expected["f1"]) == 70
    for metric in em.BERTScore(**options), em.Exact(tm.text.BERTScore(**options)):
        assert_close(feed(metric, inputs, batch_size=16).compute(), expected, 1e-5)


def test_a_checkpoint_with_the_stock_metrics_network_loads_strictly():
    stock = torch.nn.ModuleDict({"fid": FrechetInceptionDistance(Features(), **FID)})
    stock["fid"].inception.weight.data.mul_(3)
    for metric in (
        em.FrechetInceptionDistance(Features(), **FID),
        em.Exact(FrechetInceptionDistance(Features(), **FID)),
    ):
        ours = torch.nn.ModuleDict({"fid": metric})
        ours.load_state_dict(stock.state_dict())
        assert metric.inception.weight.tolist() == [3, 6, 9]
        ours.load_state_dict(ours.state_dict())


def test_attributes_reach_the_metric():
    inputs = pictures(np.random.default_rng(0))
    expected = alone(tm.image.StructuralSimilarityIndexMeasure(data_range=1.0, k2=0.5), inputs)
    stock = tm.image.StructuralSimilarityIndexMeasure(data_range=1.0)
    for metric in generated.exact_class(type(stock))(data_range=1.0), em.Exact(stock):
        metric.k2 = 0.5
        assert metric.k2 == metric.metric.k2 == 0.5
        assert_close(alone(metric, inputs), expected, 1e-6)
        assert metric.total == metric.metric.total == 7
        with pytest.raises(em.InputError, match="`total` is a state"):
            metric.total = 0


# Without a data range, both keep their images until `compute`.
both_ssims = pytest.mark.parametrize(
    "make",
    [em.StructuralSimilarityIndexMeasure, generated.exact_class(tm.image.StructuralSimilarityIndexMeasure)],
    ids=["native", "replayed"],
)


@both_ssims
def test_an_attribute_that_would_change_earlier_batches_of_a_replay_warns(make):
    metric = make()
    metric.update(**pictures(np.random.default_rng(0)))
    metric.k2 = metric.k2
    with pytest.warns(em.InexactWarning, match="also holds for the batches that have come"):
        metric.k2 = 0.5


def test_what_else_a_stock_class_has():
    assert isinstance(em.SacreBLEUScore(), em.BLEUScore)
    metric = em.MeanIoU()
    metric.update(**one_hot(np.random.default_rng(0)))
    assert metric.num_classes == 3
    em.MeanIoU().restore(metric.snapshot())
    assert em.ROUGEScore(rouge_keys="rouge1")(["a b"], ["a c", "a b"])["rouge1_recall"] == 1
    assert em.WordErrorRate()((text for text in ["a b"]), {1: "a c"}.values()) == 0.5


def test_without_samples_the_value_has_the_stock_keys_and_shape():
    with pytest.warns(em.InexactWarning, match="no sample"):
        assert em.MeanIoU(3, per_class=True).compute().isnan().tolist() == [True] * 3
        assert em.SQuAD().compute().keys() == {"exact_match", "f1"}


def test_arguments_that_the_stock_class_keeps_inside_an_object_are_compared():
    with pytest.raises(em.InputError, match="tokenize='char'"):
        em.SacreBLEUScore(tokenize="char").restore(em.SacreBLEUScore().snapshot())
    with pytest.raises(em.SyncError, match="lowercase"):
        simulate(2, lambda rank: em.TranslationEditRate(lowercase=bool(rank)).compute())
    em.SacreBLEUScore(tokenize="13a").restore(em.SacreBLEUScore().snapshot())


@both_ssims
def test_ssim_takes_its_range_from_the_whole_dataset_in_any_chunks(make):
    inputs, weights = uneven(3, 16, 16)(np.random.default_rng(0)), torch.tensor([1, 1, 1, 1, 1, 1, 0])
    expected = alone(tm.image.StructuralSimilarityIndexMeasure(), take(inputs, range(6)))
    inputs = {"preds": inputs["preds"], "target": inputs["target"] + 9 * (1 - weights).view(-1, 1, 1, 1)}

    def evaluate(rank):
        metric = make(chunk_size=2)
        return feed(metric, {**inputs, "sample_weight": weights}, rank, 8).compute()

    assert_close(simulate(8, evaluate)[7], expected, 1e-6)


@both_ssims
def test_a_replayed_loss_does_not_keep_the_training_set(make, monkeypatch):
    monkeypatch.setattr(generated, "_MOST_TRAINING_ELEMENTS", 30_000)
    preds, target = pictures(np.random.default_rng(0)).values()
    loss, scored = make(), make(differentiable=False)
    values = [(loss(preds.requires_grad_(), target), scored(preds, target))[0] for _ in range(8)]
    assert all(value == values[0] and value.requires_grad for value in values)
    assert len(pickle.dumps(loss)) < 20_000 < len(pickle.dumps(scored))
    assert_close(scored.compute(), values[0].detach(), 1e-6)
    with pytest.raises(em.CoverageError, match="data_range"):
        loss.compute()
    loss.reset()
    assert alone(loss, {"preds": preds, "target": target}) == values[0]


@pytest.mark.parametrize("make", [em.StructuralSimilarityIndexMeasure, em.MeanSquaredLogError])
def test_one_loss_may_serve_training_and_a_tracked_validation(make):
    inputs = pictures(np.random.default_rng(0))
    loss, expected, sizes = make(), make()(**inputs), []
    for _ in range(3):
        for rows in em.track(DataLoader(range(7), 7), loss):
            assert loss(**take(inputs, rows)) == expected
        assert loss(**inputs) == expected
        sizes.append(sum(stream.rows for stream in loss._state.streams))
    assert sizes == [7] * 3
    for call in loss.compute, loss.snapshot, pickle.loads(pickle.dumps(loss)).compute:
        with pytest.raises(em.CoverageError, match="forward was called in several ways"):
            call()


# Real and generated images.

every_fid = pytest.mark.parametrize(
    "make",
    [
        lambda **options: em.FrechetInceptionDistance(Features(), **FID, **options),
        lambda **options: em.Exact(FrechetInceptionDistance(Features(), **FID, **options)),
    ],
    ids=["reduced", "replayed"],
)


def stock_fid(real, fake):
    metric = FrechetInceptionDistance(Features().eval(), **FID)
    metric.update(real, real=True)
    metric.update(fake, real=False)
    return metric.compute()


def with_real_images(metric, rank=0, ranks=1):
    for rows in em.track(DataLoader(range(14), 3, sampler=DistributedSampler(REAL, ranks, rank)), metric):
        metric.update(REAL[rows], real=True)
    return metric


@every_fid
@pytest.mark.parametrize("with_ids", [False, True])
def test_real_images_in_the_loop_and_generated_ones_after_it(make, with_ids):
    def evaluate(rank, ranks):
        metric, rows = with_real_images(make(), rank, ranks), torch.arange(12).chunk(ranks)[rank]
        metric.update(FAKE[rows] // 2, real=False, **{"index": rows} if with_ids else {})
        return metric.compute()

    assert_close(evaluate(0, 1), stock_fid(REAL, FAKE[:12] // 2), 1e-5)
    with nullcontext() if with_ids else pytest.warns(em.InexactWarning, match="nothing to say who they are"):
        assert bits(simulate(3, lambda rank: evaluate(rank, 3))) == [bits(evaluate(0, 1))] * 3


@every_fid
def test_real_features_outlast_a_reset_if_asked_to(make):
    def evaluate(rank, ranks):
        metric, values = with_real_images(make(reset_real_features=False), rank, ranks), []
        for divisor in 2, 3:
            for rows in em.track(DataLoader(range(14), 3, sampler=DistributedSampler(FAKE, ranks, rank)), metric):
                metric.update(FAKE[rows] // divisor, real=False)
            values.append(metric.compute())
            metric.reset()
        return values

    assert_close(evaluate(0, 1), [stock_fid(REAL, FAKE // divisor) for divisor in (2, 3)], 1e-5)
    assert bits(simulate(3, lambda rank: evaluate(rank, 3))) == [bits(evaluate(0, 1))] * 3
    forgetful = with_real_images(make())
    forgetful.reset()
    forgetful.update(FAKE, real=False)
    with pytest.raises(RuntimeError, match="More than one sample"):
        forgetful.compute()


def test_real_images_that_are_kept_and_fed_again_get_advice_that_fits():
    metric = with_real_images(em.FrechetInceptionDistance(Features(), **FID, reset_real_features=False))
    metric.reset()
    with_real_images(metric).update(FAKE, real=False)
    with pytest.warns(em.InexactWarning, match="feed them once"):
        metric.compute()


@every_fid
def test_real_features_are_stored_and_merged(make):
    first, second = (with_real_images(make(), rank, 2) for rank in range(2))
    merged, restored = pickle.loads(pickle.dumps(first)), make()
    merged.merge_state(second)
    restored.restore(merged.snapshot())
    restored.update(FAKE // 2, real=False)
    assert_close(restored.compute(), stock_fid(REAL, FAKE // 2), 1e-5)


# Long replays.


class Slow(tm.MeanMetric):
    def compute(self):
        time.sleep(4)
        return super().compute()


def slow_replay(rank):
    group = torch.distributed.new_group(timeout=timedelta(seconds=2))
    metric = em.Exact(Slow(), timeout=60, process_group=group)
    metric.update([float(rank)], index=[rank])
    return metric.compute().item()


def test_a_replay_may_outlast_the_groups_timeout(pool):
    assert pool.run(2, slow_replay) == [0.5, 0.5]


def test_rows_reach_rank_0_in_bounded_pieces(monkeypatch):
    monkeypatch.setattr(replay, "_PIECE_ELEMENTS", 400)
    received, on_first_rank = [], Peers.on_first_rank

    def recording(self, value):
        parts = on_first_rank(self, value)
        received.append(sum(column.numel() for rank in parts for part in rank for column in part.values()))
        return parts

    monkeypatch.setattr(Peers, "on_first_rank", recording)
    inputs = {"value": torch.arange(5000.0).reshape(100, 50)}
    results = simulate(3, lambda rank: feed(em.Exact(tm.CatMetric(), chunk_size=4), inputs, rank, 3).compute())
    assert torch.equal(results[2].float(), inputs["value"])
    assert sum(received) == 5000 and max(received) <= 400

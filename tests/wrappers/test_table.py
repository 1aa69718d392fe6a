"""Proves the table of reducible classes against replay, and checks the generated classes against the stock ones."""

import os
import pickle
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics as tm
import transformers

import exactmetrics as em
from exactmetrics.core.compat.twins import stock_class
from exactmetrics.wrappers._shared import stock_classes
from exactmetrics.wrappers._shared.generated import exact_class
from tests.helpers import alone, assert_close, bits, feed, take
from tests.wrappers import vision
from tests.wrappers.stock import LOOK_AT_THE_BATCH, REDUCED, REPLAYED, Features, N, made, sentences, signals

pytestmark = pytest.mark.filterwarnings("ignore:Metric `", "ignore:Sparse invariant")
simulate = em.testing.simulate


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case[0])


@over(REDUCED)
def test_reducing_equals_replay_in_one_chunk_and_in_several(case):
    vision.prove(*made(case))


@over(REDUCED + REPLAYED)
def test_the_same_bits_for_any_split(case):
    make, _, inputs = made(case)
    expected = bits(alone(make(), inputs))
    for ranks, way in (3, "tracked"), (2, "indexed"):
        results = simulate(ranks, lambda rank: feed(make(), inputs, rank, ranks, way, 2).compute())  # noqa: B023
        assert bits(results) == [expected] * ranks


def in_three_processes(rank):
    ways = ["tracked", "indexed"]
    return [
        bits(feed(make(), inputs, rank, 3, ways[number % 2], batch_size=2).compute())
        for number, (make, _, inputs) in enumerate(map(made, REDUCED + REPLAYED))
    ]


def test_in_real_processes(pool):
    expected = [bits(alone(make(), inputs)) for make, _, inputs in map(made, REDUCED + REPLAYED)]
    assert pool.run(3, in_three_processes) == [expected] * 3


@over(REPLAYED)
def test_a_replayed_class_has_the_stock_value(case):
    make, stock, inputs = made(case)
    assert not make().reduce
    assert_close(alone(make(), inputs), alone(stock(), inputs), 1e-6)


@over(LOOK_AT_THE_BATCH)
def test_the_proof_fails_for_a_class_that_looks_at_its_batch_and_reducing_it_warns(case):
    _, stock, inputs = made(case)
    with pytest.warns(em.InexactWarning, match="depends on the batch as a whole"):
        reduced = alone(em.Exact(stock(), reduce=True), inputs)
    assert abs(reduced / alone(em.Exact(stock()), inputs) - 1) > 1e-3


@over(REDUCED)
def test_weights_repeat_and_slices_select(case):
    make, _, inputs = made(case)
    weights, odd = torch.arange(N) % 3, torch.arange(N) % 2
    repeated = take(inputs, torch.arange(N).repeat_interleave(weights))
    assert bits(alone(make(), {**inputs, "sample_weight": weights})) == bits(alone(make(), repeated))
    sliced = make()
    sliced.update(**inputs, slices={"odd": odd})
    sliced = pickle.loads(pickle.dumps(sliced))
    found = em.by_slice(sliced, "odd")
    found = {key: each[1] for key, each in found.items()} if type(found) is dict else found[1]
    assert bits(found) == bits(alone(make(), take(inputs, range(1, N, 2))))


GENERATIVE = [
    ("FrechetInceptionDistance", {"input_img_size": (3, 4, 4)}),
    ("KernelInceptionDistance", {"subsets": 3, "subset_size": 5}),
    ("MemorizationInformedFrechetInceptionDistance", {}),
]


@over(GENERATIVE)
def test_the_generative_metrics(case):
    cls = exact_class(stock_class(getattr(em, case[0])))
    real, fake = signals(3, 4, 4)(np.random.default_rng(0)).values()

    def value(metric, rank=0, ranks=1):
        for rows in torch.arange(N)[rank::ranks].split(2):
            metric.update(real[rows], real=True, index=rows)
            metric.update(fake[rows].flip(1), False, index=rows)
        return metric.compute()

    reduced = value(cls(Features(), **case[1]))
    assert cls(Features(), **case[1]).reduce
    for size in 2, N:
        assert_close(reduced, value(em.Exact(cls._stock_class(Features(), **case[1]), chunk_size=size)), 1e-5)
    assert bits(simulate(3, lambda rank: value(cls(Features(), **case[1]), rank, 3))) == [bits(reduced)] * 3


def correlation(*args, **kwargs):
    """Stands in for a package's score of one pair of waveforms."""
    return np.corrcoef(*(each for each in args if isinstance(each, np.ndarray)))[0, 1]


SPEECH = [
    ("PerceptualEvaluationSpeechQuality", {"fs": 8000, "mode": "nb"}, signals(64)),
    ("ShortTimeObjectiveIntelligibility", {"fs": 8000}, signals(64)),
]


@over(SPEECH)
def test_the_speech_metrics_around_a_mock_of_their_package(case, monkeypatch):
    module, package, flag = ("pesq", "pesq", "_PESQ") if "mode" in case[1] else ("stoi", "pystoi", "_PYSTOI")
    monkeypatch.setitem(sys.modules, package, types.SimpleNamespace(pesq=correlation, stoi=correlation))
    getattr(em, case[0])
    for home in "audio", "functional.audio":
        monkeypatch.setattr(sys.modules[f"torchmetrics.{home}.{module}"], f"{flag}_AVAILABLE", True)
    vision.prove(*made(case))


class Processor:
    """For CLIP: an image as it is, and a text as its letters."""

    def __call__(self, images=None, text=None, **options):
        if images is not None:
            return {"pixel_values": torch.stack(list(images)).float()}
        rows = [torch.tensor([*(ord(letter) % 30 for letter in each[:12]), 31]) for each in text]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
        return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


class Clip(transformers.CLIPModel):
    """Returns features as tensors, as TorchMetrics expects."""

    def get_image_features(self, *args, **kwargs):
        found = super().get_image_features(*args, **kwargs)
        return getattr(found, "pooler_output", found)

    def get_text_features(self, *args, **kwargs):
        found = super().get_text_features(*args, **kwargs)
        return getattr(found, "pooler_output", found) + 1


def small_clip():
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {**size, "vocab_size": 32, "eos_token_id": 31, "bos_token_id": 30}
    config = transformers.CLIPConfig(
        text_config=text, vision_config={**size, "image_size": 4, "patch_size": 2}, projection_dim=4
    )
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return Clip(config).eval(), Processor()


def captioned(rng):
    return {"source": signals(3, 4, 4)(rng)["preds"], "target": sentences(rng)["target"]}


CLIP = [
    ("CLIPScore", {"model_name_or_path": small_clip}, captioned),
    ("CLIPImageQualityAssessment", {"model_name_or_path": small_clip}, signals(3, 4, 4, names=["images"])),
]


@over(CLIP)
def test_the_clip_metrics_on_a_small_model(case):
    vision.prove(*made(case))


def test_the_metrics_that_need_torchvision():
    """In a process of its own, which alone sees the torchvision that `make test` puts beside the environment."""
    root = Path(__file__).parents[2]
    path = os.pathsep.join([str(root), str(Path(sys.prefix) / "vision")])
    script = [sys.executable, "-m", "tests.wrappers.vision"]
    result = subprocess.run(script, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("agrees with pycocotools\n")


def test_every_entry_of_the_table_is_proved():
    assert {case[0] for case in REDUCED + GENERATIVE + SPEECH + CLIP + vision.CASES} == set(stock_classes._REDUCIBLE)


def test_a_subclass_with_its_own_update_is_not_in_the_table():
    class Own(tm.text.WordErrorRate):
        def update(self, preds, target):
            super().update(preds[:1], target[:1])

    assert stock_classes.is_reducible(tm.text.WordErrorRate()) and not stock_classes.is_reducible(Own())

"""What the drawn cases of the kernels for scores do not reach: threads, blocks, layouts and the choice of a sort."""

from functools import partial

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.kernels import cross_entropy, extension, sorted_counts, sorting
from tests.helpers import bits
from tests.kernels import score_cases

LEVELS = [None, *extension.LEVELS]


@pytest.mark.extension
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_negatives_are_counted_alike_in_any_blocks_and_threads(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(sorted_counts, "_WORTH_A_THREAD", 500)
    monkeypatch.setattr(sorted_counts, "_IN_CACHE", 300)
    for pieces, thresholds in score_cases.pieces_and_thresholds():
        negatives = np.sort(np.concatenate([scores[labels == 0].astype(float) for scores, labels in pieces]))
        below, up_to = (negatives.searchsorted(thresholds, side) for side in ("left", "right"))
        expected = np.concatenate([len(negatives) - below, up_to - below, [len(negatives)]])
        for level in LEVELS if 1000 <= len(pieces[0][0]) <= 5000 else LEVELS[-1:]:
            with extension.using(level):
                assert np.array_equal(sorted_counts.count_negatives(pieces, thresholds), expected), level


@pytest.mark.parametrize("name", ["BinaryROC", "BinaryAveragePrecision"])
def test_the_choice_of_a_sort_changes_no_bit(name, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    preds, target = torch.randn(20_000, generator=generator).round(decimals=3), torch.arange(20_000) % 2
    results = []
    for slow in False, True:
        monkeypatch.setattr(sorting, "_numpy_is_slow", lambda *_, slow=slow: slow)
        results.append(bits(getattr(em, name)()(preds, target)))
    assert results[0] == results[1]


@pytest.mark.extension
@pytest.mark.parametrize("dtype", score_cases.DTYPES)
def test_token_losses_are_alike_in_any_layout_and_threads(dtype, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    whole = torch.randn(3, 9, 700, generator=generator).to(dtype)
    target, before = torch.randint(350, (3, 8), generator=generator), torch.get_num_threads()
    monkeypatch.setattr(cross_entropy, "_WORTH_A_THREAD", 1000)
    monkeypatch.setattr(cross_entropy, "_IN_CACHE", 1500)
    for logits in whole[:, :-1], whole[:, 1:, 7:-9], whole[:, 1:, ::2], whole[:1, :1].expand(3, 8, -1):
        with extension.using(None):
            expected = cross_entropy.token_losses(logits, target, target > 50)
        try:
            for threads in 1, 3:
                torch.set_num_threads(threads)
                with torch.inference_mode():
                    assert torch.equal(cross_entropy.token_losses(logits, target, target > 50), expected)
                assert torch.get_num_threads() == threads
        finally:
            torch.set_num_threads(before)


@pytest.mark.parametrize("indexed", [False, True])
def test_calibration_error_has_one_state_at_every_level(indexed):
    """The caller reuses its buffers, and some batches are left to the reference."""
    generator = torch.Generator().manual_seed(0)
    logits, target = torch.randn(40, 50, 4, generator=generator), torch.randint(-1, 4, (40, 50), generator=generator)
    logits[::7][target[::7] == -1] = torch.nan
    states = []
    for level in LEVELS:
        metric, buffer = em.MulticlassCalibrationError(4, ignore_index=-1), torch.empty(50, 4)
        with extension.using(level):
            for preds, labels, index in zip(logits, target, torch.arange(2000).view(40, 50), strict=True):
                metric.update(buffer.copy_(preds), labels, index=index if indexed else None)
            states.append((metric.compute().item(), metric.snapshot()["state"].numpy().tobytes()))
    assert states == states[:1] * len(LEVELS)


@pytest.mark.parametrize(
    ("preds", "target", "message"),
    [
        ([0.5, torch.nan], [0, 1], "NaN"),
        ([0.5, 0.5], [0, 2], "labels"),
        ([0.5, 0.5], [-1, 1], "labels"),
        ([0.5, 0.5], [0.5, 1.0], "whole numbers"),
        ([0.5, 1.5], [0, 1], "probabilities"),
        ([[0.5, -torch.nan], [0.5, 0.5]], [0, 1], "NaN"),
        ([[0.5, 0.5], [0.5, 0.5]], [0, 2], "labels"),
        ([[0.5, 0.5], [-0.5, 0.5]], [0, 1], "probabilities"),
    ],
)
def test_calibration_error_refuses_bad_batches_at_every_level(preds, target, message):
    task = "multiclass" if isinstance(preds[0], list) else "binary"
    for level in LEVELS:
        with extension.using(level), pytest.raises(em.InputError, match=message):
            em.CalibrationError(task, num_classes=2, from_logits=False).update(
                torch.tensor(preds), torch.tensor(target)
            )


def test_calibration_error_takes_labels_that_the_extension_cannot():
    preds, target = torch.tensor([0.25, 0.5, 0.75]), torch.tensor([0, 1, 1])
    expected = em.BinaryCalibrationError()(preds, target)
    assert em.BinaryCalibrationError(ignore_index=2**64 - 1)(preds, target) == expected
    assert em.BinaryCalibrationError(validate_args=False)(preds, target.to(torch.float8_e5m2)) == expected


@pytest.mark.parametrize("name", ["AUROC", "AveragePrecision", "ROC", "EER"])
@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel"])
def test_curves_have_the_same_bits_at_every_level_and_on_several_ranks(name, task):
    generator = torch.Generator().manual_seed(0)
    preds = torch.randn(6000, 3, generator=generator).round(decimals=2)
    target = torch.randint(-1, 2, (6000, 3), generator=generator)
    target = target.sum(1).clamp(-1, 2) if task == "multiclass" else target
    averages = [{}, {"average": "micro"}] if task == "multiclass" and name == "EER" else [{}]

    def evaluate(rank, ranks, options):
        metric = getattr(em, name)(task=task, num_classes=3, num_labels=3, ignore_index=-1, **options)
        first, second = torch.arange(rank, 6000, ranks).chunk(2)
        metric.update(preds[first], target[first], index=first)
        metric.update(preds[second].double(), target[second], index=second)
        return bits(metric.compute())

    for options in averages:
        results = []
        for level in LEVELS:
            with extension.using(level):
                results += [
                    evaluate(0, 1, options),
                    *em.testing.simulate(2, partial(evaluate, ranks=2, options=options)),
                ]
        assert results == results[:1] * len(results)


def test_inputs_need_not_be_aligned():
    def shifted(values):
        raw = bytearray(1) + values.numpy().tobytes()
        return torch.frombuffer(raw, dtype=values.dtype, offset=1).view(values.shape)

    logits, target = torch.arange(24.0).view(2, 3, 4).sin(), torch.arange(6).view(2, 3) % 4
    for make, inputs in (
        (em.Perplexity, (logits, target)),
        (partial(em.MulticlassCalibrationError, 4), (logits[0], target[0])),
    ):
        assert bits(make()(*map(shifted, inputs))) == bits(make()(*inputs))

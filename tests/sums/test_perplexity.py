import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import exactmetrics as em
from tests.helpers import assert_close, bits, with_copies


def tokens(batch, length, vocabulary):
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(batch, length, vocabulary, generator=generator)
    return logits, torch.randint(vocabulary, (batch, length), generator=generator)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_long_rows_give_the_same_bits_in_any_batch_layout_and_thread_count(dtype):
    logits, target = tokens(5, 3, 70_001)
    logits = logits.to(dtype)
    expected, threads = em.Perplexity()(logits, target), torch.get_num_threads()
    assert_close(expected, torch.nn.functional.cross_entropy(logits.double().mT, target).exp())
    try:
        for count, layout in (1, logits.mT.contiguous().mT), (3, logits):
            torch.set_num_threads(count)
            metric = em.Perplexity()
            for row in (4, 0, 2, 1, 3):
                for token in slice(1), slice(1, 3):
                    metric.update(layout[row : row + 1, token], target[row : row + 1, token])
            assert bits(metric.compute()) == bits(expected)
    finally:
        torch.set_num_threads(threads)


def test_the_logits_are_neither_copied_whole_nor_changed():
    logits, target = tokens(2, 41, 50_000)
    logits, before, sizes = logits.double(), logits.double(), []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not operation.is_view:
                sizes.append(result.nbytes)
            return result

    with Allocations():
        em.Perplexity().update(logits[:, :-1], target[:, 1:])
    assert 0 < max(sizes) < logits.nbytes / 8
    assert torch.equal(logits, before)


@with_copies
def test_copies_may_be_padded_to_other_lengths():
    logits, target = tokens(2, 200, 5)
    target[0, 3:], logits[0, 3:] = -100, math.nan

    def run(rank):
        metric = em.Perplexity(-100)
        if rank == 0:
            metric.update(logits[:1, :3], target[:1, :3], index=[0])
        else:
            metric.update(logits, target, index=[0, 1])
        return bits(metric.compute())

    assert em.testing.simulate(2, run) == [bits(em.Perplexity(-100)(logits, target))] * 2


def test_extremes():
    logits = torch.tensor([[[0.0, -200.0, -math.inf, -1e4]]])
    assert em.Perplexity()(logits, [[0]]) == 1
    assert_close(em.Perplexity()(logits, [[1]]), math.exp(200))
    assert em.Perplexity()(logits, [[2]]) == em.Perplexity()(logits, [[3]]) == math.inf
    assert em.Perplexity(0)(logits, [[0]]).isnan()


def test_ordinary_spellings():
    logits, target = tokens(3, 4, 6)
    expected = bits(em.Perplexity()(logits, target))
    for inputs in (logits.tolist(), target.tolist()), (logits.double(), target.float()), (logits, target.byte()):
        assert bits(em.Perplexity()(*inputs)) == expected


def test_bad_input():
    logits, target = tokens(3, 4, 6)
    with pytest.raises(em.InputError, match=r"\(3, 6, 4\) and \(3, 4\).*vocabulary last"):
        em.Perplexity().update(logits.mT, target)
    with pytest.raises(em.InputError, match="shift both"):
        em.Perplexity().update(logits, target[:, 1:])
    logits[1, 2, 5] = math.nan
    with pytest.raises(em.InputError, match=r"NaN.*row 1"):
        em.Perplexity().update(logits, target)
    target[2, 0] = -100
    with pytest.raises(em.InputError, match=r"0 to 5.*row 2.*-100.*ignore_index"):
        em.Perplexity().update(logits, target)


def test_update_need_not_wait_for_the_device():
    metric = em.Perplexity(-100, validate_args=False)
    metric.update(*(tensor.to("meta") for tensor in tokens(3, 4, 6)))
    assert metric.update_count == 1

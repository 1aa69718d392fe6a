"""Where a metric keeps its state and puts its result."""

import pickle

import pytest
import torch

import exactmetrics as em
from tests.helpers import bits


def test_compute_on_cpu_keeps_rows_off_the_gpu(cuda):
    scores, labels = torch.rand(10**6, device=cuda), torch.randint(2, (10**6,), device=cuda)
    metric, before = em.AveragePrecision(task="binary", compute_on_cpu=True).to(cuda), torch.cuda.memory_allocated()
    metric.update(scores, labels)
    assert torch.cuda.memory_allocated() - before < 2**16
    assert metric.compute().is_cuda


def devices_of_rows(metric):
    return {chunk["embeddings"].device.type for stream in metric._state.streams for chunk in stream.chunks}


def fed(metric, device, start=0):
    ids = torch.arange(start, start + 20)
    metric.update(torch.stack([ids.cos(), ids.sin()], 1).to(device), (ids % 3).to(device), index=ids)
    return metric


@pytest.mark.parametrize("compute_on_cpu", [False, True])
def test_restored_rows_follow_the_inputs_of_a_metric_that_was_never_moved(device, compute_on_cpu):
    expected, snapshot = fed(fed(em.RecallAtK(), "cpu"), "cpu", 20).compute(), fed(em.RecallAtK(), "cpu").snapshot()
    metric, place = em.RecallAtK(compute_on_cpu=compute_on_cpu), {"cpu" if compute_on_cpu else device}
    metric.restore(snapshot)
    assert devices_of_rows(fed(metric, device, 20)) == place
    assert bits(metric.compute()) == bits(expected) and metric.compute().is_cpu
    metric.restore(snapshot)
    assert devices_of_rows(metric) == place


def test_a_cast_leaves_the_rows_and_a_move_takes_them(device):
    model = torch.nn.Sequential(fed(em.RecallAtK(), device))
    assert devices_of_rows(model.double()[0]) == {device} and model[0].device.type == "cpu"
    assert devices_of_rows(model.cpu()[0]) == {"cpu"}
    assert devices_of_rows(model.to(device)[0]) == {device} == {model[0].compute().device.type}


def test_a_pickle_does_not_need_the_device_of_the_inputs(device):
    copy = pickle.loads(pickle.dumps(metric := fed(em.RecallAtK(), device)))
    copy.restore(copy.snapshot())
    assert devices_of_rows(copy) == {"cpu"} and copy.compute() == metric.compute()

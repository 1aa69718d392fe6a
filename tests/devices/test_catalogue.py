"""Every row of the catalogue on a device."""

import pytest
import torch

import exactmetrics as em
from exactmetrics._nested import leaves
from tests.catalogue.test_statistics import by_unit, has_no_interval, random_weights, takes_real_weights
from tests.devices.helpers import WAYS, assert_agrees, every_row, on, rows_where, update_in_every_way, validates
from tests.helpers import alone, bits, feed


@every_row
def test_the_device_agrees_with_the_cpu_and_with_itself(device, row):
    inputs = on(device, row.inputs())
    expected = alone(row.make().to(device), inputs)
    assert_agrees(device, expected, alone(row.make(), on("cpu", inputs)))
    for way in WAYS[1:]:
        assert bits(feed(row.make().to(device), inputs, way=way, batch_size=20).compute()) == bits(expected)


@rows_where(lambda row: row.cls is not em.Collect)
@pytest.mark.filterwarnings("ignore:.*(hold no|undefined in|clusters)")
def test_statistics_agree_with_the_cpu(device, row):
    inputs = on("cpu", on(device, row.inputs()))
    keys = by_unit(inputs, torch.arange(99))
    weights = random_weights(inputs, whole=not takes_real_weights(row)).float()
    batch = {**inputs, "sample_weight": weights, "cluster": keys, "slices": {"odd": keys % 2}}

    def evaluate(device):
        metric = row.make().to(device)
        metric.update(**on(device, batch))
        found = [metric.compute(), em.by_slice(metric)]
        if not has_no_interval(row):
            estimates = [em.interval(metric, replicates=3), em.compare(metric, metric, replicates=3)]
            found += [each.low for _, each in leaves(estimates)]
        return found

    assert_agrees(device, evaluate(device), evaluate("cpu"))


@rows_where(validates)
def test_update_does_not_wait_for_the_gpu(cuda, row):
    def watch(call):
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    update_in_every_way(row, cuda, watch)

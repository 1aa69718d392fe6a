"""Every row of the catalogue on a device."""

import pytest
import torch

import exactmetrics as em
from exactmetrics._nested import leaves
from tests.catalogue.test_statistics import by_unit, has_no_interval, random_weights, takes_real_weights
from tests.devices.helpers import (
    WAYS,
    assert_agrees,
    every_row,
    made_for,
    on,
    rows_where,
    update_in_every_way,
    validates,
)
from tests.helpers import alone, bits, count, feed, take


@every_row
def test_the_device_agrees_with_the_cpu_and_with_itself(device, row):
    inputs = on(device, row.inputs())
    expected = alone(made_for(device, row).to(device), inputs)
    assert_agrees(device, expected, alone(made_for(device, row), on("cpu", inputs)))
    for way in WAYS[1:]:
        assert bits(feed(made_for(device, row).to(device), inputs, way=way, batch_size=20).compute()) == bits(expected)


@every_row
@pytest.mark.filterwarnings("ignore:.*(hold no|undefined in)")
def test_forward_and_a_snapshot_in_deterministic_mode(device, deterministic, row):
    """The first metric is on the device. The one that takes over from it was never moved."""
    inputs = on("cpu", on(device, row.inputs()))
    early, late = ({**take(inputs, rows), "index": rows} for rows in torch.arange(count(inputs)).chunk(2))

    def evaluate(place):
        first, second = made_for(device, row).to(place), made_for(device, row)
        step = first(**on(place, early))
        assert {leaf.device.type for _, leaf in leaves(step) if torch.is_tensor(leaf)} <= {place}
        second.restore(first.snapshot())
        return step, alone(second, on(place, late))

    assert_agrees(device, evaluate(device), evaluate("cpu"))


@rows_where(lambda row: row.cls is not em.Collect)
@pytest.mark.filterwarnings("ignore:.*(hold no|undefined in|clusters)")
def test_statistics_in_deterministic_mode(device, deterministic, row):
    inputs = on("cpu", on(device, row.inputs()))
    keys = by_unit(inputs, torch.arange(99))
    weights = random_weights(inputs, whole=not takes_real_weights(row)).float()
    batch = {**inputs, "sample_weight": weights, "cluster": keys, "slices": {"odd": keys % 2}}

    def evaluate(place):
        metric = made_for(device, row).to(place)
        metric.update(**on(place, batch))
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

"""The segmentation metrics on a device, in every form of input."""

import pytest
import torch

import exactmetrics as em
from tests.devices.helpers import assert_agrees, on
from tests.devices.standin import counted
from tests.helpers import alone
from tests.segmentation.test_values import batch, every_form


@every_form
@pytest.mark.parametrize("ignore", [None, 0, 255])
def test_the_device_agrees_with_the_cpu(device, form, ignore):
    inputs, options = batch(form, 4, 5)
    options.update(per_class=True, ignore_index=ignore)
    expected = alone(em.MeanIoU(**options), inputs)
    assert_agrees(device, alone(em.MeanIoU(**options).to(device), on(device, inputs)), expected)
    assert_agrees(device, alone(em.MeanIoU(**options), {**inputs, "preds": on(device, inputs["preds"])}), expected)


def test_a_label_out_of_range_is_named(device):
    labels = torch.tensor([[[0, 1]], [[1, 255]]], device=device)
    with pytest.raises(em.InputError, match="row 1 of this batch holds 255"):
        em.MeanIoU(2, input_format="index").update(labels % 2, labels)


@pytest.mark.standin
@every_form
def test_an_update_waits_once_and_brings_only_counts_to_the_host(cuda, form):
    inputs, options = batch(form, 32, 32)
    metric, inputs = em.MeanIoU(**options, ignore_index=255).to(cuda), on(cuda, inputs)
    with counted() as counts:
        metric.update(**inputs)
    assert counts.waits == 1 and counts.to_host < 2000, str(counts)

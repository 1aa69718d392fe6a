"""`MeanAveragePrecision` on a device."""

import numpy as np
import pytest
import torch

import exactmetrics as em
from tests.detection.reference import encode, scenes
from tests.detection.test_values import changed
from tests.devices.helpers import assert_agrees, on
from tests.devices.standin import counted
from tests.helpers import alone


def make(**options):
    return em.MeanAveragePrecision(iou_type=("bbox", "segm"), **options)


# Encoded masks need pycocotools, which a machine with a GPU need not have.
@pytest.mark.parametrize("encoded", [False, pytest.param(True, marks=pytest.mark.standin)])
def test_predictions_on_the_device_meet_targets_in_any_form_on_the_host(device, encoded):
    inputs = changed(scenes(np.random.default_rng(0), 6, masks=True), "scores", torch.Tensor.bfloat16, ["preds"])
    expected, preds = alone(make(), inputs), on(device, inputs["preds"])
    target = (changed(inputs, "masks", lambda masks: list(map(encode, masks))) if encoded else inputs)["target"]
    assert_agrees(device, make(keep_masks=True).to(device)(preds, target), expected)


@pytest.mark.standin
def test_an_update_waits_once_and_brings_no_mask_to_the_host(cuda):
    metric, inputs = make().to(cuda), on(cuda, scenes(np.random.default_rng(0), 6, masks=True))
    with counted() as counts:
        metric.update(**inputs)
    assert counts.waits == 1 and counts.to_host < 5000, str(counts)


def test_a_metric_that_was_never_moved_syncs_on_the_device_of_its_inputs(cuda):
    metric, inputs = em.MeanAveragePrecision(), on(cuda, scenes(np.random.default_rng(0), 2))
    metric.update(**inputs)
    assert metric._working_device() == inputs["preds"][0]["scores"].device

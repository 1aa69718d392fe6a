"""FID's network on a device, where a plain one runs in batches of a fixed size."""

import pytest
import torch
from torch import nn

import exactmetrics as em
from tests.devices.standin import counted
from tests.helpers import assert_close, bits
from tests.image.test_feature_networks import FAKE, REAL, convolutional, fed


def batch_statistics():
    return nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False), *convolutional())


@pytest.mark.parametrize("make", [convolutional, batch_statistics])
def test_a_network_gives_the_same_bits_for_any_batches(device, make, deterministic):
    values = [
        fed(em.FrechetInceptionDistance(make()).to(device), real.to(device), FAKE.to(device), batch_size).compute()
        for real, batch_size in ((REAL, 19), (REAL, 1), (REAL.flip(0), 7))
    ]
    assert bits(values) == [bits(values[0])] * 3
    assert_close(values[0], fed(em.FrechetInceptionDistance(make())).compute(), 1e-3)  # convolutions may use TF32


@pytest.mark.standin
def test_members_that_share_a_plain_network_run_it_on_batches_and_wait_once(device):
    network = nn.Sequential(nn.AvgPool2d(4), nn.Flatten())
    members = [em.FrechetInceptionDistance(network), em.KernelInceptionDistance(network)]
    shared, images = em.wrappers.FeatureShare(members).to(device), torch.rand(64, 3, 8, 8).to(device)
    shared.update(images, real=True)
    with counted() as counts:
        shared.update(images, real=True)
    assert counts.waits == len(members) and counts.operators < len(images), counts

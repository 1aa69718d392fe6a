"""Comparisons and feeding loops that the tests share."""

from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import exactmetrics as em

needs_torchscript = pytest.mark.xfail(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript", raises=AttributeError, strict=True
)
# For tests of what happens to copies, which feed them to one process in place of a second rank.
with_copies = pytest.mark.filterwarnings("ignore:.*one process has no padding")


def bits(value):
    """A form in which `==` compares structure, dtypes, shapes and every bit."""
    if isinstance(value, Mapping):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [bits(item) for item in value]
    if isinstance(value, torch.Tensor):
        numbers = value.flatten().tolist()
        return value.dtype, tuple(value.shape), [x.hex() if isinstance(x, float) else x for x in numbers]
    return value


def assert_close(got, expected, tolerance=1e-12):
    """Compares nests of tensors, arrays, numbers and strings. NaN equals NaN."""
    if isinstance(got, Mapping):
        assert got.keys() == expected.keys()
        for key in got:
            assert_close(got[key], expected[key], tolerance)
    elif isinstance(got, (list, tuple)):
        for ours, theirs in zip(got, expected, strict=True):
            assert_close(ours, theirs, tolerance)
    elif isinstance(got, str):
        assert got == expected
    else:
        ours, theirs = (np.asarray(x.cpu().double() if torch.is_tensor(x) else x, float) for x in (got, expected))
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def take(inputs, rows):
    """The given rows of each of update's arguments."""
    rows = torch.as_tensor(rows, dtype=torch.int64)
    return {
        name: [column[row] for row in rows.tolist()] if isinstance(column, list) else column[rows]
        for name, column in inputs.items()
    }


def count(inputs):
    return len(next(iter(inputs.values())))


def alone(metric, inputs):
    """The value of one process that sees all rows in one update."""
    metric.update(**inputs)
    return metric.compute()


def feed(metric, inputs, rank=0, ranks=1, way="tracked", batch_size=7, shuffle=True, shard=None):
    """Feeds a rank its padded shard, or else the rows in `shard`. Returns the metric."""
    rows = range(count(inputs))
    sampler = DistributedSampler(rows, ranks, rank, shuffle=shuffle) if shard is None else shard
    loader = DataLoader(rows, batch_size, sampler=sampler)
    for batch in em.track(loader, metric) if way == "tracked" else loader:
        metric.update(**{"index": batch if way == "indexed" else None, **take(inputs, batch)})
    return metric


class OneFeature(torch.nn.Identity):
    """A network that TorchMetrics' FID, KID and Inception score accept."""

    num_features = 1

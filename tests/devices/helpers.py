"""Moves inputs to a device, and compares what comes back with the CPU's results."""

import copy

import pytest
import torch

from exactmetrics._nested import map_leaves
from exactmetrics.core.state import config
from tests.catalogue.table import TABLE
from tests.helpers import assert_close, feed

WAYS = ["anonymous", "indexed", "tracked"]


def rows_where(condition):
    return pytest.mark.parametrize("row", list(filter(condition, TABLE)), ids=str)


def validates(row):
    return "validate_args" in config.parameters(type(row.make())) and "validate_args" not in row.kwargs


every_row = rows_where(lambda row: True)


def on(device, inputs):
    """The nest with its tensors on `device`. For MPS, float64 is rounded to float32."""

    def move(leaf):
        if not torch.is_tensor(leaf):
            return leaf
        return (leaf.float() if device == "mps" and leaf.dtype == torch.float64 else leaf).to(device)

    return map_leaves(move, inputs)


def made_for(device, row):
    """The row's metric, on the CPU. For MPS, a stock metric or a network within it is in float32."""

    def narrowed(argument):
        if device != "mps" or not isinstance(argument, torch.nn.Module):
            return argument
        module = copy.deepcopy(argument)
        return module.set_dtype(torch.float32) if hasattr(module, "set_dtype") else module.float()

    return row.cls(**{name: narrowed(argument) for name, argument in row.kwargs.items()})


def assert_agrees(device, found, expected):
    """`exp` and `log` may differ from the CPU's in their last bits, and results on MPS are float32."""
    assert_close(on("cpu", found), expected, 1e-6 if device == "mps" else 1e-12)


def update_in_every_way(row, device, watch=lambda call: call()):
    """Two full batches and a padded one, as the second of two ranks, without validation."""
    for way in WAYS:
        metric = row.make(validate_args=False).to(device)
        update = metric.update
        metric.update = lambda update=update, **batch: watch(lambda: update(**batch))
        feed(metric, on(device, row.inputs(n=21)), rank=1, ranks=2, way=way, batch_size=4)

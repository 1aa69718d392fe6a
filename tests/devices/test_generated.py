"""The classes that are generated around TorchMetrics' own, on a device."""

import pytest

from tests.devices.helpers import WAYS, on
from tests.helpers import alone, assert_close, bits, feed
from tests.wrappers import stock

SPARSE = {"AdjustedRandScore"}  # the stand-in has no sparse tensors
CASES = [
    pytest.param(case, id=case[0], marks=[pytest.mark.hardware] if case[0] in SPARSE else [])
    for case in stock.REDUCED + stock.REPLAYED
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:Metric `", "ignore:Sparse invariant")
def test_the_device_agrees_with_the_cpu_and_with_itself(cuda, case):
    make, _, inputs = stock.made(case)
    expected = alone(make(), inputs)
    found = [feed(make().to(cuda), on(cuda, inputs), way=way, batch_size=3).compute() for way in WAYS[1:]]
    assert bits(found[0]) == bits(found[1])
    assert_close(found[0], expected, 1e-3)  # convolutions may run in TF32

import math

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.distributed import codec
from tests.helpers import bits


def there_and_back(value):
    return codec.decode(codec.encode(value))


def test_plain_data_keeps_its_types():
    value = {"a": [1, 2**70, -0.5, math.inf, True, None], (1, "x"): ("é\ud800", b"\0\xff"), 3: {"t": [], "d": ()}}
    assert repr(there_and_back(value)) == repr(value)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float64, torch.complex64])
def test_tensors_of_any_layout(dtype):
    base = torch.arange(12).view(3, 4).to(dtype)
    tensors = [base, base.T, base[:, 1], base[1, 1], base[:0], base[:1, :1].expand(5, 1), base[:1, 2], base.conj()]
    assert bits(there_and_back(tensors)) == bits(tensors)


def test_arrays_of_any_layout():
    arrays = [
        np.arange(6, dtype=">u2").reshape(2, 3).T,
        np.arange(3.0)[::-1],
        np.array(5),
        np.array(["ab"]),
        np.empty(0),
    ]
    for got, sent in zip(there_and_back(arrays), arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)


def test_objects_are_refused_rather_than_pickled():
    with pytest.raises(em.InputError, match="A set cannot travel"):
        codec.encode([{1}])

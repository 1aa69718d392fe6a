"""The limbs, by both kernels, against Python's rationals."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from exactmetrics.kernels import digits, extension, floats
from exactmetrics.kernels.floats import ONE, X, Y

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)
PAIRS = ((ONE, X), (ONE, Y), (X, X), (X, Y), (Y, Y))


@pytest.fixture(autouse=True, scope="module", params=[None, *extension.LEVELS[:1], *extension.LEVELS[1:][-1:]])
def each_version(request):
    with extension.using(request.param):
        yield


@st.composite
def clustered(draw, dtype, size):
    """Values of a limited range anywhere among the exponents, as the digits serve them."""
    info = np.finfo(dtype)
    top = draw(st.integers(info.minexp - info.nmant, info.maxexp - 1))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    exponents = top - rng.integers(0, draw(st.sampled_from([1, 20, 150])), size)
    return np.ldexp(rng.uniform(-1, 1, size) * (rng.random(size) > 0.1), exponents).astype(dtype)


def arrays(size):
    def wild(dtype):
        elements = st.floats(width=np.finfo(dtype).bits)
        return st.lists(elements, min_size=size, max_size=size).map(lambda values: np.array(values, dtype))

    return st.sampled_from([np.float16, np.float32, np.float64]).flatmap(lambda d: wild(d) | clustered(d, size))


def exact_sum(terms):
    """Of tuples of factors."""
    terms = [tuple(term) for term in terms]
    special = [term for term in terms if not all(map(math.isfinite, term))]
    if special:
        return sum(math.prod(float(np.sign(f)) if math.isfinite(f) else f for f in term) for term in special)
    return sum((math.prod(map(Fraction, term)) for term in terms), Fraction(0))


def same(got, expected):
    return got == expected or (got != got and expected != expected)


def both_kernels(values, cells, size):
    return floats.accumulate(values, cells, size), floats._sum_on_device(values, cells, size, floats.WIDTH)


@seeded
@given(st.integers(0, 12).flatmap(arrays), st.booleans())
def test_sums(values, binned):
    cells = np.arange(len(values)) % 3 * binned
    for totals in both_kernels(torch.from_numpy(values), torch.from_numpy(cells) if binned else None, 3):
        for cell, total in enumerate(floats.exact(totals.numpy())):
            assert same(total, exact_sum(zip(values[cells == cell].tolist())))
        assert floats.count(totals.numpy()).tolist() == np.bincount(cells, minlength=3).tolist()


@seeded
@given(st.integers(1, 9).flatmap(lambda size: st.tuples(arrays(size), arrays(size))))
def test_products(pair):
    factors = [[1.0] * len(pair[0]), *(values.tolist() for values in pair)]
    x, y = (torch.from_numpy(values)[None] for values in pair)
    for totals in floats.products(x, y, PAIRS), floats._products_on_device(x, y, PAIRS):
        for (a, b), total in zip(PAIRS, floats.exact(totals.numpy())[0], strict=True):
            assert same(total, exact_sum(zip(factors[a], factors[b], strict=True)))
        assert (floats.count(totals.numpy()) == len(pair[0])).all()


@seeded
@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-(2**53), 2**53), max_size=8))
def test_integers(values):
    for totals in both_kernels(torch.tensor(values, dtype=torch.int64), None, 1):
        assert floats.exact(totals.numpy())[0] == sum(values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_full_blocks_of_the_largest_digits(dtype):
    """Every bit is set, so a digit or a sum of digits that could round would."""
    n = 2**17 + 3
    for exponent in range(57):
        value = np.ldexp(np.nextafter(dtype(1), dtype(0)), exponent)
        values, large = torch.from_numpy(np.full(n, value)), Fraction(float(value))
        values[:: 2**13] = tiny = float(np.nextafter(dtype(1), dtype(0)))  # it sets the grid of each block
        total, squares = ((n - 17) * large**power + 17 * Fraction(tiny) ** power for power in (1, 2))
        assert floats.exact(floats.accumulate(values, None, 1).numpy())[0] == total
        expected = [total, -total, squares, -squares, squares]
        assert floats.exact(floats.products(values, -values, PAIRS).numpy()).tolist() == expected


@pytest.mark.parametrize("shape", [(3, 70_000), (700, 150)])
def test_rows_across_blocks_of_which_some_are_wild(shape):
    values = np.random.default_rng(0).normal(size=shape)
    values[1, -2:] = 1e300, 5e-324
    totals = floats.exact(floats.accumulate(torch.from_numpy(values), None, 1).numpy())[:, 0]
    assert list(map(float, totals)) == list(map(math.fsum, values))


def test_ordinary_data_takes_the_fast_way():
    values = np.random.default_rng(0).normal(size=(1, 5000)).clip(0)
    for data in values, values.astype(np.float32), 1e9 + values, values**2:
        assert digits.add_sums(np.zeros((1, 1, floats.WIDTH), np.int64), data, None, 1075)
        assert digits.add_products(np.zeros((1, 5, floats.WIDE), np.int64), data, data, PAIRS, 2150)


def test_a_very_long_row_is_carried_on_the_way():
    values = torch.tensor(1 - 2**-53, dtype=torch.float64).expand(2**21 + 5)
    totals = floats.accumulate(values, torch.ones(1, dtype=torch.bool).expand_as(values), 2)
    assert floats.exact(totals.numpy()).tolist() == [0, len(values) * Fraction(1 - 2**-53)]
    assert totals[..., : floats.LIMBS].abs().max() <= 2**33


def test_a_processor_that_flushes_subnormal_numbers_loses_none():
    rows = np.ldexp(
        np.random.default_rng(0).uniform(-1, 1, (7, 40)), [[-1060], [-1010], [-960], [-520], [-470], [-440], [0]]
    )
    rows[-1, 0] = 5e-324
    values = torch.from_numpy(rows)
    torch.set_flush_denormal(True)
    try:
        sums, squares = floats.accumulate(values, None, 1), floats.products(values, values, ((X, Y),))
    finally:
        torch.set_flush_denormal(False)
    assert floats.exact(sums.numpy())[:, 0].tolist() == [exact_sum(zip(row)) for row in rows]
    assert floats.exact(squares.numpy())[:, 0].tolist() == [exact_sum(zip(row, row, strict=True)) for row in rows]


def test_limbs_never_wrap():
    largest = np.finfo(float).max
    totals = floats.accumulate(torch.tensor([largest, -5e-324, 0.1], dtype=torch.float64), None, 1)
    for _ in range(60):
        totals = floats.add(totals, totals)
        assert totals[..., : floats.LIMBS].abs().max() <= 2**43
    total = floats.exact(totals.numpy())[0]
    assert total == 2**60 * (Fraction(largest) - Fraction(5e-324) + Fraction(0.1))
    assert (floats.rounded(total), floats.rounded(-total)) == (math.inf, -math.inf)


def test_total_of_an_array():
    assert floats.total(np.array([[1e100, 1.0], [-1e100, 0.5]])[::-1]) == Fraction(3, 2)
    assert floats.total(np.empty(0)) == 0

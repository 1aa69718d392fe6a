import functools
import math

import numpy as np
import pytest
import torch

import exactmetrics as em
from exactmetrics.core import Max
from exactmetrics.core.state import totalling
from exactmetrics.core.state.totalling import settled, stored_total
from exactmetrics.core.terms import moments, weighted
from exactmetrics.kernels import floats, maxima

KINDS = {
    "count": lambda x, bins: em.Count(bins, 4),
    "count of many bins": lambda x, bins: em.Count(bins, 9000, where=x > 0),
    "count by column": lambda x, bins: em.Count(bins, 4, where=x > 0, per_column=True),
    "sum": lambda x, bins: em.Sum(x),
    "masked sum": lambda x, bins: em.Sum(x, where=bins > 0),
    "binned sum by column": lambda x, bins: em.Sum(x, bins=bins, size=4, per_column=True),
    "integer sum": lambda x, bins: em.Sum(bins << 61),
    "max": lambda x, bins: Max(x),
    "masked max by column": lambda x, bins: Max(x, where=bins > 2, per_column=True),
    "unweighted": lambda x, bins: weighted(x, None),
    "weighted": lambda x, bins: weighted(x, bins),
    "moments": lambda x, bins: moments(x[:, :, 0], bins[:, :, 0]),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def data(*shape):
    rng = np.random.default_rng(0)
    return torch.from_numpy(rng.normal(size=shape)), torch.from_numpy(rng.integers(0, 4, shape))


def read(term, total=None):
    totals = term.spec.visible((term.total() if total is None else total).numpy())
    if term.spec.kind in ("count", "max"):
        return (totals if term.spec.kind == "count" else maxima.from_keys(totals)).tolist()
    return floats.exact(totals).tolist(), floats.count(totals).tolist()


def test_bins_masks_and_columns():
    x, bins = data(20, 3, 5)
    counted = x > -1
    cells = [[x[:, c][(bins[:, c] == b) & counted[:, c]].tolist() for b in range(4)] for c in range(3)]
    sums, counts = read(em.Sum(x, where=counted, per_column=True, bins=bins, size=4))
    assert np.array(sums, float).tolist() == [list(map(math.fsum, column)) for column in cells]
    assert counts == [list(map(len, column)) for column in cells]
    assert read(em.Count(bins, 4, where=counted, per_column=True)) == counts
    assert read(Max(x, where=x < 0, per_column=True)) == [x[:, c][x[:, c] < 0].max().item() for c in range(3)]


@every_kind
@pytest.mark.parametrize("width", [2, 800])
def test_any_rows_can_be_totalled_from_the_stored_form(kind, width):
    x, bins = data(5, 3, width)
    term, rows = KINDS[kind](x, bins), np.array([4, 1, 2])
    stored = {name: column[rows] for name, column in term.stored("t").items()}
    expected = read(KINDS[kind](x[rows], bins[rows]))
    assert read(term, stored_total("t", term.spec, stored)) == read(term.take(rows)) == expected


@every_kind
def test_deferred_totals_are_private_bounded_and_equal(kind):
    x, bins = data(2400, 3, 4)
    whole, total = KINDS[kind](x, bins), None
    sizes = [1] * 140 + [1000, 7, 0, 600, 600, 53]
    for batch in zip(x.split(sizes), bins.split(sizes), strict=True):
        buffers = [tensor.clone() for tensor in batch]
        part = KINDS[kind](*buffers).deferred()
        total = part if total is None else whole.spec.combine(total, part)
        for buffer in buffers:
            buffer.zero_()
        assert isinstance(total, torch.Tensor) or len(total.terms) < totalling._PENDING_TERMS
    assert read(whole, settled(total)) == read(whole)


def test_deferred_batches_keep_their_own_dtypes_and_shapes():
    batches = [torch.tensor([2**60 + 1]), torch.tensor([[0.5, 0.25]]), torch.tensor([-(2**60)]), torch.tensor([True])]
    parts = [weighted(batch, None) for batch in batches]
    total = functools.reduce(parts[0].spec.combine, [part.deferred() for part in parts])
    assert read(parts[0], settled(total))[0] == [2.75, 5]


@every_kind
def test_no_term_waits_for_the_device(kind):
    term = KINDS[kind](*(tensor.to("meta") for tensor in data(5, 3, 400)))
    total = term.spec.combine(term.total(), settled(term.deferred()))
    assert total.is_meta and total.shape == term.spec.shape
    assert stored_total("t", term.spec, term.stored("t")).shape == term.spec.shape


@pytest.mark.parametrize("masked", [False, True])
def test_the_maximum_of_special_values(masked):
    def maximum(*values):
        x = torch.tensor(values)
        return read(Max(x, where=torch.ones_like(x, dtype=torch.bool) if masked else None))

    assert maximum(-0.0, 0.0).hex() == maximum(0.0, -0.0).hex() == maximum(-0.0).hex()
    assert math.isnan(maximum(math.inf, -math.nan))
    assert maximum(-math.inf) == maximum() == -math.inf
    assert maximum(-2.0, -1.5) == -1.5


@pytest.mark.parametrize("wrong", [-1, 5, 256])
def test_a_bin_out_of_range_never_lands_in_another_total(wrong):
    bins = torch.tensor([[wrong, 0], [0, 0]])
    for term in em.Count(bins, 4), em.Count(bins, 4, per_column=True), em.Sum(bins.float(), bins=bins, size=4):
        for call in term.total, term.deferred, functools.partial(term.stored, "t"):
            with pytest.raises(em.InputError, match="0 to 3"):
                call()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: em.Sum(x.sum()), "one row per sample"),
        (lambda x: em.Sum(x, per_column=True), "columns"),
        (lambda x: em.Sum(x.numpy()), "got a ndarray"),
        (lambda x: em.Sum(x * 1j), "real numbers"),
        (lambda x: em.Sum(x, where=x.long()), "bool mask"),
        (lambda x: em.Sum(x, size=2), "together"),
        (lambda x: em.Count(x, 2), "integers"),
    ],
)
def test_a_term_that_makes_no_sense_is_refused(make, message):
    with pytest.raises(em.InputError, match=message):
        make(torch.ones(3))

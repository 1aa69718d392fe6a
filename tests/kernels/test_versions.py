"""The versions of every kernel give the same bits. A kernel without a case in `CASES` fails.

The device versions run on CPU tensors here, and on a GPU in tests/devices/test_kernels.py. The compiled versions run in
test_extension.py.
"""

import importlib
import itertools
import math
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

import exactmetrics
from exactmetrics.core.state.streams import as_total
from exactmetrics.core.state.totalling import Errors, Spec, Term, settled
from exactmetrics.core.terms import Max, Sum, moments, weighted
from exactmetrics.kernels import floats
from exactmetrics.kernels.dispatch import KERNELS
from exactmetrics.kernels.floats import ONE, X, Y
from exactmetrics.kernels.neighbors import Coded, Limits, Rounding
from tests.kernels import score_cases

for module in pkgutil.iter_modules(exactmetrics.kernels.__path__):
    importlib.import_module(f"exactmetrics.kernels.{module.name}")
importlib.import_module("exactmetrics.classification")  # it registers a kernel too


def raw(result: Any) -> Any:
    """The dtype, shape and bytes of a tensor, or of each in a tuple."""
    if isinstance(result, tuple):
        return [raw(each) for each in result]
    array = np.asarray(result.cpu() if isinstance(result, torch.Tensor) else result)
    return array.dtype, array.shape, array.tobytes()


def exact_values(totals: torch.Tensor) -> Any:
    """One exact sum can be spread over its limbs in many ways, so compare the values and the counters."""
    array = totals.cpu().numpy()
    return array.shape, repr(floats.exact(array).tolist()), array[..., floats.COUNT :].tolist()


class Case(NamedTuple):
    arguments: Callable[[], Iterator[tuple[Any, ...]]]
    read: Callable[[Any], Any] = raw


def matrices() -> Iterator[torch.Tensor]:
    """Every dtype, then values of very different sizes, special values, a strided view, one value and none."""
    generator = torch.Generator().manual_seed(0)
    usual = torch.randn(3, 200, dtype=torch.float64, generator=generator)
    for dtype in torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8:
        yield (usual * 20).to(dtype)
    yield usual > 0
    yield usual * 2.0 ** torch.randint(-1070, 1000, usual.shape, generator=generator).double()
    yield torch.tensor([[0.0, -0.0], [-0.0, -0.0], [math.inf, 1], [-math.inf, math.inf], [2, math.nan]])
    yield usual.T[::9]
    yield usual[:1, :1]
    yield usual[:, :0]


def long_rows() -> Iterator[torch.Tensor]:
    """A device adds these up by exponent, and in several copies of the totals."""
    for values in itertools.islice(matrices(), 9):
        yield values[:5].repeat(1, 21_000 // values.shape[1])
    signalling_nans = torch.tensor([0x7FF0000000000001, -1, 0x7FF4000000000000]).view(torch.float64)
    yield torch.cat([signalling_nans, torch.full((21_000,), -math.inf)])[None]
    yield torch.tensor([[5e-324, -2.2e-308, 1.7976931348623157e308, 1 - 2**-53]], dtype=torch.float64).repeat(1, 9000)


def float_rows() -> Iterator[tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(0)
    for length in *range(20), 127, 128, 129, 250, 257, 1000, 1001, 21_841:
        yield (torch.rand(3, length, dtype=torch.float64, generator=generator) ** 8,)


def drawn_rows() -> Iterator[torch.Tensor]:
    """Rows around the length of a block in C, of sizes that lie anywhere, and span from one bit to all."""
    rng = np.random.default_rng(0)
    for dtype, length, spread in itertools.product((np.float32, np.float64), (7, 512, 531), (1, 60, 300, 2200)):
        info = np.finfo(dtype)
        for top in 0, 449, -449 + spread, rng.integers(info.minexp - info.nmant, info.maxexp):
            exponents = np.minimum(top - rng.integers(spread, size=(2, length)), info.maxexp - 1)
            values = np.ldexp(rng.uniform(-1, 1, (2, length)) * (rng.random((2, length)) > 0.1), exponents)
            yield torch.from_numpy(values.astype(dtype))


def with_cells() -> Iterator[tuple[Any, ...]]:
    for values in *matrices(), *long_rows():
        yield values, None, 2
        yield values, (torch.arange(values.numel()) % 7 % 4).view(values.shape), 5


def factors() -> Iterator[tuple[Any, ...]]:
    for x in *matrices(), *long_rows():
        yield x, None, ((X, Y), (ONE, Y))
        yield x, x.flip(1), ((ONE, X), (ONE, Y), (X, X), (X, Y), (Y, Y))


def differences() -> Iterator[tuple[Any, ...]]:
    for number, preds in enumerate([*matrices(), *drawn_rows()]):
        target = preds.flip(1) if number % 3 else preds.flip(1).double() / 3
        yield preds, target.nan_to_num(0, math.inf, -math.inf), bool(number % 2)


def terms() -> Iterator[Term]:
    """Of every kind that C adds up, and some that it leaves alone. A row of the matrices is a column of samples."""
    for number, matrix in enumerate([*matrices(), *drawn_rows()]):
        x, y = matrix.T, matrix.T.flip(0)
        bins = (torch.arange(x.numel()) % 3).view(x.shape).to([torch.int64, torch.int16, torch.uint8][number % 3])
        kinds = [Sum(x), Sum(x, per_column=True), Sum(x, where=bins > 0), Sum(x, bins=bins, size=3), Max(x)]
        kinds += [weighted(x, None), weighted(x, y.double() / 3), moments(x, y)]
        yield from kinds if number < 12 else kinds[number % 5 :: 5]


def totals_and_terms() -> Iterator[tuple[Any, ...]]:
    for term in terms():
        if term.spec.kind != "max":
            yield term.deferred(), term
    for preds, target, squared in differences():
        for columns in None, len(preds):
            term = Errors(Spec("float", columns, None), preds.T, target.T, squared)
            yield term.total(), term


def weighted_terms() -> Iterator[tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(0)
    for number, term in enumerate(terms()):
        weights = torch.rand(len(term), dtype=torch.float64, generator=generator)
        if term.spec.kind != "max":
            yield (term.weighted_by([weights, weights.round() * (2**20 - 1), weights.round() * 5e-324][number % 3]),)


def targets() -> Iterator[tuple[Any, ...]]:
    limits = torch.tensor([[2.0**62, -(2.0**62), 2.0**63, -(2.0**63), 2.0**53, 0.5, -1, 3]], dtype=torch.float64)
    for values, ignore in itertools.product([*matrices(), limits, limits.float()], (None, 0, -1)):
        yield from [(values, ignore), (values.flatten(), ignore), (values.T[:, None], ignore)]


def two_totals() -> Iterator[tuple[Any, ...]]:
    for values in matrices():
        totals = floats.accumulate(values, None, 1)
        yield totals, totals.flip(0)
        yield totals << 12, totals  # large enough to need a carry


def bins() -> Iterator[tuple[Any, ...]]:
    for dtype in torch.int64, torch.int16, torch.uint8, torch.bool:
        yield (torch.arange(600).view(20, 30) ** 2 % 11).to(dtype).T, 12, (3, 4)
    yield torch.zeros(0, dtype=torch.int64), 3, (1, 3)
    yield torch.arange(50_001) ** 2 % 11, 12, (12,)


def integer_rows() -> Iterator[tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(0)
    for shape in (3, 50_000), (1, 2**18), (5, 1):
        yield (torch.randint(-(2**62), 2**62, shape, generator=generator),)


def rows_and_k() -> Iterator[tuple[Any, ...]]:
    rows = torch.randn(40, 60, generator=torch.Generator().manual_seed(0)).round()  # ties, and zeros of both signs
    rows[:, ::3] = math.inf
    for k in 1, 20, 40:
        yield from [(rows, k), (rows.double().T, k)]


def masks() -> Iterator[tuple[Any, ...]]:
    mask = torch.rand(300, 400, generator=torch.Generator().manual_seed(0)) < 0.01
    return iter([(mask,), (mask.T,), (mask[:, :1],), (mask & False,), (~mask[:7, :9],), (mask | mask.roll(1),)])


def squares() -> Iterator[tuple[Any, ...]]:
    yield (torch.arange(1000, dtype=torch.float64) ** 2,)  # torch on a CPU rounds some other roots wrongly


def channels() -> Iterator[tuple[Any, ...]]:
    """Masks of every dtype and in two layouts, where only the last sample has a value other than 0 and 1."""
    values = torch.randint(2, (3, 5, 6000), generator=torch.Generator().manual_seed(0))
    for other in 2, -1:
        values[-1, -1, -1] = other
        for dtype in torch.int64, torch.int16, torch.uint8, torch.bool, torch.bfloat16:
            yield from [(values.to(dtype),), (values.to(dtype).mT.contiguous().mT,)]


def areas() -> Iterator[tuple[Any, ...]]:
    yield from ((values != 0,) for (values,) in channels())
    yield from ((torch.ones(1, 2, pixels, dtype=torch.bool),) for pixels in (255, 256, 2**16))


def mask_pairs() -> Iterator[tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(0)
    first, second = torch.rand(2, 5, 30, 40, generator=generator) < 0.4
    second[0], second[1, :9], second[2, :, 20:] = False, False, False
    wanted = torch.rand(5, 5, generator=generator) < 0.7
    yield first, second, wanted
    yield first.mT.to(torch.uint8) * 2, second.mT.long(), wanted
    yield first[:0], second, wanted[:0]
    yield first[:, :0], second[:2, :0], wanted[:, :2]


def row_pairs() -> Iterator[tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    for dim, dtype, differences in itertools.product([1, 2, 7, 16, 31, 32, 33, 100, 257], ["f4", "f8"], [False, True]):
        left, right = (rng.normal(size=(2, 9, dim)) * 10.0 ** rng.integers(-44, 37, (2, 9, 1))).astype(dtype)
        left[0], right[0], right[1] = 0, -0.0, left[1]
        yield left, rng.integers(9, size=60), right, rng.integers(9, size=60), differences


def two_matrices() -> Iterator[tuple[Any, ...]]:
    for left, i, right, j, differences in row_pairs():
        for queries, rows in (40, 35), (1, 16), (0, 3), (3, 0):
            yield left[i[:queries]].astype(np.float64), right[j[:rows]].astype(np.float64), differences


def products_and_lengths() -> Iterator[tuple[Any, ...]]:
    for left, _, right, _, _ in itertools.islice(row_pairs(), 0, None, 4):
        left, right = (torch.from_numpy(rows).double().repeat(5, 1) for rows in (left, right))
        squares = [rows.square().sum(1).where(rows.any(1), 1) for rows in (left, right)]
        yield left @ right.T, squares[0][:, None], squares[1], 2.0**-9
        yield (left * right).sum(1), *squares, 2.0**-9


def rows_to_quantize() -> Iterator[tuple[Any, ...]]:
    for rows, i, other, _, flag in row_pairs():
        rows = np.tanh(rows / 1e9) * 1e9
        yield rows, i, Rounding(flag, np.zeros(rows.shape[1]), 0.5, None, 127, np.arange(0))
        centre, axis = rows[2].astype(np.float64), other[3].astype(np.float64)
        yield rows, i, Rounding(not flag, centre, 4.0, axis, 90, np.arange(0, len(axis), 40))


def coded_tiles() -> Iterator[tuple[Any, ...]]:
    rng = np.random.default_rng(0)

    def side(count: int, width: int, start: int) -> tuple[Coded, Limits]:
        codes = rng.integers(-top, top + 1, (count, width), np.int8)
        codes[:2] = np.array([[top], [-top]])[:count]  # the largest sums
        sizes = np.float32([1, 1 / top / width**0.25, 0.1, 1, 0.1] + [0.2] * (width % 9))
        terms = rng.random((count, len(sizes)), np.float32) * sizes
        bounds = rng.choice(np.float32([-np.inf, np.nan, 0.5, 1, np.inf]), count)
        highs = np.repeat(np.where(np.isnan(bounds), 0, bounds)[:, None], depth, 1)
        return Coded(codes, terms, start), Limits(bounds, highs, np.full(count, 1000))

    for top, depth in itertools.product([90, 127], [0, 1, 6]):
        for queries, rows, width in (1, 1, 4), (21, 500, 8), (50, 49, 108), (9, 50, 6000):
            (left, own), (right, mirrored) = side(queries, width, 7), side(rows, width, 1000)
            yield left, right, own, mirrored if depth != 1 else None, top, 2 * queries * rows


def in_any_order(found: tuple[np.ndarray, np.ndarray]) -> Any:
    return raw(tuple(each[np.lexsort(found[0].T)] for each in found))


def values_and_levels() -> Iterator[tuple[Any, ...]]:
    rng = np.random.default_rng(0)
    for size, scale, dtype in itertools.product([0, 1, 5, 12, 13, 300], [1e-320, 1, 1e30], ["f4", "f8"]):
        values = (rng.normal(size=(6, 603)) ** 3 * scale).astype(dtype)
        values[1], values[2] = np.sign(values[1]), np.round(values[2], 1)
        levels, cuts = (
            np.sort(values[:, :size]).astype(np.float64, order="C"),
            np.sort(rng.integers(600, size=(6, size))),
        )
        levels[3, size // 2 :] = levels[4] = np.inf
        skip = rng.random(values.shape) < 0.2
        yield values, skip, np.zeros(6), levels, cuts, 0
        yield values, skip & False, np.arange(6) * scale / 100, levels, None, values.size
        yield values, skip, np.zeros(6), levels, None, 20


CASES = {
    "pair_sums": Case(row_pairs),
    "all_pair_sums": Case(two_matrices),
    "cosine_keys": Case(products_and_lengths),
    "quantize": Case(rows_to_quantize),
    "screen_tile": Case(coded_tiles, in_any_order),
    "place_values": Case(values_and_levels, lambda found: [each is None or raw(each) for each in found]),
    "mask_overlaps": Case(mask_pairs),
    "accumulate": Case(with_cells, exact_values),
    "products": Case(factors, exact_values),
    "errors": Case(differences),
    "plus_term": Case(totals_and_terms, lambda total: exact_values(settled(as_total(total)))),
    "weighted_total": Case(weighted_terms, lambda totals: {at: exact_values(each) for at, each in totals.items()}),
    "digest_rows": Case(targets),
    "add": Case(two_totals, exact_values),
    "histogram": Case(bins),
    "max_keys": Case(with_cells),
    "pairwise_sum": Case(float_rows),
    "sort_rows": Case(integer_rows),
    "kth_smallest": Case(rows_and_k),
    "nonzero": Case(masks),
    "as_mask": Case(channels),
    "mask_areas": Case(areas),
    "flat_nonzero": Case(masks),
    "counted_nonzero": Case(lambda: ((mask, int(mask.sum())) for (mask,) in masks())),
    "square_roots": Case(squares),
    "quicksort": Case(lambda: zip(score_cases.vectors()), lambda scores: raw(scores + 0)),  # zeros have either sign
    "positive_scores": Case(lambda: zip(score_cases.labelled())),
    "sorted_negatives": Case(lambda: zip(score_cases.labelled()), lambda scores: raw(scores + 0)),
    "distinct": Case(lambda: zip(map(np.sort, score_cases.vectors()))),
    "count_at_all": Case(score_cases.ascending_triples, lambda found: raw((found[0] + 0, *found[1:]))),
    "count_negatives": Case(score_cases.pieces_and_thresholds),
    "row_sums": Case(score_cases.rows_to_sum),
    "token_losses": Case(score_cases.token_batches, lambda loss: raw(loss.masked_fill(loss.isnan(), math.nan))),
    "binned_gaps": Case(score_cases.calibration_batches, score_cases.read_terms),
}


def copies(arguments: tuple[Any, ...], device: str) -> list[Any]:
    """Some kernels overwrite their arguments."""
    arguments = tuple(Limits(*map(np.copy, each)) if isinstance(each, Limits) else each for each in arguments)
    arguments = tuple(each.copy(order="K") if isinstance(each, np.ndarray) else each for each in arguments)
    return [each.to(device, copy=True) if isinstance(each, torch.Tensor) else each for each in arguments]


def check_versions_agree(name: str, device: str) -> None:
    kernel, case = KERNELS[name], CASES[name]
    examples = list(case.arguments())
    assert examples
    for arguments in examples if kernel.device else ():
        expected = case.read(kernel.reference(*copies(arguments, "cpu")))
        assert case.read(kernel.device(*copies(arguments, device))) == expected, arguments


@pytest.mark.parametrize("name", sorted(KERNELS.keys() | CASES.keys()))
def test_the_versions_of_a_kernel_give_the_same_bits(name: str) -> None:
    check_versions_agree(name, "cpu")

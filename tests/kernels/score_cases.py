"""Inputs of the kernels behind curves, calibration error and perplexity, for `CASES` in test_versions.py."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import exactmetrics as em
from exactmetrics.kernels import floats

DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16


def vectors() -> Iterator[np.ndarray]:
    """Lengths around those of a vector and of the sorting networks; then ties, extremes, and orders that are given."""
    rng = np.random.default_rng(0)
    for dtype in np.float32, np.float64:
        for length in *range(10), 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 1000, 70_001:
            yield rng.standard_normal(length).astype(dtype)
        info, usual = np.finfo(dtype), rng.standard_normal(5000).astype(dtype)
        extremes = np.array([0, info.smallest_subnormal, info.tiny, 1 - info.epsneg, 1, info.max, np.inf], dtype)
        yield rng.choice(np.concatenate([extremes, -extremes]), 5000)
        yield np.ldexp(usual, rng.integers(info.minexp - info.nmant, info.maxexp - 3, 5000))
        yield from (
            usual.round(),
            usual.clip(1),
            usual.clip(None, -1),
            np.where(usual > -1, np.inf, usual).astype(dtype),
        )
        yield from (np.full(999, value, dtype) for value in (0.5, np.inf, -np.inf))
        yield from (np.sort(usual), -np.sort(usual), np.resize(usual[:312], 5000))


def labelled() -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """With few and many positives, and NaN among the ignored. Pieces may be empty, strided or of another dtype."""
    rng = np.random.default_rng(1)
    for number, scores in enumerate(vectors()):
        labels = (rng.random(len(scores)) < [0.5, 0.01, 0.1][number % 3]).astype(np.int8)
        labels[5::11], scores[5::22] = -1, np.nan
        yield [(scores, labels)]
        other = rng.standard_normal(40).astype([np.float32, np.float64][number % 2])
        yield [(scores[:0], labels[:0]), (scores[::2], labels[::2]), (other, (other > 1).view(np.int8))]


def pieces_and_thresholds() -> Iterator[tuple[Any, ...]]:
    for pieces in labelled():
        yield pieces, np.unique(np.concatenate([scores[labels == 1] for scores, labels in pieces]))
        yield pieces, np.array([-np.inf, -1e-60, 0.0, 0.1, 1.0, np.inf])


def ascending_triples() -> Iterator[tuple[Any, ...]]:
    for first, second in itertools.pairwise(map(np.sort, vectors())):
        yield from [(first, second, second), (first, second[::2], second), (first, first, first[::3].copy())]
        yield second, first[:0], first[:0]


def rows_to_sum() -> Iterator[tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(0)
    for width in *range(1, 35), 64, 200, 512, 32_000, 50_257:
        yield (torch.randn(3, width, dtype=torch.float64, generator=generator) ** 9,)
    yield (torch.tensor([[-0.0, -0.0], [math.inf, 1], [1e308, 1e308], [5e-324, 5e-324]], dtype=torch.float64),)
    yield (torch.ones(0, 8, dtype=torch.float64),)


def _with_extremes(scores: torch.Tensor, generator: torch.Generator, *more: float) -> torch.Tensor:
    """About one entry in every other row is replaced."""
    info = torch.finfo(scores.dtype)
    extremes = torch.tensor([info.max, -info.max, info.tiny / 4, 0, 1, math.inf, -math.inf, *more], dtype=scores.dtype)
    drawn = extremes[torch.randint(len(extremes), scores.shape, generator=generator)]
    return torch.where(torch.rand(scores.shape, generator=generator) < 0.5 / scores.shape[-1], drawn, scores)


def token_batches() -> Iterator[tuple[Any, ...]]:
    generator = torch.Generator().manual_seed(0)
    for dtype, vocabulary in itertools.product(DTYPES, (1, 2, 63, 64, 65, 1000, 9001)):
        logits = (5 * torch.randn(3, 12, vocabulary, dtype=torch.float64, generator=generator)).to(dtype)
        counted = torch.rand(3, 12, generator=generator) < 0.8
        target = torch.randint(vocabulary, (3, 12), generator=generator).masked_fill(~counted, -100)
        yield logits, target, counted
        yield (_with_extremes(logits, generator, math.nan, -math.nan) - 30).transpose(0, 1), target.T, counted.T
        yield logits, target, counted & False
    for dtype in DTYPES[2:]:  # every number of half precision, beside a zero
        every = torch.arange(-(2**15), 2**15).short().view(dtype)
        first = torch.zeros(1, 2**16, dtype=torch.int64)
        yield torch.stack([every, torch.zeros_like(every)], -1)[None], first, first == 0


def calibration_batches() -> Iterator[tuple[Any, ...]]:
    """Logits; probabilities at the edges of the bins, with tied classes; and extremes."""
    generator = torch.Generator().manual_seed(0)
    shapes = (300,), (20, 5, 3), (300, 2), (200, 10), (50, 37), (6, 5000), (0,), (0, 3)
    for number, (dtype, shape) in enumerate(itertools.product(DTYPES, shapes)):
        multiclass, n_bins = len(shape) == 2, [15, 10, 1, 253, 7][number % 5]
        logits = 3 * torch.randn(shape, dtype=torch.float64, generator=generator)
        edges = (logits.sigmoid() * n_bins).round() / n_bins
        target = torch.randint(shape[1] if multiclass else 2, shape[:1] if multiclass else shape, generator=generator)
        kinds = [each.to(dtype) for each in (logits, edges, edges.logit(), logits.sigmoid() * 1.04 - 0.02)]
        kinds += [_with_extremes(kinds[1][..., None], generator, -0.01, 1.01, *[-0.0] * (not multiclass))[..., 0]]
        make = functools.partial(em.MulticlassCalibrationError, shape[1]) if multiclass else em.BinaryCalibrationError
        ignore = [None, 0, -100][number % 3]
        target = target.masked_fill(target == 1, -100) if ignore == -100 else target
        for scores, from_logits in itertools.product(kinds, (None, True, False)):
            metric = make(n_bins, ignore_index=ignore, validate_args=False, from_logits=from_logits)
            yield scores, target.to([torch.int64, torch.float32, torch.int16][number // 8 % 3]), metric


def read_terms(terms: dict[str, Any]) -> Any:
    """What each term would store, and its total."""
    stored = [item for name, term in terms.items() for item in term.stored(name).items()]
    stored += [(term.spec, floats.normalized(term.total())) for term in terms.values()]
    return [(key, each.dtype, each.shape, each.numpy().tobytes()) for key, each in stored]

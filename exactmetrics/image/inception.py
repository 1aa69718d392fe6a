"""The Inception score."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.special import xlogy
from torch import Tensor
from torch.nn import Module
from typing_extensions import Unpack

from .._mirror import mirror
from ..core import Job, RowKeywords
from ..core.options import whole_number
from ..kernels.dispatch import can_read
from ..kernels.threads import each_on_one_thread
from ._shared.feature_metrics import FeatureMetric, shuffles
from ._shared.feature_table import FeatureTable
from ._shared.fixed_tiles import spans

_BLOCK = 4096  # rows


class InceptionScore(FeatureMetric):
    """exp of the mean KL divergence between an image's class probabilities and the mean of all images' probabilities.

    The result is the mean and the standard deviation of that score over random splits. They are drawn from the images
    in id order with a fixed seed, so `torch.manual_seed` has no effect. With one split, the deviation is NaN.
    `per_sample` gives each image's divergence from the mean of the whole dataset.

    Args:
        feature: a layer of Inception (`"logits_unbiased"`, 64, 192, 768 or 2048), which needs torch-fidelity; a
            network that returns logits; or None, if `update` is to get the logits themselves.
        splits: into how many parts the images are cut. As in `torch.chunk`, all but the last have one size.
        normalize: the images are floats from 0 to 1, which the network gets as bytes.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> score = InceptionScore(feature=None, splits=1)
        >>> score.update([[99.0, 0.0, 0.0], [0.0, 99.0, 0.0]])
        >>> score.compute()[0]
        tensor(2., dtype=torch.float64)
    """

    higher_is_better = True
    _stock_states = ("features",)

    def __init__(
        self,
        feature: str | int | Module | None = "logits_unbiased",
        splits: int = 10,
        normalize: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature, normalize, {}, **kwargs)
        self.splits = whole_number(splits, "splits")

    def update(self, imgs: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch of generated images, a list of images of different sizes, or a matrix of logits."""
        self._add(imgs, False, rows)

    def undefined_value(self) -> tuple[float, float]:
        return math.nan, math.nan

    def _score(self, table: FeatureTable) -> tuple[float, float]:
        (positions,) = shuffles([table.positions()])
        means = _means(table, _cut(positions, math.ceil(len(positions) / self.splits)))
        scores = np.exp(means[:, -1] - xlogy(means[:, :-1], means[:, :-1]).sum(1))
        return scores.mean(), scores.std(ddof=1) if len(scores) > 1 else math.nan

    def _values_within_set(self, job: Job) -> np.ndarray:
        table = FeatureTable(job, self.device)
        marginal = torch.from_numpy(_means(table, [table.positions()])[0, :-1]).to(table.device)

        def divergences(logs: Tensor) -> Tensor:
            probabilities = logs.exp()
            return (probabilities * logs - probabilities.xlogy(marginal)).sum(1)

        blocks = _cut(np.arange(len(table.weights)), _BLOCK)
        return np.concatenate(table.map(lambda logits: _by_tiles(divergences, logits), blocks))


def _means(table: FeatureTable, groups: list[np.ndarray]) -> np.ndarray:
    """Collective. For each group of rows, the mean probability of each class, and then the mean of sum(p log p)."""

    def sums(logs: Tensor) -> Tensor:
        probabilities = logs.exp()
        return torch.cat([probabilities.sum(0), (probabilities * logs).sum()[None]])[None]

    blocks = [_cut(group, _BLOCK) for group in groups]
    found = iter(table.map(lambda logits: _by_tiles(sums, logits).sum(0), [each for own in blocks for each in own]))
    return np.stack([sum(next(found) for _ in own) / len(group) for own, group in zip(blocks, groups, strict=True)])


def _by_tiles(function: Callable[[Tensor], Tensor], logits: Tensor) -> np.ndarray:
    """The function's results for the log-probabilities of some rows at a time, end to end."""
    results = each_on_one_thread(lambda rows: function(logits[rows].log_softmax(1)), spans(logits, 0), can_read(logits))
    return torch.cat(results).cpu().numpy()


def _cut(positions: np.ndarray, size: int) -> list[np.ndarray]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]


mirror(globals())

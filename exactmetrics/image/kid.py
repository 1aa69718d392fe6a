"""The kernel inception distance."""

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from .._mirror import mirror
from ..core.options import positive_number, whole_number
from ..kernels.dispatch import can_read
from ..kernels.threads import each_on_one_thread
from ._shared.feature_metrics import FeatureDistance, shuffles
from ._shared.feature_table import FeatureTable
from ._shared.fixed_tiles import spans

if TYPE_CHECKING:  # `mirror` supplies these
    from torchmetrics.image.kid import maximum_mean_discrepancy as maximum_mean_discrepancy
    from torchmetrics.image.kid import poly_kernel as poly_kernel
    from torchmetrics.image.kid import poly_mmd as poly_mmd


class KernelInceptionDistance(FeatureDistance):
    """The squared maximum mean discrepancy between the features of real and of generated images.

    It is estimated without bias on random subsets, with the kernel (gamma x.y + coef)^degree. The result is the mean
    and the standard deviation over the subsets. They are drawn from the images in id order with a fixed seed, so
    `torch.manual_seed` has no effect. `forward` gives NaN for a batch that does not fill a subset of each kind.

    Args:
        feature: a layer of Inception (64, 192, 768, 2048 or `"logits_unbiased"`), which needs torch-fidelity; a
            network that returns a vector for each image; or None, if `update` is to get the features themselves.
        subsets: how many estimates are averaged.
        subset_size: how many real images, and how many generated ones, each estimate takes.
        degree: of the kernel.
        gamma: of the kernel; by default 1 over the number of features.
        coef: of the kernel.
        reset_real_features: if False, `reset` keeps the real images' features.
        normalize: Inception's images are floats from 0 to 1, not bytes. Any other network gets its images as they come.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> kid = KernelInceptionDistance(feature=None, subsets=3, subset_size=2)
        >>> kid.update([[0.0], [0.0]], real=True)
        >>> kid.update([[1.0], [1.0]], real=False)
        >>> kid.compute()
        (tensor(7., dtype=torch.float64), tensor(0., dtype=torch.float64))
    """

    plot_upper_bound = 1.0
    _stock_states = ("real_features", "fake_features")

    def __init__(
        self,
        feature: str | int | Module | None = 2048,
        subsets: int = 100,
        subset_size: int = 1000,
        degree: int = 3,
        gamma: float | None = None,
        coef: float = 1.0,
        reset_real_features: bool = True,
        normalize: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(feature, normalize, {}, reset_real_features=reset_real_features, **kwargs)
        self.subsets, self.subset_size = whole_number(subsets, "subsets"), whole_number(subset_size, "subset_size", 2)
        self.degree, self.coef = whole_number(degree, "degree"), positive_number(coef, "coef")
        self.gamma = None if gamma is None else positive_number(gamma, "gamma")

    def undefined_value(self) -> tuple[float, float]:
        return math.nan, math.nan

    def _shortage(self, table: FeatureTable) -> str | None:
        real, generated = (len(table.positions(real)) for real in (True, False))
        if min(real, generated) >= self.subset_size:
            return None
        return (
            f"`subset_size` is {self.subset_size:,}, but only {real:,} real and {generated:,} generated images have "
            "arrived. It must be no larger than either number: lower it, or evaluate on more images."
        )

    def _score(self, table: FeatureTable) -> tuple[float, float]:
        sets = table.positions(real=True), table.positions(real=False)
        drawn = (each[: self.subset_size] for each in shuffles(sets * self.subsets))
        subsets = [np.concatenate(pair) for pair in zip(drawn, drawn, strict=True)]
        estimates = np.array(table.map(self._discrepancy, subsets))
        with np.errstate(all="ignore"):
            return estimates.mean(), estimates.std()

    def _discrepancy(self, rows: Tensor) -> float:
        """`rows` are a subset of the real images, followed by one of the generated images."""
        size, gamma = self.subset_size, self.gamma or 1 / rows.shape[1]
        sides = [(kind, each[span]) for kind, each in enumerate(rows.split(size)) for span in spans(each, 0)]

        def share(tile: Any) -> Tensor:
            """The kernel matrix is symmetric, so a tile off its diagonal counts twice."""
            (kind, left), (other_kind, right) = tile
            kernel = (left @ right.T).mul_(gamma).add_(self.coef).pow_(self.degree)
            total = kernel.fill_diagonal_(0).sum() if left is right else 2 * kernel.sum()
            return total / (size * (size - 1)) if kind == other_kind else -total / size**2

        tiles = list(itertools.combinations_with_replacement(sides, 2))
        return sum(torch.stack(each_on_one_thread(share, tiles, can_read(rows))).tolist())


mirror(globals())

"""The structural similarity index (SSIM), at one scale and at several."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._mirror import mirror
from ..core.options import one_of, positive_number
from ..errors import InputError
from ..kernels.powers import powers
from ._shared.inputs import DataRange
from ._shared.local_similarity import Index, Window, unpadded
from ._shared.structural import EXTRA, SCORE, Border, Reduction, StructuralSimilarity


class StructuralSimilarityIndexMeasure(StructuralSimilarity):
    """How alike two images are in local mean, contrast and structure (Wang et al., 2004). Equal images give 1.

    An image's score is the mean over its channels and pixels, and is NaN if a pixel is. Images may differ in size.

    Args:
        gaussian_kernel: whether the window is Gaussian, or else uniform.
        sigma: the standard deviation of a Gaussian window, for all axes or for each. It is cut off at 3.5 of them.
        kernel_size: the size of a uniform window, for all axes or for each.
        reduction: how the images' scores are combined: their mean, their sum, or all of them in id order.
        data_range: the distance from the least possible value to the greatest; or those two, to which the inputs are
            then clamped. By default it is the range of the whole dataset, for which the images must be kept.
        k1: steadies the luminance term, as a fraction of the data range.
        k2: steadies the term for contrast and structure, likewise.
        return_full_image: also return the index of every pixel; as a list, if the images differ in size.
        return_contrast_sensitivity: also return each image's score without the luminance term, on the valid pixels.
        border: `"reflect"` pads the images, as TorchMetrics does. `"valid"` scores only the pixels whose window lies
            within the image, as the authors' script and scikit-image do.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> image = torch.linspace(0, 1, 256).view(1, 1, 16, 16)
        >>> StructuralSimilarityIndexMeasure(data_range=1.0, border="valid")(0.75 * image, image)
        tensor(0.9240, dtype=torch.float64)
    """

    def __init__(
        self,
        gaussian_kernel: bool = True,
        sigma: float | Sequence[float] = 1.5,
        kernel_size: int | Sequence[int] = 11,
        reduction: Reduction = "elementwise_mean",
        data_range: DataRange | None = None,
        k1: float = 0.01,
        k2: float = 0.03,
        return_full_image: bool = False,
        return_contrast_sensitivity: bool = False,
        *,
        border: Border = "reflect",
        **kwargs: Any,
    ) -> None:
        super().__init__(gaussian_kernel, sigma, kernel_size, reduction, data_range, k1, k2, border, **kwargs)
        if return_full_image and return_contrast_sensitivity:
            raise InputError(
                "`return_full_image` and `return_contrast_sensitivity` are mutually exclusive. Build a metric for each."
            )
        self.return_full_image, self.return_contrast_sensitivity = return_full_image, return_contrast_sensitivity
        if self._returns_extra:
            self._stock_states += (EXTRA,)

    @property
    def _returns_extra(self) -> bool:  # type: ignore[override]
        return bool(self.return_full_image or self.return_contrast_sensitivity)

    def _least_sizes(self, window: Window) -> list[int]:
        valid = unpadded(window) if self.return_contrast_sensitivity else window
        return [max(axis.least_size, other.least_size) for axis, other in zip(window, valid, strict=True)]

    def _scores(self, preds: Tensor, target: Tensor, ranges: Sequence[DataRange]) -> dict[str, Tensor]:
        (images,), window = self._pyramid(preds, target), self._window(preds.ndim - 2)
        maps: list[Tensor] | None = [] if self.return_full_image else None
        scores = {SCORE: Index(window, ranges[0], self.k1, self.k2).means(*images, maps)}
        if maps:
            scores[EXTRA] = torch.cat(maps).unflatten(0, preds.shape[:2])
        elif self.return_contrast_sensitivity:
            scores[EXTRA] = Index(unpadded(window), ranges[0], None, self.k2).means(*images)
        return scores


class MultiScaleStructuralSimilarityIndexMeasure(StructuralSimilarity):
    """SSIM over a pyramid of images, each half the size of the one before (Wang et al., 2003). Equal images give 1.

    An image's score is the product of its contrast sensitivity at each scale but the coarsest and its SSIM at that
    one, each to the power of its beta. Images may differ in size; with the defaults, from 176 pixels a side.

    Args:
        gaussian_kernel: as for `StructuralSimilarityIndexMeasure`.
        kernel_size: likewise.
        sigma: likewise.
        reduction: likewise.
        data_range: likewise. By default each scale has the range of the whole dataset at that scale.
        k1: likewise.
        k2: likewise.
        betas: the exponent of each scale, from the finest.
        normalize: what becomes of a factor x: `"relu"` takes max(x, 0), and `"simple"` takes (x + 1) / 2. With None,
            a negative factor gives NaN.
        border: `"valid"` does not pad the coarsest scale, and keeps an odd last row or column when it halves an image,
            as the authors' script does. TorchMetrics pads the one and drops the other.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> image = torch.linspace(0, 1, 176**2).view(1, 1, 176, 176)
        >>> MultiScaleStructuralSimilarityIndexMeasure(data_range=1.0)(0.75 * image, image)
        tensor(0.9691, dtype=torch.float64)
    """

    def __init__(
        self,
        gaussian_kernel: bool = True,
        kernel_size: int | Sequence[int] = 11,
        sigma: float | Sequence[float] = 1.5,
        reduction: Reduction = "elementwise_mean",
        data_range: DataRange | None = None,
        k1: float = 0.01,
        k2: float = 0.03,
        betas: tuple[float, ...] = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333),
        normalize: Literal["relu", "simple"] | None = "relu",
        *,
        border: Border = "reflect",
        **kwargs: Any,
    ) -> None:
        super().__init__(gaussian_kernel, sigma, kernel_size, reduction, data_range, k1, k2, border, **kwargs)
        if not isinstance(betas, Sequence) or not betas:
            raise InputError(f"`betas` must be a tuple with an exponent for each scale, got {betas!r}.")
        self.betas = tuple(positive_number(beta, "betas", or_zero=True) for beta in betas)
        self.normalize = one_of(normalize or None, ("relu", "simple", None), "normalize")

    @property
    def _scales(self) -> int:  # type: ignore[override]
        return len(self.betas)

    def _least_sizes(self, window: Window) -> list[int]:
        halvings = self._scales - 1
        if self.border == "valid":
            return [((axis.least_size - 1) << halvings) + 1 for axis in window]
        least = [max(axis.least_size << halvings, (2 * axis.radius + 1) << halvings >> 1) for axis in window]
        # TorchMetrics has a limit of its own on the last two axes.
        for axis, size in zip((-2, -1), self._by_axis("kernel_size", len(window)), strict=False):
            least[axis] = max(least[axis], 2**self._scales, size * max(1, halvings) ** 2)
        return least

    def _scores(self, preds: Tensor, target: Tensor, ranges: Sequence[DataRange]) -> dict[str, Tensor]:
        window = self._window(preds.ndim - 2)
        indices = [Index(unpadded(window), data_range, None, self.k2) for data_range in ranges[:-1]]
        indices.append(Index(window, ranges[-1], self.k1, self.k2))
        means = [index.means(*images) for index, images in zip(indices, self._pyramid(preds, target), strict=True)]
        factors = torch.stack(means).cpu()  # the logarithms of a GPU have other last bits
        if self.normalize is not None:
            factors = factors.relu() if self.normalize == "relu" else (factors + 1) / 2
        score = torch.ones_like(factors[0])
        for factor, beta in zip(factors, self.betas, strict=True):
            score = score * powers(factor, beta) if beta else score
        return {SCORE: score}


mirror(globals())

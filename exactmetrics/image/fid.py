"""The Fréchet inception distance."""

from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from .._mirror import mirror
from ..core import Job
from ..core.hints import Bias
from ._shared.feature_metrics import FeatureDistance
from ._shared.feature_table import FeatureTable
from ._shared.frechet import frechet_distance

if TYPE_CHECKING:  # `mirror` supplies these
    from torchmetrics.image.fid import NoTrainInceptionV3 as NoTrainInceptionV3


class FrechetInceptionDistance(FeatureDistance):
    """The Fréchet distance between Gaussians fitted to the features of real and of generated images.

    It is |m1 - m2|^2 + tr(C1 + C2 - 2 sqrt(C1 C2)), where m are the means and C the covariances, with n - 1 as the
    divisor. Each set needs two images, and may have fewer than there are features. The value does not depend on the
    order of the images, so they need no ids. `forward` gives NaN for a batch of one kind.

    Args:
        feature: the layer of Inception with 64, 192, 768 or 2048 features, which needs torch-fidelity; a network that
            returns a vector for each image; or None, if `update` is to get the features themselves.
        reset_real_features: if False, `reset` keeps the real images' features.
        normalize: Inception's images are floats from 0 to 1, not bytes. Any other network gets its images as they come.
        input_img_size: has no effect, since the number of features is taken from the first image.
        feature_extractor_weights_path: a file with Inception's weights, which are otherwise downloaded.
        antialias: whether Inception resizes images with antialiasing. If False, it does so as TensorFlow 1 did.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> fid = FrechetInceptionDistance(feature=None)
        >>> fid.update([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]], real=True)
        >>> fid.update([[0.0, 4.0], [1.0, 4.0], [2.0, 4.0]], real=False)
        >>> fid.compute()
        tensor(11., dtype=torch.float64)
    """

    _stock_states = tuple(
        f"{kind}_features_{total}" for kind in ("real", "fake") for total in ("sum", "cov_sum", "num_samples")
    )

    def __init__(
        self,
        feature: int | Module | None = 2048,
        reset_real_features: bool = True,
        normalize: bool = False,
        input_img_size: tuple[int, int, int] = (3, 299, 299),
        feature_extractor_weights_path: str | None = None,
        antialias: bool = True,
        **kwargs: Any,
    ) -> None:
        options = {"feature_extractor_weights_path": feature_extractor_weights_path, "antialias": antialias}
        super().__init__(feature, normalize, options, reset_real_features=reset_real_features, **kwargs)
        self.input_img_size, self.antialias = input_img_size, antialias

    def _shortage(self, table: FeatureTable) -> str | None:
        real, generated = (len(table.positions(real)) for real in (True, False))
        if min(real, generated) > 1:
            return None
        return (
            f"More than one sample of each kind is needed for a covariance, but {real:,} real and {generated:,} "
            "generated images have arrived. Call update with real=True and with real=False."
        )

    def _score(self, table: FeatureTable) -> float | None:
        return frechet_distance(table)

    def depends_on_order(self) -> bool:
        return False

    def _bias(self) -> Bias:
        return "value"

    def _stock_state(self, name: str, job: Job | None) -> Any:
        if job is None:
            rows: Any = torch.zeros(0, self._width or 1, dtype=torch.float64, device="cpu")
        else:
            table = FeatureTable(job, self.device)
            positions = table.positions(real=name.startswith("real"))
            rows = positions if name.endswith("num_samples") else table.fetch([positions])
        if name.endswith("num_samples"):
            return torch.tensor(len(rows), device=self.device)
        return rows.T @ rows if name.endswith("cov_sum") else rows.sum(0)


mirror(globals())

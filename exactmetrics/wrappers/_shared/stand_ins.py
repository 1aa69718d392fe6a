"""Metrics that are reduced in place of the few stock classes whose own states do not suit that."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.image import root_mean_squared_error_using_sliding_window

from .isolation import light_copy
from .stock_states import drop_state, mark_updated

_FEATURE_ROWS = 1024


class StandIn(Metric):
    """Accumulates in its own way, and hands that to a copy of the stock metric for the value."""

    stock: Any

    def __init__(self, stock: Any) -> None:
        super().__init__()
        vars(self)["stock"] = stock  # not a submodule, so that its states are not taken for ours

    def as_stock(self) -> Any:
        raise NotImplementedError

    def compute(self) -> Any:
        return self.as_stock().compute()


class FeatureLists(StandIn):
    """FID, keeping each image's features. What one image adds to FID's own states is a whole covariance matrix."""

    real: list[Tensor]
    generated: list[Tensor]

    def __init__(self, fid: Any) -> None:
        super().__init__(fid)
        self.add_state("real", [])
        self.add_state("generated", [])

    def update(self, imgs: Tensor, real: bool) -> None:
        fid = self.stock
        if fid.normalize and not getattr(fid, "used_custom_model", False):
            imgs = imgs.mul(255).to(torch.uint8)
        (self.real if real else self.generated).append(fid.inception(imgs).reshape(len(imgs), -1))

    def as_stock(self) -> Any:
        fid = light_copy(self.stock)
        network, normalize = fid.inception, fid.normalize
        fid.inception, fid.normalize = torch.nn.Identity(), False
        for real, features in ((True, self.real), (False, self.generated)):
            for start in range(0, len(features), _FEATURE_ROWS):
                fid.update(torch.cat(features[start : start + _FEATURE_ROWS]).double(), real=real)
        fid.inception, fid.normalize = network, normalize
        return fid


class WindowErrorSum(StandIn):
    """The sliding-window RMSE, without the map that the stock class adds up beside its states and never returns."""

    errors: Tensor
    images: Tensor

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.add_state("errors", torch.zeros((), device=stock.device), "sum")
        self.add_state("images", torch.zeros((), device=stock.device), "sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        error: Any = root_mean_squared_error_using_sliding_window(preds, target, self.stock.window_size)
        self.errors += error * len(preds)
        self.images += len(preds)

    def as_stock(self) -> Any:
        rmse = light_copy(self.stock)
        rmse.rmse_val_sum, rmse.total_images, rmse.rmse_map = self.errors, self.images, torch.zeros_like(self.errors)
        mark_updated(rmse)
        return rmse


def without_unused_list(variation: Any) -> Metric:
    """`TotalVariation` without its list state where that is unused, since it would keep a row for every sample."""
    if variation.reduction not in (None, "none"):
        variation = light_copy(variation)
        drop_state(variation, "score_list")
    return variation

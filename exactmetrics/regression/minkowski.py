"""The Minkowski distance."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from ..core import Data
from ..core.terms import Term
from ..errors import InputError
from ..kernels.powers import powers
from ._shared.deviations import DeviationFromTargets


class _OrderError(InputError, TorchMetricsUserError):
    """Programs written for TorchMetrics catch its own error for a wrong `p`."""


class MinkowskiDistance(DeviationFromTargets):
    """sum(|pred - target|**p)**(1 / p), over all elements of all samples.

    Args:
        p: the order, from 1 up.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> MinkowskiDistance(p=2)([4.0, 5.0], [1.0, 1.0])
        tensor(5., dtype=torch.float64)
    """

    p: float
    _strict = True

    def __init__(self, p: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(p, numbers.Real) or not 1 <= p < math.inf:
            raise _OrderError(f"`p` must be a finite number from 1 up, got {p!r}.")
        self.p = float(p)

    def _deviation(self, preds: Tensor, target: Tensor) -> Tensor:
        return powers((preds - target).abs_(), self.p)

    def finish(self, data: Data) -> Any:
        return data["error"].item() ** (1 / self.p) if data.count("error") else math.nan

    def _element_values(self, terms: Mapping[str, Term]) -> np.ndarray:
        return np.array([error ** (1 / self.p) for error in super()._element_values(terms).tolist()])

    def update_key(self) -> tuple[Any, ...]:
        return *super().update_key(), self.p

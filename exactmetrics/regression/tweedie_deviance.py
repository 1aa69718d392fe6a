"""The mean Tweedie deviance."""

import math
import numbers
from typing import Any

from torch import Tensor

from ..core import RowKeywords
from ..core.checks import ValidateArgs, check
from ..errors import InputError
from ..kernels.arrays import native, tensor
from ..kernels.powers import divided, powers, times_log
from ._shared.deviations import DeviationFromTargets


class TweedieDevianceScore(DeviationFromTargets):
    """The mean over all elements of the deviance of a target y from its predicted mean m.

    For `power` 0 (normal) it is (y - m)**2, for 1 (Poisson) 2 (y log(y / m) + m - y), and for 2 (gamma)
    2 (log(m / y) + y / m - 1). Otherwise it is 2 (max(y, 0)**b / (a b) - y m**a / a + m**b / b), with a = 1 - power
    and b = 2 - power. Unless `power` is 0, m must be above 0. From 1 up y must be at least 0, and from 2 up above 0.

    Args:
        power: the power of the distribution. There is none between 0 and 1.
        validate_args: unless `power` is 0, refuse values for which there is no deviance, which waits for the device.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> TweedieDevianceScore(power=1)([1.0, 2.0], [0.0, 2.0])
        tensor(1., dtype=torch.float64)
    """

    higher_is_better = None  # type: ignore[assignment]
    power: float
    validate_args: ValidateArgs
    _strict = True

    def __init__(self, power: float = 0.0, *, validate_args: ValidateArgs = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(power, numbers.Real) or not math.isfinite(power) or 0 < power < 1:
            raise InputError(f"`power` must be a finite number up to 0 or from 1 up, got {power!r}.")
        self.power, self.validate_args = float(power), validate_args

    def _check_values(self, preds: Tensor, target: Tensor, rows: RowKeywords) -> None:
        if not (self.power and self.validate_args):
            return
        low_preds = native(preds) <= 0
        low_targets = native(target) <= 0 if self.power >= 2 else native(target) < (0 if self.power > 0 else -math.inf)
        low_preds, low_targets = self._blanked(rows, tensor(low_preds), tensor(low_targets))
        start, fix = f"With power={self.power:g},", "To leave such elements out, pass mask=."
        check(self.validate_args, native(low_preds), preds, f"{start} `preds` must be above 0", fix)
        bound = "above" if self.power >= 2 else "at least"
        check(self.validate_args, native(low_targets), target, f"{start} `targets` must be {bound} 0", fix)

    def _deviation(self, preds: Tensor, target: Tensor) -> Tensor:
        if self.power == 0:
            return powers(preds - target, 2)
        if self.power == 1:
            half = times_log(target, target / preds).add_(preds - target)
        elif self.power == 2:
            ratio = target / preds
            half = (ratio - 1.0).sub_(ratio.log())
        else:
            a, b = 1 - self.power, 2 - self.power
            half = divided(powers(target.clamp(min=0.0) if b > 2 else target, b), a * b)
            half.add_(divided(preds, b).sub_(divided(target, a)).mul_(powers(preds, a)))
        return half.add_(half)

    def update_key(self) -> tuple[Any, ...]:
        return *super().update_key(), self.power, self.validate_args

"""Powers and logarithms whose bits do not depend on an element's position in its tensor, as those of `pow` do."""

import numpy as np
from torch import Tensor

from .dispatch import kernel

_MOST_FACTORS = 64


def powers(values: Tensor, exponent: float) -> Tensor:
    """`values ** exponent`; for the exponent 1, the tensor itself.

    Small whole exponents are products, so that 3 ** 2 is exactly 9. With any other, a negative value gives NaN.
    """
    if exponent == 1:
        return values
    if exponent != int(exponent) or not 1 < exponent <= _MOST_FACTORS:
        return values.log().mul_(exponent).exp_()
    root = powers(values, exponent // 2)
    return (root * root).mul_(values) if exponent % 2 else root * root


def divided(values: Tensor, divisor: float) -> Tensor:
    """`values / divisor`, correctly rounded. Given a plain number, CUDA would multiply by its reciprocal."""
    return values / values.new_full([1], divisor)


@kernel(device=Tensor.sqrt_)
def square_roots(values: Tensor) -> Tensor:
    """Correctly rounded float64 roots, in place. Those of torch on a CPU can be off by one unit in the last place."""
    with np.errstate(invalid="ignore"):
        np.sqrt(values.numpy(), out=values.numpy())
    return values


def times_log(factors: Tensor, values: Tensor) -> Tensor:
    """`factors * log(values)`, and 0 where the factor is 0. It overwrites `values`."""
    return values.masked_fill_(factors == 0, 1.0).log_().mul_(factors)

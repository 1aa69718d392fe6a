"""The cosine similarity."""

from typing import Any

from torch import Tensor

from ..kernels.powers import square_roots
from ..kernels.row_sums import row_sums
from ._shared.row_scores import Reduction, RowScore


class CosineSimilarity(RowScore):
    """pred . target / (|pred| |target|) for each row of inputs of shape (N, D). A row of zeros gives NaN.

    Args:
        reduction: the `"sum"` or the `"mean"` over the rows; with `"none"` or None, each row's value in id order.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> CosineSimilarity("none")([[3.0, 4.0], [0.0, 2.0]], [[1.0, 0.0], [0.0, -1.0]])
        tensor([ 0.6000, -1.0000], dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(self, reduction: Reduction = "sum", **kwargs: Any) -> None:
        super().__init__(reduction, **kwargs)

    def _scores(self, first: Tensor, second: Tensor) -> Tensor:
        lengths = square_roots(row_sums(first * first)) * square_roots(row_sums(second * second))
        return (row_sums(first * second) / lengths).clamp_(-1.0, 1.0)

"""The Jensen-Shannon divergence."""

import math

from torch import Tensor

from ..kernels.powers import times_log
from ..kernels.row_sums import row_sums
from ._shared.row_scores import Divergence


class JensenShannonDivergence(Divergence):
    """(KL(p, m) + KL(q, m)) / 2 for each row, where m = (p + q) / 2 and KL is `KLDivergence`: from 0 to log(2).

    Args:
        log_prob: whether the inputs are logarithms of probabilities. If not, each row is scaled to add up to 1.
        reduction: the `"mean"` or the `"sum"` over the rows; with `"none"` or None, each row's value in id order.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> JensenShannonDivergence()([[1.0, 0.0]], [[0.0, 1.0]])
        tensor(0.6931, dtype=torch.float64)
    """

    plot_upper_bound = math.log(2)

    def _scores(self, first: Tensor, second: Tensor) -> Tensor:
        p, q = self._probabilities(first), self._probabilities(second)
        both = p + q
        return row_sums(times_log(p, (p + p).div_(both)).add_(times_log(q, (q + q).div_(both)))) / 2

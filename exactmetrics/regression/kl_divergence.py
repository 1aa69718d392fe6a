"""The Kullback-Leibler divergence."""

from torch import Tensor

from ..kernels.powers import times_log
from ..kernels.row_sums import row_sums
from ._shared.row_scores import Divergence


class KLDivergence(Divergence):
    """sum(p log(p / q)) for each row, in nats. An entry adds nothing where p is 0, and infinity where only q is.

    Args:
        log_prob: whether the inputs are logarithms of probabilities. If not, each row is scaled to add up to 1.
        reduction: the `"mean"` or the `"sum"` over the rows; with `"none"` or None, each row's value in id order.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> KLDivergence()([[1.0, 0.0]], [[0.5, 0.5]])
        tensor(0.6931, dtype=torch.float64)
    """

    def _scores(self, first: Tensor, second: Tensor) -> Tensor:
        p = self._probabilities(first)
        if self.log_prob:
            return row_sums((first - second).mul_(p).masked_fill_(p == 0, 0.0))
        return row_sums(times_log(p, p / self._probabilities(second)))

"""Cramér's V."""

from ._shared.association import ScaledPhi


class CramersV(ScaledPhi):
    """sqrt(chi2 / n / min(r - 1, k - 1)), where r and k classes occur in the two inputs. NaN if one is constant.

    Each input holds class numbers of shape (N,), or scores of shape (N, C), of which the first highest counts.

    Args:
        num_classes: the number of classes.
        bias_correction: apply Bergsma's correction, and to a table of 2 x 2 also Yates's.
        nan_strategy: `"replace"` a NaN with a class, or `"drop"` its sample.
        nan_replace_value: the class that replaces NaN.
        **kwargs: the keywords of every `ExactMetric`, and `validate_args=False` to skip the check of the class
            numbers, which waits for the device.

    Examples:
        >>> CramersV(3, bias_correction=False)([0, 0, 1, 1, 2, 2], [0, 0, 1, 1, 1, 1])
        tensor(1., dtype=torch.float64)
    """

    def _scale(self, rows: float, columns: float) -> float:
        return min(rows, columns)

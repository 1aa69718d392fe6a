"""Float sums of rows in a fixed order. The same code runs on every device, so there is nothing to dispatch."""

from torch import Tensor


def row_sums(rows: Tensor) -> Tensor:
    """The sum of each row of a matrix, which it overwrites. The result is a view of the first column.

    The right half of each row is added to the left half until one column remains. So the order of additions depends on
    the width alone, whereas `Tensor.sum` chooses its order by the shape, the layout, the threads and the device.
    """
    width = rows.shape[1]
    while width > 1:
        half = width // 2
        rows[:, :half].add_(rows[:, width - half : width])
        width -= half
    return rows[:, 0]

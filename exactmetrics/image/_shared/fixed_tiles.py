"""Tiles of a fixed shape, for work whose bits depend on the thread count, such as a convolution or a matrix product.

Each tile is a job for `each_on_one_thread`, and several jobs run at once.
"""

from torch import Tensor

from ...kernels.dispatch import can_read

_HOST_TILE, _DEVICE_TILE = 512, 4096


def spans(matrix: Tensor, dim: int) -> list[slice]:
    """Cuts one axis of a matrix into the sides of tiles, of a size that suits its device."""
    step = _HOST_TILE if can_read(matrix) else _DEVICE_TILE
    return [slice(start, start + step) for start in range(0, matrix.shape[dim], step)]

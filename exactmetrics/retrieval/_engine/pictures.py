"""Plots of a search: recall against k, and queries beside their neighbours."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...errors import InputError
from ...kernels.arrays import host

_COLOURS = {True: "tab:green", False: "tab:red", None: "black"}
_LONGEST_ID = 18  # characters that fit above a picture


class Picture(NamedTuple):
    id: Any
    image: Any
    caption: str
    is_positive: bool | None = None  # None for a query


def draw_recall(curve: np.ndarray, ax: Any) -> Any:
    from matplotlib import pyplot, ticker

    ax = pyplot.subplots()[1] if ax is None else ax
    ax.plot(np.arange(1, len(curve) + 1), curve, drawstyle="steps-post", marker="o" if len(curve) <= 30 else None)
    ax.set(xlabel="k", ylabel="recall@k (a positive in the top k)", xscale="log" if len(curve) > 30 else "linear")
    if len(curve) <= 30:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    ax.grid(alpha=0.3)
    return ax.figure, ax


def draw_grid(rows: Sequence[Sequence[Picture]]) -> Any:
    """A row of pictures for each query. Returns the figure and a 2-D array of axes."""
    from matplotlib import pyplot

    width = max(map(len, rows))
    size = 1.6 * width, 1.9 * len(rows)
    figure, axes = pyplot.subplots(len(rows), width, figsize=size, squeeze=False, layout="constrained")
    for row, row_axes in zip(rows, axes, strict=True):
        for ax in row_axes[len(row) :]:
            ax.set_axis_off()
        for picture, ax in zip(row, row_axes, strict=False):
            name, colour = str(picture.id), _COLOURS[picture.is_positive]
            name = name if len(name) <= _LONGEST_ID else f"…{name[1 - _LONGEST_ID :]}"
            ax.imshow(_pixels(picture), cmap="gray")
            ax.set_title(f"{name}\n{picture.caption}", fontsize=8, color=colour, parse_math=False, usetex=False)
            ax.set(xticks=[], yticks=[])
            ax.spines[:].set(color=colour, linewidth=2.5)
    return figure, axes


def _pixels(picture: Picture) -> np.ndarray:
    """An image with its channels last. One that has been normalised for a network is stretched to 0 to 1."""
    image = picture.image.convert("RGBA") if hasattr(picture.image, "convert") else picture.image  # from Pillow
    pixels = host(image.detach()) if isinstance(image, Tensor) else np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and (isinstance(image, Tensor) or pixels.shape[2] > 4):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.dtype.kind not in "biuf" or not (pixels.ndim == 2 or pixels.shape[2:] in [(1,), (3,), (4,)]):
        raise InputError(
            f"The image of id {picture.id!r} must be a PIL image, or an array of shape (H, W), (H, W, C) or (C, H, W) "
            f"with 1, 3 or 4 channels; got a {type(image).__name__} of shape {pixels.shape}."
        )
    if pixels.dtype == np.uint8:
        return pixels
    pixels = pixels.astype(np.float32)
    low, high = min(pixels.min(), 0), max(pixels.max(), 1)
    return (pixels - low) / (high - low)

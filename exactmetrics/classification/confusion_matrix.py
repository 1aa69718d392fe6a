"""Confusion matrices."""

from typing import Any

import numpy as np
from torch import Tensor
from torchmetrics.utilities.plot import plot_confusion_matrix

from ..core import Data
from ..core.checks import ValidateArgs
from ..core.compat.plotting import require_matplotlib
from ..errors import InputError
from ._shared.base import TaskWrapper, divide
from ._shared.counting import Counting
from ._shared.options import Normalize, Task

_SUMMED_AXES = {"true": (-1,), "pred": (-2,), "all": (-2, -1)}


class _ConfusionMatrix(Counting):
    normalize: Normalize

    def _needs_matrix(self) -> bool:
        return True

    def finish(self, data: Data) -> np.ndarray:
        matrix, axes = self._matrix(data), _SUMMED_AXES.get(self.normalize or "none")
        return matrix if axes is None else divide(matrix, matrix.sum(axes, keepdims=True), data.undefined(0.0))

    def undefined_value(self) -> Any:
        side = self.num_classes or 2
        return np.full((self.num_labels, 2, 2) if self.task == "multilabel" else (side, side), np.nan)

    def plot(self, val: Any = None, ax: Any = None, add_text: bool = True, labels: Any = None, cmap: Any = None) -> Any:
        """Draws a matrix, by default the last result, or one for each label. Returns the figure and the axes.

        Args:
            val: a result of this metric.
            ax: the axes to draw on; an array of them for a multilabel matrix.
            add_text: whether to write each cell's value in it.
            labels: the names of the classes or labels.
            cmap: a Matplotlib colour map.
        """
        require_matplotlib()
        val = self._to_plot() if val is None else val
        if not isinstance(val, Tensor):
            raise InputError(f"plot() draws one confusion matrix, a tensor; got a {type(val).__name__}.")
        return plot_confusion_matrix(val.cpu(), ax, add_text, None if labels is None else list(labels), cmap)


class BinaryConfusionMatrix(_ConfusionMatrix, task="binary"):
    """The (2, 2) `ConfusionMatrix` of scores or 0/1 predictions of shape (N, ...)."""

    def __init__(
        self,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        normalize: Normalize = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassConfusionMatrix(_ConfusionMatrix, task="multiclass"):
    """The (C, C) `ConfusionMatrix` of scores of shape (N, C, ...) or labels of shape (N, ...)."""

    def __init__(
        self,
        num_classes: int,
        ignore_index: int | None = None,
        normalize: Normalize = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelConfusionMatrix(_ConfusionMatrix, task="multilabel"):
    """The (L, 2, 2) `ConfusionMatrix` of scores or 0/1 predictions of shape (N, L, ...)."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        ignore_index: int | None = None,
        normalize: Normalize = None,
        validate_args: ValidateArgs = True,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class ConfusionMatrix(TaskWrapper):
    """Counts with a row for each target and a column for each prediction, as int64.

    `normalize` divides by the sums of the rows (`"true"`), of the columns (`"pred"`) or of all cells (`"all"`);
    an empty row or column stays 0. Ties are as in `Accuracy`.

    Examples:
        >>> ConfusionMatrix(task="binary")([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
        tensor([[2, 1],
                [0, 2]])
    """

    variants = (BinaryConfusionMatrix, MulticlassConfusionMatrix, MultilabelConfusionMatrix)

    def __new__(
        cls,
        task: Task,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        normalize: Normalize = None,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())

"""F-scores."""

from typing import Any

import numpy as np

from ..core.checks import ValidateArgs
from ._shared.base import TaskWrapper, divide
from ._shared.counting import Rate
from ._shared.options import Average, Multidim, Task


class _FScore(Rate):
    higher_is_better = True
    beta = 1.0

    def _rate(self, tp: np.ndarray, fp: np.ndarray, tn: np.ndarray, fn: np.ndarray, undefined: float) -> np.ndarray:
        weight = self.beta * self.beta
        return divide((1 + weight) * tp, (1 + weight) * tp + weight * fn + fp, undefined)


class BinaryFBetaScore(_FScore, task="binary"):
    """`FBetaScore` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        beta: float,
        threshold: float = 0.5,
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassFBetaScore(_FScore, task="multiclass"):
    """`FBetaScore` of scores of shape (N, C, ...) or labels of shape (N, ...)."""

    def __init__(
        self,
        beta: float,
        num_classes: int,
        top_k: int = 1,
        average: Average = "macro",
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelFBetaScore(_FScore, task="multilabel"):
    """`FBetaScore` of scores or 0/1 predictions of shape (N, L, ...)."""

    def __init__(
        self,
        beta: float,
        num_labels: int,
        threshold: float = 0.5,
        average: Average = "macro",
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class FBetaScore(TaskWrapper):
    """The harmonic mean of precision and recall in which recall weighs `beta` squared times as much.

    That is (1 + b²) tp / ((1 + b²) tp + b² fn + fp), or `zero_division` for a class that is neither a
    target nor predicted. Ties and averages are as in `Accuracy`.

    Examples:
        >>> FBetaScore(task="binary", beta=2.0)([0.9, 0.8, 0.3, 0.7], [0, 1, 0, 1])
        tensor(0.9091, dtype=torch.float64)
    """

    variants = (BinaryFBetaScore, MulticlassFBetaScore, MultilabelFBetaScore)

    def __new__(
        cls,
        task: Task,
        beta: float = 1.0,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "micro",
        multidim_average: Multidim = "global",
        top_k: int = 1,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())


class BinaryF1Score(_FScore, task="binary"):
    """`F1Score` of scores or 0/1 predictions of shape (N, ...), against targets of that shape."""

    def __init__(
        self,
        threshold: float = 0.5,
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MulticlassF1Score(_FScore, task="multiclass"):
    """`F1Score` of scores of shape (N, C, ...) or labels of shape (N, ...)."""

    def __init__(
        self,
        num_classes: int,
        top_k: int = 1,
        average: Average = "macro",
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class MultilabelF1Score(_FScore, task="multilabel"):
    """`F1Score` of scores or 0/1 predictions of shape (N, L, ...)."""

    def __init__(
        self,
        num_labels: int,
        threshold: float = 0.5,
        average: Average = "macro",
        multidim_average: Multidim = "global",
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        *,
        from_logits: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self._initialise(locals())


class F1Score(TaskWrapper):
    """The harmonic mean of precision and recall, 2 tp / (2 tp + fn + fp): `FBetaScore` with `beta=1`.

    Examples:
        >>> F1Score(task="multiclass", num_classes=3, average="macro")([0, 2, 1, 1], [0, 1, 1, 1])
        tensor(0.6000, dtype=torch.float64)
    """

    variants = (BinaryF1Score, MulticlassF1Score, MultilabelF1Score)

    def __new__(
        cls,
        task: Task,
        threshold: float = 0.5,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: Average = "micro",
        multidim_average: Multidim = "global",
        top_k: int = 1,
        ignore_index: int | None = None,
        validate_args: ValidateArgs = True,
        zero_division: float = 0,
        **kwargs: Any,
    ) -> Any:
        return cls._build(locals())

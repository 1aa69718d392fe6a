"""The package's errors and its one warning."""

import inspect
import warnings


class ExactMetricsError(Exception):
    """Base of every error that exactmetrics raises."""


class InputError(ExactMetricsError, ValueError):
    """An argument or a batch is not what the metric takes."""


class ShapeError(InputError, RuntimeError):
    """The shapes of two inputs do not fit together. Programs written for TorchMetrics catch this as a RuntimeError."""


class LabelError(InputError, RuntimeError):
    """A label is not one of the classes. Programs written for TorchMetrics catch this as a RuntimeError."""


class CoverageError(ExactMetricsError):
    """The rows that arrived are not the dataset's samples, once each."""


class SyncError(ExactMetricsError):
    """The ranks disagree, or one of them failed or never came."""


class InexactWarning(UserWarning):
    """The result may differ from that of one process that saw each sample once."""


def warn(message: str, category: type[Warning] = InexactWarning) -> None:
    """Warns at the user's own line, however many library frames lie in between."""
    libraries = ("exactmetrics", "torchmetrics", "torch", "contextlib")
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in libraries:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

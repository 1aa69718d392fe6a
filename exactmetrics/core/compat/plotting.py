"""Drawing, with TorchMetrics' own routines."""

import importlib.util
from typing import Any

from torchmetrics import Metric
from torchmetrics.utilities.plot import plot_single_or_multi_val

from ...errors import ExactMetricsError
from ..state.columns import moved


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ExactMetricsError("plot() needs matplotlib, which is not installed. Install the `plot` extra.")


def plot_values(metric: Metric, values: Any, ax: Any) -> Any:
    require_matplotlib()
    return plot_single_or_multi_val(
        moved(values, "cpu"),
        ax=ax,
        higher_is_better=metric.higher_is_better,
        name=type(metric).__name__,
        lower_bound=metric.plot_lower_bound,
        upper_bound=metric.plot_upper_bound,
        legend_name=metric.plot_legend_name,
    )

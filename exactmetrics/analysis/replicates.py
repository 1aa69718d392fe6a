"""The bootstrap replicates of a metric or of a container's value, for `BootStrapper`."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from ..core import ExactMetric
from ..core.compat.eager import without_compile_or_autocast
from ..core.containers import exact_within
from ..core.evaluation import NO_SAMPLE_IDS, evaluate
from ..core.identity.marks import Mark
from ..core.patching import replaced
from ..distributed import ALONE, Peers
from ..errors import InexactWarning, warn
from ..kernels.dispatch import widest_float
from . import bootstrap
from .population import population_of
from .run import Run
from .spread import often_undefined
from .subjects import subjects
from .values import Layout


class Resampled(NamedTuple):
    """A value's layout, and its row for each replicate. Each method returns a value of that layout."""

    layout: Layout
    rows: np.ndarray

    def mean(self) -> Any:
        with np.errstate(invalid="ignore"):
            return self._value(np.nansum(self.rows, 0) / np.count_nonzero(~np.isnan(self.rows), 0))

    def std(self) -> Any:
        return self._value(bootstrap.percentiles(self.rows, 0.5)[3])

    def quantile(self, share: float | Tensor) -> Any:
        """Of all numbers of a tensor together."""
        shares = torch.as_tensor(share, dtype=torch.float64, device="cpu").numpy()

        def of(numbers: np.ndarray) -> np.ndarray:
            defined = numbers[~np.isnan(numbers)]
            with np.errstate(invalid="ignore"):
                return np.quantile(defined, shares) if defined.size else shares * np.nan

        return self.layout.rebuilt(lambda field: _tensor(of(self.rows[:, field.numbers]), field.device))

    def raw(self) -> Any:
        return self.layout.rebuilt(
            lambda field: _tensor(self.rows[:, field.numbers], field.device).reshape(len(self.rows), *field.shape)
        )

    def _value(self, row: np.ndarray) -> Any:
        return self.layout.rebuilt(lambda field: field.of(row))


def _tensor(numbers: Any, device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=widest_float(device), device=device)


@without_compile_or_autocast
def replicates_of(holder: Metric, count: int, is_batch: bool) -> Resampled:
    """Collective, unless the metrics hold only the batch of a `forward`, which also gives no warning."""
    metrics = list({id(metric): metric for metric in exact_within(holder)}.values())
    found = [_of_one(metric, Run("BootStrapper", replicates=count, progress=False), is_batch) for metric in metrics]
    if holder is metrics[0]:
        return found[0]

    def combined(values: list[Any]) -> Any:
        """The container's value, if its metrics had these. Their replicates are paired, since the ids decide them."""
        with ExitStack() as stack:
            for metric, value in zip(metrics, values, strict=True):
                stack.enter_context(replaced(metric, compute=lambda value=value: value))
            return holder.compute()

    layout = Layout(combined([each.layout.value for each in found]))
    values = (combined([each._value(each.rows[number]) for each in found]) for number in range(count))
    return Resampled(layout, np.stack([layout.row(value) for value in values]))


def _of_one(metric: ExactMetric, run: Run, is_batch: bool) -> Resampled:
    subjects(metric, run.caller)  # refuses a metric that cannot be resampled as a whole
    state = metric._state
    with Peers(ALONE) if is_batch else metric._peers(run.caller, run.arguments) as peers, run.working(peers):
        evaluation = evaluate(metric, state, peers)
        layout = Layout(metric._value_of(evaluation.data))
        rows = np.full((run.replicates, layout.size), np.nan)
        if evaluation.data is not None:
            # `interval` refuses rows that no id puts in order. Their replicates are valid, but depend on the split.
            population = population_of(metric, evaluation._replace(arbitrary_order=False), run.caller)
            bootstrap.check_resamplable(population, run)
            population.check_independent(run)
            if evaluation.arbitrary_order and population.clusters is None and Mark.UNGUARDED not in evaluation.marks:
                run.warn(f"BootStrapper draws the samples in id order. {NO_SAMPLE_IDS}", InexactWarning)
            rows = bootstrap.replicate_values(population, layout, run)
            # If a NaN or an infinity among the samples has spoilt the value, replicates that miss it say nothing.
            spoilt = ~np.isfinite(layout.row(layout.value))
            rows[:, spoilt] = np.nan
            undefined = often_undefined(np.isnan(rows[:, ~spoilt]).sum(0), run.replicates)
            if undefined and not population.job.partial:
                run.warn(
                    f"the value is undefined in {undefined:,} of {run.replicates:,} replicates, which drew no sample, "
                    "or none of some class. BootStrapper's results rest on the others. Evaluate on more samples."
                )
    if not is_batch:
        metric._conclude(state, evaluation)
        for message, category in run.take_warnings():
            warn(f"{metric._known_as()}: {message}", category)
    return Resampled(layout, rows)

"""`interval`: a metric's value with its error bars."""

from typing import Any, NamedTuple

import numpy as np

from ..core.compat.eager import without_compile_or_autocast
from ..core.evaluation import Evaluation
from . import bootstrap, closed_forms
from .closed_forms import Outcomes
from .options import Method, Run
from .population import DerivedUnits, Population, population_of
from .results import Estimate
from .subjects import Subject, evaluated, for_each, subjects
from .unit_values import known_values
from .values import Field, Layout

FEW_CLUSTERS = 20  # below this many, a 95% interval covers less than about 92%
_MANY_UNDEFINED = 0.01  # of the replicates


@without_compile_or_autocast
def interval(
    metric: Any,
    level: float = 0.95,
    method: Method = "auto",
    replicates: int = 1000,
    seed: int = 0,
    *,
    max_memory: int | str | None = None,
    progress: bool = True,
) -> Any:
    """The metric's value with a confidence interval, as an `Estimate`. Collective, with the same bits on any split.

    A collection, or a metric that returns a dict or a tuple, gives a dict or a tuple of them.

    Args:
        metric: an exact metric or a collection, with `keep_samples=True` or fed `index=`, `slices=` or `cluster=`.
        level: the share of such intervals that should hold the true value.
        method: `"bootstrap"` resamples clusters, or else samples or queries, and gives percentile bounds. `"wilson"` is
            for a plain proportion and `"delong"` for a binary AUROC; `"auto"` takes them where there are no weights
            and no clusters, and otherwise the bootstrap.
        replicates: how many resamples the bootstrap takes.
        seed: decides the resamples, together with the ids.
        max_memory: a bound on the bootstrap's working memory, in bytes or as `"512MB"`. By default 256 MiB.
        progress: show a bar on rank 0 once the work has taken five seconds.

    Examples:
        >>> import exactmetrics as em
        >>> accuracy = em.BinaryAccuracy(keep_samples=True)
        >>> accuracy.update([1] * 80 + [0] * 20, [1] * 100)
        >>> em.interval(accuracy)
        0.8000 (95% interval 0.7112 to 0.8666; wilson, 100 samples)
    """
    run = Run("interval", level, method, replicates, seed, max_memory, progress)

    def analyse(subject: Subject) -> Any:
        with evaluated(run, subject) as (evaluation,):
            value = subject.metric._value_of(evaluation.data)
            run.expect(run.replicates)
            spread = spread_of(population_or_none(subject, evaluation, run), value, run)
            summary = spread.summary(run)
            for doubt in summary.doubts(run):
                run.warn(doubt)
        return summary.estimates(subject, value, run)

    return for_each(subjects(metric, "interval"), analyse)


def population_or_none(subject: Subject, evaluation: Evaluation, run: Run) -> Population | None:
    """Collective. None if no sample has arrived."""
    return None if evaluation.data is None else population_of(subject.metric, evaluation, run.caller)


class Summary(NamedTuple):
    """An interval for each number of a value's row."""

    low: np.ndarray
    high: np.ndarray
    stderr: np.ndarray
    undefined: np.ndarray  # how many replicates were
    method: str
    samples: int
    clusters: int | None
    quiet: bool  # for an evaluation that is empty or was cut short, where nothing else is to be expected

    def details(self, field: Field, subject: Subject, run: Run) -> dict[str, Any]:
        """The fields that an `Estimate` and a `Comparison` share."""
        return {
            **{name: field.of(getattr(self, name)) for name in ("low", "high", "stderr")},
            **{name: getattr(self, name) for name in ("method", "samples", "clusters")},
            "level": run.level,
            "replicates": run.replicates if self.method == "bootstrap" else None,
            "undefined": int(self.undefined[field.numbers].max(initial=0)),
            "name": " ".join([subject.name, *map(str, field.path)]),
        }

    def estimates(self, subject: Subject, value: Any, run: Run) -> Any:
        """The value, with an `Estimate` in place of each tensor."""
        layout = Layout(subject.present(value))
        return layout.rebuilt(lambda field: Estimate(value=layout.leaf(field), **self.details(field, subject, run)))

    def doubts(self, run: Run) -> list[str]:
        """Reasons not to trust the interval."""
        doubts: list[str] = []
        if self.quiet:
            return doubts
        if self.clusters is not None and self.clusters < FEW_CLUSTERS:
            doubts.append(
                f"there are only {self.clusters} clusters, and with fewer than {FEW_CLUSTERS} an interval is too "
                "narrow. Report each cluster's value with by_slice, or evaluate on more."
            )
        if (undefined := int(self.undefined.max(initial=0))) > _MANY_UNDEFINED * run.replicates:
            doubts.append(
                f"the value is undefined in {undefined:,} of {run.replicates:,} replicates, as when a rare class is "
                "not drawn. The interval rests on the others, so it may be too narrow. Evaluate on more samples or, "
                "for an average of areas, pass skip_absent=True."
            )
        elif np.isnan(self.stderr).any() and self.method != "bootstrap":
            doubts.append(
                f'there are too few samples of the kinds that method="{self.method}" needs, so the bounds are NaN.'
            )
        return doubts


class Spread(NamedTuple):
    """How a value varies with the samples: either its replicates, or the outcomes that a formula needs."""

    value: np.ndarray  # its row
    replicates: np.ndarray | None
    outcomes: Outcomes | None
    samples: int
    clusters: int | None
    quiet: bool

    def summary(self, run: Run) -> Summary:
        """Collective."""
        if self.outcomes is not None:
            return self.summary_of(closed_forms.single(self.outcomes, self.value[0], run.level))
        assert self.replicates is not None
        return self.summary_from(self.replicates, run)

    def summary_of(self, bounds: closed_forms.Bounds) -> Summary:
        assert self.outcomes is not None
        low, high, stderr = np.array(bounds[:3])[:, None]
        return Summary(low, high, stderr, np.zeros(1, int), self.outcomes.method, self.samples, None, self.quiet)

    def summary_from(self, replicates: np.ndarray, run: Run) -> Summary:
        low, high, stderr = bootstrap.percentile_bounds(replicates, run.level)
        if (self.clusters or self.samples) < 2:  # every replicate repeats the same one
            low = high = stderr = np.full_like(low, np.nan)
        # A number that is NaN by the metric's own rule, such as a skipped class's, needs no report.
        undefined = np.isnan(replicates).sum(0) * ~np.isnan(self.value)
        return Summary(low, high, stderr, undefined, "bootstrap", self.samples, self.clusters, self.quiet)


def spread_of(population: Population | None, value: Any, run: Run, closed_form: bool = True) -> Spread:
    """Collective. It advances the progress bar by `run.replicates`."""
    layout = Layout(value)
    row = layout.row(value)
    if population is None:
        return Spread(row, np.full((1, layout.size), np.nan), None, 0, None, True)
    bootstrap.check_resamplable(population, run)
    outcomes = closed_forms.outcomes_of(population, layout, run) if closed_form else None
    replicates = None
    if outcomes is None:
        replicates = bootstrap.replicate_values(population, layout, run)
    else:
        run.advance(run.replicates)
    return Spread(row, replicates, outcomes, counted(population), population.cluster_count, population.job.partial)


def counted(population: Population) -> int:
    """Collective. The number of samples, or that of the units which are not skipped."""
    known = known_values(population.unweighted()) if isinstance(population, DerivedUnits) else None
    return population.size if known is None else int(np.count_nonzero(~np.isnan(known.values)))

"""`interval`: a metric's value with its error bars."""

from typing import Any

from ..core.compat.eager import without_compile_or_autocast
from .run import Method, Run
from .spread import spread_of
from .subjects import Subject, evaluated, for_each, population_or_none, subjects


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
        method: `"bootstrap"` resamples clusters, or else samples or queries, and gives percentile bounds. `"basic"`
            mirrors those about the value, for a metric that resampling shifts. `"centered"` moves them so that the
            replicates' median is the value. `"wilson"` is for a plain proportion and `"delong"` for a binary AUROC;
            `"auto"` takes those two where there are no weights and no clusters, `"centered"` for FID, KID and the
            Inception score, and otherwise `"bootstrap"`.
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

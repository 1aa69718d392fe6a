"""How often a 95% interval holds the true value, and how often equally good models are called different.

Every trial is seeded by its number, so the tables do not depend on the machine. Each study yields the rows of a table,
its header first.
"""

import warnings
from functools import partial

import numpy as np

import exactmetrics as em
from benchmarks.populations import AUROC, MODELS, MSE, Accuracy, AveragePrecision, Draw, MacroF1, Recall

SAMPLES, CLUSTERS = 3000, 300
TRIALS, FEW_TRIALS = 750, 250
REPLICATES = 400
POPULATIONS = {
    "accuracy": Accuracy(),
    "macro F1": MacroF1(),
    "AUROC": AUROC(),
    "AP": AveragePrecision(),
    "MSE": MSE(),
    "recall@5": Recall(),
}


def fed_models(population, trial, samples=SAMPLES, clusters=None, pass_cluster=True, **keywords):
    """A metric for each of the two models, updated with the trial's samples."""
    draw = Draw(np.random.default_rng(trial), samples, clusters)
    if clusters and pass_cluster:
        keywords["cluster"] = draw.cluster
    for update in population.updates(draw):
        metric = population.metric()
        metric.update(**update, **keywords)
        yield metric


def options(trial):
    return {"replicates": REPLICATES, "seed": trial, "progress": False}


def interval(population, trial, method="auto", **design):
    return em.interval(next(fed_models(population, trial, **design)), method=method, **options(trial))


def worst_slice(population, trial):
    metric = next(fed_models(population, trial, slices={"site": np.arange(SAMPLES) % 20}))
    return em.by_slice(metric, interval=True, **options(trial)).worst


def percent(outcomes):
    return f"{100 * np.mean(outcomes):.1f}%"


def covered(estimates, truth):
    """An interval with NaN bounds counts as a miss."""
    return percent([bool(estimate.low <= truth <= estimate.high) for estimate in estimates])


def compared(population, clusters):
    """The method, the coverage of both models' intervals, and how often the models are called different."""
    estimates, different = [], []
    for trial in range(TRIALS):
        models = dict(zip(MODELS, fed_models(population, trial, clusters=clusters), strict=True))
        comparisons = em.compare(models, **options(trial))
        estimates += comparisons.estimates.values()
        different.append(bool(comparisons[MODELS].p_value < 0.05))
    return estimates[0].method, covered(estimates, population.truth), percent(different)


def coverage(repeats):
    """95% intervals and tests at the 5% level, on 3,000 samples."""
    yield "Metric", "True value", "Samples", "Method", "Covered", "Called different", "Covered without `cluster=`"
    for name, population in POPULATIONS.items():
        yield name, f"{population.truth:.3f}", "independent", *compared(population, None), ""
        ignoring = [interval(population, trial, clusters=CLUSTERS, pass_cluster=False) for trial in range(FEW_TRIALS)]
        yield "", "", f"in {CLUSTERS} clusters", *compared(population, CLUSTERS), covered(ignoring, population.truth)


HARD_CASES = [
    *((f"accuracy in {n} clusters", Accuracy(), partial(interval, clusters=n)) for n in (5, 10, 20, 40)),
    *(
        (f"{name} with {n} positives in 1,000 samples", kind(n / 1000, fixed=True), partial(interval, samples=1000))
        for name, kind in [("AUROC", AUROC), ("AP", AveragePrecision)]
        for n in (5, 20)
    ),
    *(
        ("macro F1 of 300 classes, most with under 5 samples", MacroF1(classes=300), partial(interval, method=method))
        for method in ("bootstrap", "basic")
    ),
    ("MSE with heavy tails: Student's t, 3 degrees of freedom", MSE(degrees=3), interval),
    *(
        ("accuracy of 0.998 on 500 samples", Accuracy(right=0.998), partial(interval, samples=500, method=method))
        for method in ("bootstrap", "wilson")
    ),
    ("accuracy of the worst of 20 equal slices", Accuracy(), worst_slice),
]


def coverage_limits(repeats):
    """Where a 95% interval is not to be trusted."""
    yield "Case", "Method", "Covered", "Wholly too low", "Wholly too high", "Warned"
    for title, population, estimate in HARD_CASES:
        estimates, warned, truth = [], [], population.truth
        for trial in range(FEW_TRIALS):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                estimates.append(estimate(population, trial))
            warned.append(bool(caught))
        too_low, too_high = [bool(e.high < truth) for e in estimates], [bool(e.low > truth) for e in estimates]
        yield title, estimates[0].method, covered(estimates, truth), *map(percent, (too_low, too_high, warned))


STUDIES = {study.__name__: study for study in (coverage, coverage_limits)}

"""How a value varies with the samples, the interval that follows, and the reasons to doubt it."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..core.hints import Bias
from . import bootstrap, closed_forms
from .closed_forms import Bounds, Outcomes
from .population import DerivedUnits, Population
from .results import Estimate
from .run import BOOTSTRAPS, Run
from .subjects import Subject
from .unit_values import known_values
from .values import Field, Layout

FEW_CLUSTERS = 20  # with this many, a 95% interval covers about 90%
_MANY_UNDEFINED = 0.01  # of the replicates
_ENOUGH_REPLICATES = 100  # to tell a shift of the replicates from chance
_LARGE_SHIFT = 0.5  # in standard errors. The value has that bias itself, so a 95% interval would cover 83%.


class Basis(NamedTuple):
    """The numbers of samples and clusters behind an interval, and what decides its warnings."""

    samples: int
    clusters: int | None
    quiet: bool  # whether the evaluation is empty or was cut short, so that doubts are to be expected
    bias: Bias = None

    @classmethod
    def of(cls, population: Population) -> "Basis":
        """Collective."""
        return cls(counted(population), population.cluster_count, population.job.partial, population.metric._bias())


def counted(population: Population) -> int:
    """Collective. The number of samples, or that of the units which are not skipped."""
    known = known_values(population.unweighted()) if isinstance(population, DerivedUnits) else None
    return population.size if known is None else int(np.count_nonzero(~np.isnan(known.values)))


def often_undefined(undefined: np.ndarray, replicates: int) -> int:
    """The most replicates in which a number of the value is undefined, or 0 if those are too few to warn of.

    Beside numbers that have an interval, one that is never defined needs no warning: its bounds are NaN. COCO's entries
    for a size of object that the dataset lacks are such numbers.
    """
    has_interval = undefined < replicates
    most = int((undefined[has_interval] if has_interval.any() else undefined).max(initial=0))
    return most if most > _MANY_UNDEFINED * replicates else 0


class Summary(NamedTuple):
    """An interval for each number of a value's row."""

    low: np.ndarray
    high: np.ndarray
    stderr: np.ndarray
    method: str
    basis: Basis
    undefined: np.ndarray  # in how many replicates each number was undefined
    shift: float = 0.0  # how far the replicates' median lies from the value, at most, in standard errors
    bounds: Bounds | None = None  # if from a formula
    offset: np.ndarray | float = 0.0  # what was taken off the replicates to center them

    @classmethod
    def from_formula(cls, bounds: Bounds, method: str, basis: Basis) -> "Summary":
        low, high, stderr = np.array(bounds[:3])[:, None]
        return cls(low, high, stderr, method, basis, np.zeros(1, int), bounds=bounds)

    @classmethod
    def from_replicates(cls, replicates: np.ndarray, value: np.ndarray, basis: Basis, run: Run) -> "Summary":
        low, median, high, stderr = bootstrap.percentiles(replicates, run.level)
        # With one unit, every replicate is the same. If a NaN or an infinity among the samples has spoilt the value,
        # the replicates that happen to miss it say nothing of the model.
        known = np.isfinite(value) & ((basis.clusters or basis.samples) > 1)
        low, high, stderr = np.where(known, [low, high, stderr], np.nan)
        undefined = np.isnan(replicates).sum(0) * np.isfinite(value)  # a value that is NaN itself needs no report
        with np.errstate(all="ignore"):
            shift = np.nan_to_num(abs(median - value) / stderr, posinf=0).max(initial=0)
            method = run.bootstrap_method(basis.bias)
            offset = median - value if method == "centered" else 0.0
            return cls(low - offset, high - offset, stderr, method, basis, undefined, shift, offset=offset)

    def details(self, field: Field, subject: Subject, run: Run) -> dict[str, Any]:
        """The fields that an `Estimate` and a `Comparison` share."""
        return {
            **{name: field.of(getattr(self, name)) for name in ("low", "high", "stderr")},
            "method": self.method,
            "samples": self.basis.samples,
            "clusters": self.basis.clusters,
            "level": run.level,
            "replicates": run.replicates if self.method in BOOTSTRAPS else None,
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
        if self.basis.quiet:
            return doubts
        if (clusters := self.basis.clusters) is not None and clusters < FEW_CLUSTERS:
            doubts.append(
                f"there are only {clusters} clusters, and with fewer than {FEW_CLUSTERS} an interval is too narrow. "
                "Evaluate on more, or report each cluster's own value without an interval."
            )
        chance = 4 / math.sqrt(run.replicates)  # the replicates' median is itself a little off
        is_shifted = self.shift > _LARGE_SHIFT + chance
        if undefined := often_undefined(self.undefined, run.replicates):
            doubts.append(
                f"the value is undefined in {undefined:,} of {run.replicates:,} replicates, which drew no sample, or "
                "none of some class. The interval rests on the others, so it may be too narrow. Evaluate on more "
                "samples; an average of AUROCs or average precisions can also take skip_absent=True."
            )
        elif self.bounds is not None and math.isnan(self.bounds.stderr):
            doubts.append(
                f'there are too few samples of the kinds that method="{self.method}" needs, so the bounds are NaN.'
            )
        elif (
            self.method == "delong" and self.bounds is not None and not self.bounds.stderr and self.bounds.p_value != 1
        ):
            doubts.append(
                "the classes are perfectly separated or all scores are tied, so DeLong's standard error is 0 and the "
                "interval has no width. That is no certainty: evaluate on more samples, or on harder ones."
            )
        elif self.basis.bias and is_shifted and self.method != "centered":
            doubts.append(
                f"resampling shifts the value by {self.shift:.1f} standard errors, since it repeats samples, so the "
                f'bounds of method="{self.method}" are off. Pass method="centered", which centers them on the value.'
            )
        elif self.basis.bias == "value" and is_shifted and run.method == "auto":
            doubts.append(
                f"on a finite dataset this value is biased, here by roughly {self.shift:.1f} standard errors. The "
                "interval is that of its value on this many samples, and does not hold its value on unlimited ones. "
                'Compare only evaluations of one size, and pass method="centered" to ask for that interval.'
            )
        elif self.method == "bootstrap" and run.replicates >= _ENOUGH_REPLICATES and is_shifted:
            doubts.append(
                f"resampling shifts the value by {self.shift:.1f} standard errors, as it does for an average over many "
                'rare classes or a calibration error, so percentile bounds are off centre. Pass method="basic", which '
                "mirrors them about the value."
            )
        return doubts


class Spread(NamedTuple):
    """A value's row with either its replicates, or the outcomes that a formula needs."""

    value: np.ndarray
    basis: Basis
    replicates: np.ndarray | None = None
    outcomes: Outcomes | None = None

    def summary(self, run: Run) -> Summary:
        """Collective."""
        if self.outcomes is None:
            assert self.replicates is not None
            return Summary.from_replicates(self.replicates, self.value, self.basis, run)
        bounds = closed_forms.single(self.outcomes, self.value[0], run.level)
        return Summary.from_formula(bounds, self.outcomes.method, self.basis)


def spread_of(population: Population | None, value: Any, run: Run, closed_form: bool = True) -> Spread:
    """Collective. It advances the progress bar by `run.replicates`."""
    layout = Layout(value)
    row = layout.row(value)
    if population is None:
        return Spread(row, Basis(0, None, True), np.full((1, layout.size), np.nan))
    bootstrap.check_resamplable(population, run)
    population.check_independent(run)
    if closed_form and (outcomes := closed_forms.outcomes_of(population, layout, run)) is not None:
        run.advance(run.replicates)
        return Spread(row, Basis.of(population), outcomes=outcomes)
    replicates = bootstrap.replicate_values(population, layout, run)
    with np.errstate(invalid="ignore"):
        return Spread(row, Basis.of(population), row - (replicates - row) if run.method == "basic" else replicates)

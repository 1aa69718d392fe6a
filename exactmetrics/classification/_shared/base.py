"""What all classification metrics share: a task, checked options, and averages over classes."""

import inspect
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torchmetrics import Metric

from ...core import Data, ExactMetric, Job, Units
from ...core.checks import ValidateArgs
from ...core.options import no_argument, one_of, suggestion
from ...core.state.columns import moved
from ...errors import InputError
from ...kernels.arrays import Array, beside, where
from ...kernels.dispatch import has_float64
from ...kernels.row_sums import pairwise_sum
from . import batches
from .options import CHECKS, Average, Task
from .score_checks import mostly_probabilities


class ClassificationMetric(ExactMetric):
    """A binary, multiclass or multilabel metric. Options that its constructor lacks keep the defaults below."""

    task: ClassVar[Task]
    num_classes: Any = None
    num_labels: Any = None
    average: Average = None
    from_logits: bool | None = None
    validate_args: ValidateArgs = True
    _averages: ClassVar[tuple[Average, ...]] = ("micro", "macro", "weighted", "none", None)
    _strict = False  # whether it refuses the shapes and dtypes that TorchMetrics refuses, instead of converting them
    _needs_scores = False  # false if `preds` may be labels
    _scalar = False  # true for metrics such as kappa, which have one value for all classes and no `average`

    def __init_subclass__(cls, task: Task | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if task is not None:
            cls.task = task
            cls.plot_legend_name = {"binary": None, "multiclass": "Class", "multilabel": "Label"}[task]

    def _initialise(self, arguments: dict[str, Any]) -> None:
        """The body of every constructor: checks each argument and keeps it in the attribute of the same name.

        Args:
            arguments: the constructor's `locals()`. Each named argument needs an entry in `options.CHECKS`.
        """
        super().__init__(**arguments["kwargs"])
        for name, value in arguments.items():
            if name not in ("self", "kwargs"):
                setattr(self, name, self._checked(name, value, arguments))
        self._check_together()

    def _checked(self, name: str, value: Any, arguments: dict[str, Any]) -> Any:
        """One argument, in the form in which it is kept."""
        return one_of(value, self._averages, name) if name == "average" else CHECKS[name](value, name)

    def _check_together(self) -> None:
        """Refuses arguments that are valid one by one, but not together."""

    def _read(self, preds: Tensor, target: Tensor) -> batches.Labelled:
        if type(preds) is Tensor and not preds.is_floating_point() and not has_float64(preds.device):
            preds, target = moved((preds, target), "cpu")  # integers may be scores, which are read as float64
        if self.task == "multiclass":
            batch = batches.multiclass(preds, target, self.num_classes, self.ignore_index, self.validate_args)
        else:
            batch = batches.binary(preds, target, self.num_labels, self.ignore_index, self.validate_args)
        if self._strict and self.validate_args and len(preds):
            self._refuse_conversions(preds, target, batch)
        return batch

    def _refuse_conversions(self, preds: Tensor, target: Tensor, batch: batches.Labelled) -> None:
        batches.refuse_conversions(preds, target, batch, self._needs_scores)

    def _batch_of_one(self, preds: Any, target: Any) -> tuple[Tensor, Tensor] | None:
        return None if self.task == "multilabel" else batches.single_sample(preds, target, self.task, self.num_classes)

    def update_key(self) -> tuple[Any, ...]:
        return self.task, self.num_classes, self.num_labels, self.ignore_index, self.validate_args

    def derive(self, job: Job) -> Units:
        rows = job.ordered() if job.keeps_rows else {}
        return Units(rows, None, self._logit_facts(job, lambda: self._count_outside(job, rows)))

    def derive_per_unit(self, job: Job) -> Units:
        return self.derive(job)

    def _count_outside(self, job: Job, rows: Mapping[str, Any]) -> tuple[int, int]:
        """How many scores of the whole dataset cannot be probabilities, and how many scores there are."""
        return 0, 0

    def _logit_facts(self, job: Job, count_outside: Callable[[], tuple[int, int]]) -> dict[str, Any]:
        """Decides for the whole dataset whether its scores are logits."""
        if self.from_logits is not None:
            return {"logits": self.from_logits}
        if "logits" in job.facts:  # this job is a slice of a dataset for which it has been decided
            return {"logits": job.facts["logits"]}
        outside, total = count_outside()
        return {"logits": outside > 0, "scores outside": outside, "scores": total}

    def _are_logits(self, data: Data) -> bool:
        """Whether `derive` took the scores for logits. Warns if only a few scores made it do so."""
        self._warn_of_stray_scores(data)
        return data.facts["logits"]

    def _warn_of_stray_scores(self, data: Data) -> None:
        outside, total = data.facts.get("scores outside", 0), data.facts.get("scores", 0)
        if mostly_probabilities(outside, total) and not data.partial:  # an untrained model's logits can look so
            data.warn(
                f"{type(self).__name__}: only {outside:.15g} of {total:.15g} predictions lie outside [0, 1], yet that "
                "makes all of them count as logits. If they are probabilities, clamp them to [0, 1] and pass "
                "from_logits=False. If they are logits, pass from_logits=True."
            )

    @property
    def _columns(self) -> int:
        return self.num_classes or self.num_labels or 1

    @property
    def _per_class(self) -> bool:
        return self.task != "binary" and not self._scalar and self.average in (None, "none")

    def undefined_value(self) -> Any:
        return np.full(self._columns if self._per_class else (), np.nan)

    def _not_ignored(self) -> np.ndarray:
        """A mask of the classes that take part in averages."""
        return np.arange(self._columns) != (self.ignore_index if self.task == "multiclass" else None)

    def _averaged(self, values: Array, support: Array, present: Any = True, empty: float = 0.0) -> Array:
        """The average along the last axis, over the classes that are `present` and not NaN; `empty` if none is."""
        if self._per_class:
            return values
        defined = values == values
        counted = beside(self._not_ignored(), values) & present & defined
        weights = support * counted if self.average == "weighted" else counted
        terms = where(defined, values, 0.0) * weights
        return divide(pairwise_sum(terms) if isinstance(terms, Tensor) else terms.sum(-1), weights.sum(-1), empty)


def divide(numerator: Any, denominator: Any, undefined: float = 0.0) -> Array:
    """The quotient in float64, and `undefined` where the denominator is 0. A tensor must be float64 already."""
    if isinstance(numerator, Tensor):
        return (numerator / denominator).masked_fill_(denominator == 0, undefined)
    if not getattr(denominator, "ndim", 0) and denominator:  # several times faster, for small and for large arrays
        return np.asarray(numerator / np.float64(denominator))
    quotient = np.full(np.broadcast(numerator, denominator).shape, undefined, np.float64)
    return np.divide(numerator, denominator, out=quotient, where=denominator != 0)


def reaches(ratios: np.ndarray, bound: float, counts: np.ndarray) -> np.ndarray:
    """`ratios >= bound`. Ratios of `counts` with real weights get some slack, or rescaling could break an exact tie."""
    return ratios >= (bound - 1e-13 if counts.dtype.kind == "f" else bound)


def as_rationals(counts: np.ndarray) -> np.ndarray:
    """Python's integers or fractions, since products of pixel counts pass 2**63."""
    return np.frompyfunc(Fraction, 1, 1)(counts) if counts.dtype.kind == "f" else counts.astype(object)


class TaskWrapper(Metric):
    """Builds the variant of a metric that `task` names, from those arguments that the variant takes."""

    variants: ClassVar[tuple[type[ClassificationMetric], ...]]

    @classmethod
    def _build(cls, arguments: dict[str, Any]) -> Any:
        """The body of every `__new__`, whose `locals()` are the `arguments`."""
        variants = {variant.task: variant for variant in cls.variants}
        task = getattr(arguments["task"], "value", arguments["task"])  # TorchMetrics has an enum for it
        variant = variants[one_of(task.lower() if isinstance(task, str) else task, list(variants), "task")]
        if "variants" not in vars(cls):
            raise InputError(
                f"{cls.__name__} would be replaced by a plain {variant.__name__}, since its base only picks a "
                f"class by task. Subclass {variant.__name__} instead."
            )
        taken = {name: arguments[name] for name in inspect.signature(variant.__init__).parameters if name in arguments}
        for name in ("num_classes", "num_labels"):
            if name in taken and taken[name] is None:
                for given in arguments["kwargs"]:
                    if suggestion(given, [name]) and given != "num_samples":
                        raise no_argument(cls.__name__, given, [name])
                raise InputError(f"{cls.__name__}(task={variant.task!r}) needs `{name}`.")
        more = taken.pop("kwargs")
        return variant(**taken, **more)

    def update(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("A task wrapper builds another class and has no instances.")

    def compute(self) -> Any:
        raise NotImplementedError("A task wrapper builds another class and has no instances.")

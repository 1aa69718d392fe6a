"""The Trainer classes."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..distributed.transport import alone
from ..errors import InputError, warn
from . import internals
from .evaluation_loop import EvaluationLoop
from .metrics import Hook, Metrics

_Base: Any = Trainer if TYPE_CHECKING else object


class _OnWholeJob:
    """A `compute_metrics` function. Its argument holds every rank's samples, so metrics within it must not sync."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with alone():
            return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class ExactTrainerMixin(_Base):
    """Makes a Trainer's `evaluate` and `predict` exact. Put it before the Trainer among the bases of your class.

    Every sample counts once: in `metrics`, in `compute_metrics`, in the predictions and in the loss.

    Args:
        *args: the Trainer's own.
        metrics: an exact metric, a collection, or a dict of those by name. Each is reset before an evaluation and
            updated on each rank's own rows, so no logits are gathered or kept.
        metric_inputs: `fn(outputs, batch)`, which returns the arguments of `update` as a tuple, or its keywords as a
            dict, or None to skip the batch. `outputs` is what the model returned, or the tokens of
            `predict_with_generate`. A dict of functions serves the metrics of the same names. By default a metric gets
            the predictions and the labels, which are shifted for a causal language model.
        metric_columns: columns of the dataset to keep in `batch` although the model does not take them.
        exact_loss: True works out the usual losses for each sample or token, and warns of any other. For such a loss,
            pass `fn(outputs, batch)`, which returns each sample's or token's loss, or those and their weights. False
            reports the mean of the batches' losses, without a warning.
        **kwargs: the Trainer's own.
    """

    _exact_unlogged: frozenset[str] = frozenset()

    def __init__(
        self,
        *args: Any,
        metrics: Any = None,
        metric_inputs: Hook | Mapping[str, Hook] | None = None,
        metric_columns: Sequence[str] = (),
        exact_loss: bool | Hook = True,
        **kwargs: Any,
    ) -> None:
        if not (isinstance(exact_loss, bool) or callable(exact_loss)):
            raise InputError(f"`exact_loss` must be True, False or a function fn(outputs, batch), got {exact_loss!r}.")
        self._exact_metrics, self._exact_loss = Metrics(metrics, metric_inputs), exact_loss
        self._exact_columns = [metric_columns] if isinstance(metric_columns, str) else list(metric_columns)
        super().__init__(*args, **kwargs)
        self._check_direction()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(ExactTrainerMixin)]:
            raise InputError(
                f"ExactTrainerMixin has no effect after the Trainer. Put it first: "
                f"class {cls.__name__}(ExactTrainerMixin, ...)."
            )

    def _check_direction(self) -> None:
        """The Trainer takes every name that does not end in "loss" for a score, a perplexity too."""
        best, greater = self.args.metric_for_best_model or "", self.args.greater_is_better
        datasets = self.eval_dataset if isinstance(self.eval_dataset, dict) else {}
        for key, higher in self._exact_metrics.higher_is_better().items():
            names = [key, *(f"{name}_{key}" for name in datasets)]
            if best.removeprefix("eval_") in names and higher is not None and higher != greater:
                warn(
                    f"The best model is chosen by the {'highest' if greater else 'lowest'} {best!r}, which is the "
                    f"worst value of that metric. Pass greater_is_better={higher} to TrainingArguments.",
                    UserWarning,
                )

    @property
    def compute_metrics(self) -> Callable[..., Any] | None:
        return self._exact_compute_metrics

    @compute_metrics.setter
    def compute_metrics(self, function: Callable[..., Any] | None) -> None:
        wrapped = function is None or isinstance(function, _OnWholeJob)
        self._exact_compute_metrics = function if wrapped else _OnWholeJob(function)  # type: ignore[arg-type]

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with internals.keeping_columns(self, self._exact_columns):
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with internals.keeping_columns(self, self._exact_columns):
            return super().get_test_dataloader(*args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        loop = super().evaluation_loop
        options = {"prediction_loss_only": prediction_loss_only, "ignore_keys": ignore_keys}
        evaluation = EvaluationLoop(self, dataloader, self._exact_metrics, self._exact_columns, self._exact_loss)
        output = evaluation.run(
            lambda batches: loop(batches, description, **options, metric_key_prefix=metric_key_prefix),
            metric_key_prefix,
            expects_labels=description != "Prediction",
        )
        self._exact_unlogged |= evaluation.unlogged
        return output

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        numbers = self._without_lists(logs)
        super().log(numbers, *args, **kwargs)
        logs.update(numbers)  # the Trainer adds the epoch

    def log_metrics(self, split: str, metrics: dict[str, Any]) -> None:
        super().log_metrics(split, self._without_lists(metrics))

    def _without_lists(self, results: dict[str, Any]) -> dict[str, Any]:
        """Loggers take only numbers, and a curve would swell every checkpoint's history."""
        return {key: value for key, value in results.items() if key not in self._exact_unlogged}


class ExactTrainer(ExactTrainerMixin, Trainer):
    """A `transformers.Trainer` with the arguments of `ExactTrainerMixin`."""


class ExactSeq2SeqTrainer(ExactTrainerMixin, Seq2SeqTrainer):
    """A `transformers.Seq2SeqTrainer` with the arguments of `ExactTrainerMixin`."""

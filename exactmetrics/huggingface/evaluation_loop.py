"""One run of the Trainer's evaluation loop, with our batches, step and gather in place of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import Seq2SeqTrainer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from ..core.patching import replaced
from ..distributed import Peers, connect
from ..errors import InputError, warn
from . import internals
from .batches import Batches
from .dealing import TOPIC
from .losses import Loss, per_sample
from .metrics import Metrics
from .step import Step


class EvaluationLoop:
    """Feeds the metrics on each rank's own rows. Predictions are gathered only for `compute_metrics` and `predict`."""

    def __init__(
        self, trainer: Any, loader: Any, metrics: Metrics, columns: Sequence[str], exact_loss: bool | Callable[..., Any]
    ) -> None:
        self._trainer, self._metrics, self._columns = trainer, metrics.to(trainer.args.device), columns
        self._loss = Loss(exact_loss, getattr(trainer.label_smoother, "epsilon", 0), internals.is_causal(trainer))
        self._transport = connect(device=trainer.args.device)
        self._batches = Batches(loader, torch.nn.ModuleList([self._loss, metrics]), self._transport)
        self._withheld = internals.unknown_to_model(trainer, columns)
        self._generates = isinstance(trainer, Seq2SeqTrainer) and trainer.args.predict_with_generate
        self._needs_logits = exact_loss is not False or bool(metrics.named)
        self._prediction_step, self._preprocess = trainer.prediction_step, trainer.preprocess_logits_for_metrics
        self._updated: set[str] = set()
        self._losses: Tensor | None = None  # of the batch in hand, until the loop gathers them
        self.unlogged: set[str] = set()  # the keys of the results that are not numbers

    def run(self, loop: Callable[[Any], EvalLoopOutput], prefix: str, expects_labels: bool) -> EvalLoopOutput:
        """Collective. `loop` is the Trainer's own, and takes the loader."""
        for metric in self._metrics.named.values():
            metric.reset()
        with internals.loop_hooks(self._trainer, self._step, self._gather), self._batch_results() as results:
            output = loop(self._batches)
        results = {**output.metrics, **{_prefixed(prefix, key): value for key, value in results.items()}}
        with Peers(self._transport, TOPIC) as peers:
            loss = self._loss.settle(peers)
            updated = set().union(*peers.gather(sorted(self._updated)))
        if loss is not None:
            results[f"{prefix}_loss"] = loss.compute().item()
        self._check(updated, expects_labels)
        for name, value in self._metrics.results(updated):
            if (key := _prefixed(prefix, name)) in results:
                raise InputError(
                    f"Two results are named {key!r}. Give the metric another name, as in "
                    'metrics={"other": metric}, or take that key out of compute_metrics.'
                )
            results[key] = value
            self.unlogged |= set() if isinstance(value, (int, float)) else {key}
        return output._replace(metrics=results, num_samples=self._batches.samples)

    def _check(self, updated: set[str], expects_labels: bool) -> None:
        if self._loss.shifts_vary and updated - self._metrics.hooks.keys():
            raise InputError(
                "It is unclear whether this model predicts the label at each position or the next one: its loss says "
                "one thing in some batches and the other in the rest. Line them up yourself, with "
                "metric_inputs=lambda outputs, batch: (preds, target)."
            )
        if expects_labels and self._metrics.named and not updated:
            warn(
                f"The metrics got no rows, so there are no results for them. A batch needs the labels "
                f"{self._trainer.label_names} and the columns {list(self._columns)}. Name the labels in "
                "TrainingArguments(label_names=...), or pass the trainer metric_inputs=.",
                UserWarning,
            )

    def _step(self, model: Any, batch: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> tuple[Any, ...]:
        """In place of `prediction_step`."""
        batch = send_to_device(batch, self._trainer.args.device)
        inputs = {key: value for key, value in batch.items() if key not in self._withheld}
        predicts = not prediction_loss_only or self._metrics.need_predictions()
        loss_only = not predicts and (self._generates or not self._needs_logits)
        with self._captured_outputs(model) as captured:
            loss, predictions, labels = self._prediction_step(model, inputs, loss_only, ignore_keys=ignore_keys)
        generated = predictions if self._generates else None
        step = Step(batch, loss=loss, labels=self._labels_in(batch), generated=generated, **captured)
        with Peers(self._transport, TOPIC), torch.no_grad():
            terms, shifts = self._loss.read(step)
            if self._preprocess is not None and predictions is not None and (predicts or self._metrics.named):
                predictions = self._preprocess(predictions, labels)
            if not self._batches.is_filler:
                self._loss.add(step, terms, shifts, self._batches.rows)
                if self._is_labelled(step):
                    self._updated |= self._metrics.update(step._replace(predictions=predictions), shifts)
        if prediction_loss_only:
            return None, None, None
        if loss is None or "loss" not in self._trainer.args.include_for_metrics:
            return None, predictions, labels
        self._losses = per_sample(terms, loss, self._batches.rows)
        return loss, predictions, labels

    def _labels_in(self, batch: Mapping[str, Any]) -> Any:
        labels = tuple(batch.get(name) for name in self._trainer.label_names)
        if not labels or any(each is None for each in labels):
            return None
        return labels[0] if len(labels) == 1 else labels

    def _is_labelled(self, step: Step) -> bool:
        """Whether the batch has all that the metrics may read. A model that takes no labels needs none."""
        has_labels = step.labels is not None or not self._trainer.label_names
        return has_labels and all(name in step.batch for name in self._columns)

    @contextmanager
    def _captured_outputs(self, model: Any) -> Iterator[dict[str, Any]]:
        """Fields for the `Step`. The outputs are those of `compute_loss` or, if that is not called, of the model."""
        captured: dict[str, Any] = {"outputs": None}
        compute_loss = self._trainer.compute_loss

        def keep(module: Any, args: Any, returned: Any) -> None:
            captured["outputs"] = returned

        def with_outputs(*args: Any, **kwargs: Any) -> Any:
            returned = compute_loss(*args, **kwargs)
            captured["divisor"] = kwargs.get("num_items_in_batch")
            if isinstance(returned, tuple):
                captured["outputs"] = returned[1]
            return returned

        with model.register_forward_hook(keep), replaced(self._trainer, compute_loss=with_outputs):
            yield captured

    def _gather(self, value: Any) -> Any:
        """In place of `gather_for_metrics`. The loop repeats a batch's loss, whatever the number of its samples."""
        if self._losses is not None:
            value, self._losses = self._losses, None
        return self._batches.gather(value)

    @contextmanager
    def _batch_results(self) -> Iterator[dict[str, Any]]:
        """A dict that gets the results of `compute_metrics` under `batch_eval_metrics`.

        Each call waits for the next batch, since only then is it known whether `compute_result` is to be true.
        """
        results: dict[str, Any] = {}
        waiting: list[Any] = []
        function = self._trainer.compute_metrics
        if function is None or not self._trainer.args.batch_eval_metrics:
            yield results
            return

        def delayed(prediction: Any, compute_result: bool) -> None:
            if waiting:
                function(waiting.pop(), compute_result=False)
            waiting.append(prediction)

        self._trainer.compute_metrics = delayed
        try:
            yield results
        finally:
            self._trainer.compute_metrics = function
        if waiting:
            results.update(denumpify_detensorize(function(waiting.pop(), compute_result=True)))


def _prefixed(prefix: str, key: str) -> str:
    return key if key.startswith(f"{prefix}_") else f"{prefix}_{key}"

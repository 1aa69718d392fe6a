"""What the metrics over all thresholds keep, and how it becomes one `ThresholdCounts` for each class.

Without `thresholds`, the rows keep "scores" and "target". With it, the totals "as_probabilities" and "as_logits" count
each class's entries by (thresholds reached, target). The last bin of "as_probabilities" counts scores outside [0, 1].
For weights and the bootstrap, kept scores become counts too: see `levels.py`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from ...core import Count, Data, Job, Units
from ...core.hints import UnitValues
from ...core.identity.hashing import digest
from ...core.overrides import overrides_unknown_to
from ...core.state.columns import Chunk
from ...errors import InputError
from ...kernels.arrays import host, tensor
from . import batches, levels, logit_rules, score_checks, threshold_counts
from .base import ClassificationMetric
from .device_scores import DeviceScores
from .kept_scores import ClassScores, LabelScores, Pooled
from .options import FEWER_THRESHOLDS, MAX_CLASS_THRESHOLDS
from .threshold_counts import ThresholdCounts

_SMALL_BATCH = 2**16  # scores


class Ranked(ClassificationMetric):
    """The base of the metrics over all thresholds. A subclass finishes from `_class_counts`."""

    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    thresholds: logit_rules.Thresholds | None = None
    _needs_scores = True
    _counts_at: ClassVar[Literal["positives", "every score"]] = "positives"  # the thresholds, if no grid is given
    _returns_thresholds: ClassVar[bool] = True

    def _check_together(self) -> None:
        if self._columns * self._grid_size > MAX_CLASS_THRESHOLDS:
            raise InputError(
                f"{self._grid_size:,} thresholds for each of {self._columns:,} classes or labels are too many: the "
                f"limit is {MAX_CLASS_THRESHOLDS:,} in all. {FEWER_THRESHOLDS}"
            )
        given = self.thresholds if isinstance(self.thresholds, tuple) else (0,)
        if self.from_logits is not False and not 0 <= min(given) <= max(given) <= 1:
            raise InputError(
                f"`thresholds` are probabilities, but these run from {min(given)} to {max(given)}. To compare them "
                "with raw scores, pass from_logits=False."
            )

    @property
    def _counts_pairs(self) -> bool:
        """Whether the value depends only on how many negatives each positive beats, and ties with."""
        return False

    @property
    def _grid_size(self) -> int:
        return len(self.thresholds) if isinstance(self.thresholds, tuple) else self.thresholds or 0

    def update_key(self) -> tuple[Any, ...]:
        return *super().update_key(), self.thresholds, None if self.thresholds is None else self.from_logits

    def _refuse_conversions(self, preds: Tensor, target: Tensor, batch: batches.Labelled) -> None:
        super()._refuse_conversions(preds, target, batch)
        if target.is_floating_point():
            raise InputError(f"`target` is {target.dtype}; expected integer labels. Pass target.long().")

    def contribute(self, preds: Tensor, target: Tensor) -> dict[str, Any]:
        batch = self._read(preds, target)
        multiclass = self.task == "multiclass"
        scores = (batches.class_scores if multiclass else batches.scores)(batch, self.validate_args)
        target, where = tensor(batch.target), batch.where
        if self.thresholds is None:
            if type(batch.target) is np.ndarray:  # NumPy narrows integers three times as fast
                target = torch.from_numpy(batch.target.astype(np.int32 if multiclass else np.int8))
            else:
                target = target.to(torch.int32 if multiclass else torch.int8)
            return {"scores": scores, "target": target if where is None else target.masked_fill(~where, -1)}
        if not multiclass:
            return self._binned(scores, target == 1, where, self.thresholds)
        classes = torch.arange(self.num_classes, device=target.device).view(-1, *[1] * (target.ndim - 1))
        where = None if where is None else where.unsqueeze(1)
        return self._binned(scores, target.unsqueeze(1) == classes, where, self.thresholds)

    def _binned(
        self, scores: Tensor, positive: Tensor, where: Tensor | None, thresholds: logit_rules.Thresholds
    ) -> dict[str, Count]:
        size = 2 * (1 + self._grid_size)
        bins = {}
        if self.from_logits is not True:
            bins["as_probabilities"] = logit_rules.levels(scores, thresholds, logits=False).mul_(2).add_(positive)
        if self.from_logits is None:
            bins["as_probabilities"].masked_fill_(logit_rules.outside(scores), size)
        if self.from_logits is not False:
            multiclass = self.task == "multiclass"
            reached = logit_rules.levels(
                logit_rules.softmax(scores) if multiclass else scores, thresholds, not multiclass
            )
            bins["as_logits"] = reached.to(positive.device).mul_(2).add_(positive)
        return {
            name: Count(each, size + 1, where=where, per_column=self.task != "binary") for name, each in bins.items()
        }

    def derive_key(self) -> tuple[Any, ...]:
        return self.average == "micro", self.from_logits

    def derive(self, job: Job) -> Units:
        """Sorts the scores once for all of `job.metrics`. Each term is a list with one `ThresholdCounts` per class."""
        if self.thresholds is not None:
            return super().derive(job)
        wanted = {metric._counts_at for metric in job.metrics}
        pooled = self.average == "micro" and self.task == "multiclass"
        on_device = self._sorts_on_device(job) and DeviceScores.serves(job.chunks())
        kept, facts = self._kept_scores(job, job.chunks(), functools.partial(_summed_over_ranks, job), on_device)
        scores = Pooled(kept) if pooled else kept
        if "every score" not in wanted:
            return Units({"positives": threshold_counts.at_positives(scores, job)}, facts=facts)
        terms = {"every score": threshold_counts.at_every_score(scores, job)}
        if "positives" in wanted:
            terms["positives"] = list(map(threshold_counts.narrowed_to_positives, terms["every score"]))
        return Units(terms, facts=facts)

    def _sorts_on_device(self, job: Job) -> bool:
        """Whether scores that are on a device should stay there. A whole curve is as large as its scores.

        A small batch comes to the host in fewer waits and operators than its counts would.
        """
        if self.thresholds is not None or (self.average == "micro" and self.task == "multiclass"):
            return False
        chunks: list[Any] = job.chunks()
        is_small = job.is_batch and sum(chunk["scores"].numel() for chunk in chunks) <= _SMALL_BATCH
        return not is_small and all(metric._counts_at == "positives" for metric in job.metrics)

    def _derive_weighted(self, job: Job) -> Units | None:
        job, hooks = job.with_weights(), ("derive", "derive_per_unit", "finish")  # a user's may read the rows
        if self.average == "micro" or not self._sorts_on_device(job):
            return None
        chunks = job.chunks()
        foreign = any(overrides_unknown_to(type(metric), "_derive_weighted", hooks) for metric in job.metrics)
        if foreign or not all(job.gather(not chunks or DeviceScores.serves(chunks))):
            return None
        kept, facts = self._kept_scores(job, chunks, functools.partial(_summed_over_ranks, job), bool(chunks))
        counts = levels.weighted_at_positives(kept, job, _joins_runs(job, "positives"))
        return Units({"positives": counts}, facts=facts)

    def derive_per_unit(self, job: Job) -> Units:
        """Brings the scores to every rank, and gives each its cell among the thresholds."""
        if self.thresholds is not None:
            return self.derive(job)
        rows = levels.padded(job.ordered("scores", "target"), self.task)
        kept, facts = self._kept_scores(job, [rows], lambda *counts: counts)
        terms: dict[str, Any] = dict(rows)
        for kind in sorted({metric._counts_at for metric in job.metrics}):
            pooled, joins = self.average == "micro", _joins_runs(job, kind)
            terms[kind], facts[kind] = levels.counted(kept, rows["target"], pooled, kind == "every score", joins)
            terms[f"{kind} cells"] = terms[kind].elements
        return Units(terms, facts=facts)

    def _kept_scores(
        self, job: Job, chunks: list[Chunk], summed: Callable[[int, int], Any], on_device: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        """The scores in `chunks`, ready to be ranked, and whether they are logits. `summed` adds the other ranks'."""
        multiclass = self.task == "multiclass"
        columns = 1 if self.average == "micro" and not multiclass else self._columns
        on_host = ClassScores if multiclass else LabelScores
        kept: Any = DeviceScores(chunks, columns, multiclass) if on_device else on_host(chunks, columns)
        facts = {}
        if multiclass or any(metric._returns_thresholds for metric in job.metrics):  # a sigmoid changes no count
            facts = self._logit_facts(job, lambda: summed(*kept.count_outside()))
        if multiclass and facts["logits"]:
            kept.read_as_logits()
        return kept, facts

    def _entry_values(self, counts: ThresholdCounts) -> tuple[np.ndarray, ...] | None:
        """The value of a sample with one score, for each cell of `levels`, if this metric has such values."""
        return None

    def _unit_values(self, data: Data) -> UnitValues | None:
        if self.thresholds is not None:
            return None
        cells, target = map(host, data.ordered(f"{self._counts_at} cells", "target").values())
        if target[0].size > (self._columns if self.task == "multilabel" else 1) or (
            self.task == "multilabel" and self.average == "micro"
        ):
            return None  # each sample has a curve of its own
        values = self._entry_values(self._class_counts(data)[0]) if self.task == "binary" else None
        if values is None:
            raise InputError(
                f"{type(self).__name__} ranks samples against each other, so one sample has no value of its own. Use "
                "by_slice for groups of samples, or Collect for the scores."
            )
        return UnitValues(np.concatenate([*values, [np.nan]])[cells.ravel()], target.ravel() == 1)

    def _kept_target(self, chunk: Chunk) -> Tensor | None:
        return digest(chunk["target"], -1) if "target" in chunk else None

    def _count_outside(self, job: Job, rows: Mapping[str, Any]) -> tuple[int, int]:
        if "as_probabilities" not in job:
            return 0, 0
        counts = job["as_probabilities"].numpy()
        return counts[..., -1].sum().item(), counts.sum().item()

    def _class_counts(self, data: Data) -> list[ThresholdCounts]:
        """The counts of each class, or of all together for a micro average. See `_as_returned` for the thresholds."""
        if self.thresholds is None:
            if self.task == "multiclass":  # the scores were ranked by their softmax if they passed for logits
                self._warn_of_stray_scores(data)
            if (kind := self._counts_at) in data._specs:
                return levels.threshold_counts(data[kind].numpy(), data.facts[kind], kind == "every score")
            return list(data.ordered(kind)[kind])
        logits = self._are_logits(data)
        counts = data["as_logits" if logits else "as_probabilities"].numpy()[..., :-1].reshape(self._columns, -1, 2)
        if self.average == "micro":
            counts = counts.sum(0, keepdims=True)
        grid, reached = np.sort(logit_rules.grid(self.thresholds)), counts[:, ::-1].cumsum(1)[:, ::-1]
        classes = [ThresholdCounts(grid, each[1:, 1], each[1:, 0], None, *each[0, ::-1].tolist()) for each in reached]
        if not (data.is_batch or data.partial or data._strict):
            self._warn_if_off_grid(data, _as_if_unweighted(classes, data), logits)
        return classes

    def _warn_if_off_grid(self, data: Data, classes: list[ThresholdCounts], logits: bool) -> None:
        if logits and score_checks.saturated_on_grid(classes, softmax=self.task == "multiclass"):
            cause = f"were read as logits, and the {self._squashing} takes so many of them to nearly 0 or 1"
        elif self.from_logits is False and score_checks.beyond_grid(classes):
            cause = "lie at or beyond the ends of the thresholds, 0 and 1, so often"
        elif score_checks.within_one_cell(classes):
            cause = "lie so close together"
        else:
            return
        data.warn(
            f"{type(self).__name__}: the scores {cause} that `thresholds` cannot tell them apart. Pass thresholds=None "
            "and from_logits=False to rank raw scores exactly, or from_logits=False with a list of thresholds on the "
            "scores' own scale. For real logits, pass only thresholds=None."
        )

    def _as_returned(self, data: Data, thresholds: np.ndarray) -> np.ndarray:
        """The thresholds of `_class_counts` as users get them: in a new array, and never as logits."""
        if self._has_logit_thresholds(data):
            return (ClassScores if self.task == "multiclass" else LabelScores).probabilities(thresholds)
        # Adding 0 turns -0 into 0: which of the two stands for both depends on the order of the rows.
        return np.add(thresholds, 0.0, dtype=np.float64) if self.thresholds is None else thresholds.copy()

    def _has_logit_thresholds(self, data: Data) -> bool:
        return self.thresholds is None and self._are_logits(data)

    def _warn_of_saturated_thresholds(self, data: Data) -> None:
        data.warn(
            f"{type(self).__name__}: the scores were read as logits, and are so large that the {self._squashing} turns "
            "the returned thresholds into 0 or 1. Pass from_logits=False to get thresholds on the scores' own scale."
        )

    @property
    def _squashing(self) -> str:
        return "softmax" if self.task == "multiclass" else "sigmoid"

    def _warn_of_absent(self, data: Data, classes: list[ThresholdCounts], side: str, outcome: str) -> None:
        """Warns of the classes that have no `side`, "positives" or "negatives"."""
        ignored = self.ignore_index if self.task == "multiclass" and self.average != "micro" else None
        lacking = [number for number, counts in enumerate(classes) if not getattr(counts, side) and number != ignored]
        if lacking and not data.partial:  # a loop that was cut short is expected to lack some classes
            kind = "classes" if self.task == "multiclass" else "labels"
            which = f" for {len(lacking)} of {len(classes)} {kind}, such as {lacking[0]}" * (len(classes) > 1)
            data.warn(f"{type(self).__name__}: the targets hold no {side}{which}, so {outcome}.")


def _joins_runs(job: Job, kind: str) -> bool:
    """Whether a run of positives may share a threshold. With real weights, that would change the last bits."""
    return job._whole_weights and all(each._counts_pairs for each in job.metrics if each._counts_at == kind)


def _as_if_unweighted(classes: list[ThresholdCounts], data: Data) -> list[ThresholdCounts]:
    """The counts for weights of mean 1. Whether a count is suspicious must not depend on the weights' scale."""
    if (scale := data._job.with_weights().samples / data.samples) == 1:
        return classes
    return [
        ThresholdCounts(c.thresholds, c.tp * scale, c.fp * scale, None, c.positives * scale, c.negatives * scale)
        for c in classes
    ]


def _summed_over_ranks(job: Job, outside: int, total: int) -> tuple[int, int]:
    ranks = job.gather([outside, total])
    return sum(rank[0] for rank in ranks), sum(rank[1] for rank in ranks)

"""A metric for each task of a model."""

from typing import Any

import torch
from torchmetrics import Metric, wrappers
from typing_extensions import Unpack

from .._mirror import mirror
from ..core import RowKeywords
from ..core.containers import Wrapper
from ..core.options import no_argument
from ..core.rows import ROW_KEYWORDS
from ..errors import InputError


class MultitaskWrapper(Wrapper, wrappers.MultitaskWrapper):
    """TorchMetrics' wrapper of a metric or a collection for each task. It also passes on the `RowKeywords`.

    Examples:
        >>> import exactmetrics as em
        >>> tasks = MultitaskWrapper({"spam": em.BinaryAccuracy(), "age": em.MeanAbsoluteError()})
        >>> tasks.update({"spam": [1, 0], "age": [30, 41]}, {"spam": [1, 1], "age": [30, 40]}, sample_weight=[3, 1])
        >>> {task: value.item() for task, value in tasks.compute().items()}
        {'spam': 0.75, 'age': 0.25}
    """

    def update(self, task_preds: dict[str, Any], task_targets: dict[str, Any], **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch, with the predictions and the targets by task. The row keywords hold for all tasks."""
        if not self.task_metrics.keys() == task_preds.keys() == task_targets.keys():
            raise InputError(
                "Expected arguments `task_preds` and `task_targets` to have the same keys as the wrapped "
                f"`task_metrics`, {list(self.task_metrics)}, got {list(task_preds)} and {list(task_targets)}."
            )
        self._for_each_task("update", task_preds, task_targets, dict(rows))

    @torch.jit.unused
    def forward(self, task_preds: dict[str, Any], task_targets: dict[str, Any], **rows: Unpack[RowKeywords]) -> Any:
        """Accumulates like `update`, and returns each task's value for this batch."""
        values = self._for_each_task("__call__", task_preds, task_targets, dict(rows))
        return self._step_value(self._convert_output(values))

    def _for_each_task(self, method: str, preds: Any, targets: Any, rows: dict[str, Any]) -> dict[str, Any]:
        for name in rows.keys() - set(ROW_KEYWORDS):
            raise no_argument("MultitaskWrapper.update", name, ROW_KEYWORDS)
        values = {}
        with self._one_batch():
            rows = self._checked_keywords(rows)
            for task, metric in self.task_metrics.items():
                taken = metric._filter_kwargs(**rows) if isinstance(metric, Metric) else rows
                values[task] = getattr(metric, method)(preds[task], targets[task], **taken)
        return values

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        return {name: kwargs[name] for name in ("task_preds", "task_targets", *ROW_KEYWORDS) if name in kwargs}


mirror(globals())

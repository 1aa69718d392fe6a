"""The inputs that all regression metrics take."""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ...core import ExactMetric, RowKeywords
from ...core.inputs import as_tensor, same_rows
from ...errors import InputError


class Regression(ExactMetric):
    """Hands `contribute` two tensors of one shape, with a row per sample."""

    def update(self, preds: Any, target: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds predictions and targets of one shape; (N, 1) passes for (N,), and a lone number for one sample."""
        preds, target = as_tensor(preds, "preds"), as_tensor(target, "target")
        if preds.shape != target.shape or not preds.ndim:
            preds, target = _alike(preds, target)
        self.accumulate(self.contribute(preds, target), target=target, facts=self._facts(preds), **rows)

    def _facts(self, preds: Tensor) -> dict[str, Any] | None:
        return None


def _alike(preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    preds, target = (tensor if tensor.ndim else tensor[None] for tensor in (preds, target))
    same_rows(preds=preds, target=target)
    if len(preds) and [n for n in preds.shape[1:] if n != 1] != [n for n in target.shape[1:] if n != 1]:
        raise InputError(
            f"`preds` has shape {tuple(preds.shape)} but `target` has shape {tuple(target.shape)}. "
            "They must be the same: nothing is broadcast."
        )
    return preds, target.reshape(preds.shape)


def in_columns(values: Tensor, num_outputs: int) -> Tensor:
    """As (samples, num_outputs)."""
    if values.shape[1:].numel() != num_outputs and len(values):
        expected = "(N,)" if num_outputs == 1 else f"(N, {num_outputs})"
        raise InputError(
            f"With num_outputs={num_outputs} the inputs must have shape {expected}, got {tuple(values.shape)}. "
            "Set num_outputs to the number of columns."
        )
    return values.reshape(len(values), num_outputs)

"""The inputs that all regression metrics take."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from ...core import ExactMetric, RowKeywords
from ...core.compat.gradients import NoGradient
from ...core.inputs import as_tensor_and_mask, same_rows
from ...core.rows import given_row_keywords
from ...errors import InputError, ShapeError, warn
from ...kernels.dispatch import where_float64_works
from . import masks


class Regression(ExactMetric):
    """Hands `contribute` two tensors of one shape, with a row per sample, and applies a mask to what it returns."""

    num_outputs = 1
    _pools_maps = False  # whether masked inputs of three or more axes must be flattened to count as one output
    _strict = False  # whether it refuses, as TorchMetrics does, shapes that differ only in axes of size 1
    _keeps_integers = False  # whether the metric tells apart integers that float64 cannot

    def update(self, preds: Any, target: Any, *, mask: Any = None, **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch.

        Args:
            preds: the predictions, of shape (N, ...). A single number is one sample.
            target: the ground truth, of the same shape.
            mask: True (or 1) for the elements that count; the others may hold anything. It has the shape of the
                inputs, broadcasts to it, or has one entry per sample. With a mask, the metrics that score each
                output by itself take all valid elements of (N, H, W, ...) inputs as one output.
        """
        preds, preds_mask = as_tensor_and_mask(preds, "preds")
        target, target_mask = as_tensor_and_mask(target, "target")
        if preds.shape != target.shape or not preds.ndim:
            preds, target = _same_shape(preds, target, self._strict)
        if mask is None and preds_mask is None and target_mask is None:
            self._check_values(preds, target, rows)
            terms = self._contribute_lazily(preds, target)
            self.accumulate(terms, preds=preds, target=target, facts=self._facts(preds), **rows)
            return
        valid = masks.as_mask(True if mask is None else mask, preds)
        for array_mask in preds_mask, target_mask:
            if array_mask is not None:
                valid = valid & masks.as_mask(array_mask.reshape(preds.shape), preds)
        self._update_masked(preds, target, valid, self._pools_maps and mask is not None and preds.ndim > 2, rows)

    def _contribute_lazily(self, preds: Tensor, target: Tensor) -> Mapping[str, Any]:
        """`contribute`, or a quicker form of it for `accumulate` alone."""
        return self.contribute(preds, target)

    def _filter_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        """A `MetricCollection` passes on only the keywords that `update` names, and says nothing of the others."""
        taken = super()._filter_kwargs(**kwargs)
        if kwargs.get("mask") is not None and "mask" not in taken:
            warn(
                f"{type(self).__name__}.update has no argument `mask`, so masked elements count. Take it, and pass it "
                "on."
            )
        return taken

    def _update_masked(self, preds: Tensor, target: Tensor, mask: Tensor, pool: bool, rows: RowKeywords) -> None:
        if pool and self.num_outputs != 1:
            raise InputError(
                f"With a mask, inputs of shape {tuple(preds.shape)} are one output, but num_outputs is "
                f"{self.num_outputs}. Reshape the inputs and the mask to (N, {self.num_outputs})."
            )
        samples = len(preds)
        blank_preds, blank_target = (masks.blanked(each, mask, self._keeps_integers) for each in (preds, target))
        self._check_values(blank_preds, blank_target, rows)
        digested = self._keeps_samples(given_row_keywords(self._waiting_rows, rows))
        compared = masks.valid_targets(target, mask) if digested else blank_target
        inputs = (blank_preds.flatten(), blank_target.flatten()) if pool else (blank_preds, blank_target)
        contributions = self._restricted(self.contribute(*inputs), mask)
        if pool and samples:
            contributions = {name: masks.regrouped(item, samples) for name, item in contributions.items()}
        self.accumulate(contributions, preds=blank_preds, target=compared, facts=self._facts(inputs[0]), **rows)

    def _stock_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        names = [name for name in inputs if name != "mask"]
        first, second = pair = _same_shape(*(inputs[name] for name in names))
        if "mask" in inputs:
            if self.num_outputs != 1 or (self._pools_maps and first.ndim == 2 and first.shape[1] != 1):
                raise NoGradient("TorchMetrics cannot apply `mask` to several outputs")
            valid = masks.as_mask(inputs["mask"], first)
            pair = first[valid], second[valid]
        return dict(zip(names, pair, strict=True))

    def _restricted(self, contributions: Mapping[str, Any], mask: Tensor) -> Mapping[str, Any]:
        return masks.restricted(contributions, mask, type(self).__name__)

    def _check_values(self, preds: Tensor, target: Tensor, rows: RowKeywords) -> None:
        """Refuses values for which the metric is not defined. Masked elements hold NaN."""

    def _facts(self, preds: Tensor) -> dict[str, Any] | None:
        return None


def _same_shape(preds: Tensor, target: Tensor, strict: bool = False) -> tuple[Tensor, Tensor]:
    preds, target = (tensor if tensor.ndim else tensor[None] for tensor in (preds, target))
    same_rows(preds=preds, target=target)
    first, second = ([n for n in tensor.shape[1:] if strict or n != 1] for tensor in (preds, target))
    if len(preds) and first != second:
        raise ShapeError(
            f"`preds` has shape {tuple(preds.shape)} but `target` has shape {tuple(target.shape)}. "
            "They must be the same: nothing is broadcast."
        )
    return preds, target.reshape(preds.shape)


def in_float64(values: Tensor) -> Tensor:
    """The values as float64, on the host if their device lacks it. They may share the caller's memory."""
    return where_float64_works(values).double()


def in_columns(values: Tensor, num_outputs: int) -> Tensor:
    """The values with shape (samples, num_outputs)."""
    if values.shape[1:].numel() != num_outputs and len(values):
        expected = "(N,)" if num_outputs == 1 else f"(N, {num_outputs})"
        pooling = " For one value over all elements, pass them as (N, H, W) or (N, T, 1) with a mask, or mask=True."
        raise InputError(
            f"With num_outputs={num_outputs} the inputs must have shape {expected}, got {tuple(values.shape)}. "
            f"Set num_outputs to the number of columns.{pooling if num_outputs == 1 else ''}"
        )
    return values.reshape(len(values), num_outputs)

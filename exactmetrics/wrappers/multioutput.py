"""A copy of a metric for each output of a model."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, wrappers

from .._mirror import mirror
from ..core.containers import Wrapper, exact_within, followers_within
from ..core.inputs import as_ids, as_owner, as_tensor, has_rows, same_rows
from ..core.rows import pop_row_keywords
from ..core.state.annotations import ANNOTATIONS
from ..errors import InputError
from ..kernels.arrays import host


class MultioutputWrapper(Wrapper, wrappers.MultioutputWrapper):
    """Feeds each output to its own copy of a metric, and stacks their values.

    Around an exact metric, `update` also takes the `RowKeywords`, which hold for all outputs. Only `sample_weight` may
    have an axis of outputs, like the inputs.

    Args:
        base_metric: the metric to copy. The copies are in `metrics`.
        num_outputs: how many outputs there are.
        output_dim: the axis of the outputs, in every input.
        remove_nans: leave a row out of an output if any input has a NaN there.
        squeeze_outputs: remove the axis of the outputs before a copy gets its inputs.

    Examples:
        >>> import exactmetrics as em
        >>> errors = MultioutputWrapper(em.MeanAbsoluteError(), 2)
        >>> errors.update([[1.0, 5.0], [2.0, 7.0]], [[0.0, float("nan")], [0.0, 0.0]], index=[0, 1])
        >>> errors.compute()
        tensor([1.5000, 7.0000], dtype=torch.float64)
    """

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Adds a batch, given as to the metric's own `update` with one more axis."""
        with self._one_batch():
            super().update(*args, **kwargs)

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulates like `update`, and returns the values of this batch."""
        with self._one_batch():
            return self._step_value(super().forward(*args, **kwargs))

    def _get_args_kwargs_by_output(self, *args: Any, **kwargs: Any) -> list[Any]:
        if not exact_within(self):
            return self._stock_calls(args, kwargs)
        rows = {name: value for name, value in pop_row_keywords(kwargs).items() if value is not None}
        given = {**{f"argument {place}": value for place, value in enumerate(args, 1)}, **kwargs}
        tensors = {name: _as_input(value, name) for name, value in given.items() if has_rows(value)}
        weights = _as_input(rows["sample_weight"], "sample_weight") if "sample_weight" in rows else None
        calls = []
        for output, metric in enumerate(self.metrics):
            inputs, own_rows = {name: self._selected(each, output, name) for name, each in tensors.items()}, dict(rows)
            if weights is not None and weights.shape[1:].numel() > 1:
                own_rows["sample_weight"] = self._selected(weights, output, "sample_weight")
            if self.remove_nans and inputs:
                inputs, own_rows = _without_nans(inputs, own_rows, metric)  # type: ignore[arg-type]
            values = list({**given, **inputs}.values())
            calls.append((values[: len(args)], {**dict(zip(kwargs, values[len(args) :], strict=True)), **own_rows}))
        return calls

    def _stock_calls(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """TorchMetrics' own. A tracked `exactmetrics.Metric` is also told whose rows are left once the NaNs are out."""
        calls: list[Any] = super()._get_args_kwargs_by_output(*args, **kwargs)
        samples = next((each._tracked_samples() for each in followers_within(self)), None)
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not (self.remove_nans and tensors and len(tensors[0]) == samples):
            return calls
        for output, (_, keywords) in enumerate(calls):
            if (missing := _has_nan(each.select(self.output_dim, output) for each in tensors)).any():
                keywords["owner"] = np.flatnonzero(~missing)
        return calls

    def _selected(self, tensor: Tensor, output: int, name: str) -> Tensor:
        axis, outputs = self.output_dim, len(self.metrics)
        if not -tensor.ndim <= axis < tensor.ndim or tensor.shape[axis] < outputs or tensor.ndim <= self.remove_nans:
            raise InputError(
                f"`{name}` has shape {tuple(tensor.shape)}, but this MultioutputWrapper expects an axis of rows, and "
                f"{outputs} outputs along output_dim={axis}. Give every input that axis, as in (N, {outputs})."
            )
        return tensor.select(axis, output) if self.squeeze_outputs else tensor.narrow(axis, output, 1)


def _as_input(value: Any, name: str) -> Tensor:
    return value if type(value) is Tensor else as_tensor(value, name)  # a tensor keeps its graph


def _has_nan(tensors: Iterable[Tensor]) -> np.ndarray:
    """For each row, whether any of the tensors has a NaN there."""
    return np.logical_or.reduce([host(tensor.isnan().unsqueeze(-1).flatten(1).any(1)) for tensor in tensors])


def _without_nans(inputs: dict[str, Tensor], rows: dict[str, Any], metric: Metric) -> tuple[Any, dict[str, Any]]:
    """The rows that have no NaN, and row keywords that say which samples they are."""
    size, missing = same_rows(**inputs), _has_nan(inputs.values())
    if not missing.any():
        return inputs, rows
    kept, tracked = np.flatnonzero(~missing), exact_within(metric)[0]._tracked_samples()
    if "owner" in rows:
        owner = as_owner(rows["owner"], None)
        same_rows(**inputs, owner=owner)
        rows["owner"] = owner[kept]
    elif "index" in rows or tracked in (None, size):
        same_rows(**inputs, index=as_ids(rows["index"], size) if "index" in rows else None)
        rows["owner"] = kept
    else:  # these rows are not the samples of the tracked batch
        rows.update({name: _rows_of(rows[name], kept, size) for name in ANNOTATIONS if name in rows})
    return {name: tensor[torch.from_numpy(kept)] for name, tensor in inputs.items()}, rows


def _rows_of(value: Any, kept: np.ndarray, size: int) -> Any:
    """`sample_weight=`, `slices=` or `cluster=`, cut down to the `kept` rows. A value for all rows stays as it is."""
    if isinstance(value, Mapping):
        return {name: _rows_of(each, kept, size) for name, each in value.items()}
    if not has_rows(value) or len(value) != size:
        return value
    return value[kept] if isinstance(value, (Tensor, np.ndarray)) else list(map(list(value).__getitem__, kept))


mirror(globals())

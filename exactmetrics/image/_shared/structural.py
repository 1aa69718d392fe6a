"""The base of SSIM and its multi-scale form: their arguments, what they keep, and the range of a dataset."""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from ...core import Data, Job, RowKeywords, Sum, Units
from ...core.members import with_weights
from ...core.options import one_of, positive_number, whole_number
from ...core.state import columns
from ...core.units import kept_rows
from ...errors import InputError, ShapeError, warn
from ...kernels import floats
from ...kernels.arrays import host
from ...kernels.dispatch import where_float64_works
from ...wrappers._shared.formerly_generated import FormerlyGenerated
from ...wrappers._shared.generated import drop_training_inputs
from ...wrappers._shared.generated_states import Upgraded
from .inputs import DataRange, as_images, checked_range
from .local_similarity import Axis, Window, halved, unpadded

Reduction = Literal["elementwise_mean", "sum", "none"] | None
Border = Literal["reflect", "valid"]

# A value for each image, and what SSIM may return besides. They bear the names of TorchMetrics' states.
SCORE, EXTRA = "similarity", "image_return"

_TOTAL = "total"
_ARGUMENTS = ("gaussian_kernel", "sigma", "kernel_size", "data_range", "k1", "k2", "border", "betas", "normalize")
_TRUNCATE = 3.5  # standard deviations; the radius of a Gaussian window
_IS_FLAT = "every image has one and the same value"  # a fact of the units


class StructuralSimilarity(FormerlyGenerated):
    """With a `data_range`, `update` scores the images. Without one it keeps them, and `derive` scores them."""

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    _stock_states: tuple[str, ...] = (SCORE, _TOTAL)
    _scales = 1
    _returns_extra = False
    _kept_row_elements = 0  # of the last batch

    def __init__(
        self,
        gaussian_kernel: bool,
        sigma: float | Sequence[float],
        kernel_size: int | Sequence[int],
        reduction: Reduction,
        data_range: DataRange | None,
        k1: float,
        k2: float,
        border: Border,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.gaussian_kernel, self.border = gaussian_kernel, one_of(border, ("reflect", "valid"), "border")
        self.sigma = _checked_by_axis(sigma, "sigma", positive_number)
        self.kernel_size = _checked_by_axis(kernel_size, "kernel_size", _odd_number)
        self.reduction = one_of(reduction, ("elementwise_mean", "sum", "none", None), "reduction")
        self.data_range = data_range
        self.k1, self.k2 = positive_number(k1, "k1", or_zero=True), positive_number(k2, "k2", or_zero=True)

    def _scores(self, preds: Tensor, target: Tensor, ranges: Sequence[DataRange]) -> dict[str, Tensor]:
        """`SCORE`, and perhaps `EXTRA`, for a batch that is not empty. There is a data range for each scale."""
        raise NotImplementedError

    def _least_sizes(self, window: Window) -> list[int]:
        """The smallest size that an image may have, along each axis."""
        raise NotImplementedError

    def update(self, preds: Any, target: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds images (N, C, H, W) or volumes (N, C, D, H, W), or a list of them in different sizes."""
        preds, target = as_images(preds, target)
        if len(preds):
            self._check_shape(preds.shape)
        if self.data_range is None:
            contributions = {"preds": preds, "target": target}
            self._set(_kept_row_elements=2 * preds.shape[1:].numel())
        elif len(preds):
            contributions = self._terms(self._scores(preds, target, [self.data_range] * self._scales))
        else:
            contributions = self._terms(dict.fromkeys(self._names, torch.zeros(0, dtype=torch.float64, device="cpu")))
        self.accumulate(contributions, preds=preds, target=target, **rows)

    def _check_shape(self, shape: torch.Size) -> None:
        if len(shape) not in (4, 5) or not shape[1]:
            raise ShapeError(
                f"{type(self).__name__} takes images of shape (N, C, H, W) or volumes of shape (N, C, D, H, W), got "
                f"{tuple(shape)}. Add the missing axes, as in image[None] or gray[:, None]."
            )
        least = self._least_sizes(self._window(len(shape) - 2))
        if any(size < needed for size, needed in zip(shape[2:], least, strict=True)):
            raise ShapeError(
                f"{type(self).__name__} needs images of at least {' x '.join(map(str, least))} pixels, got a batch of "
                f"shape {tuple(shape)}. The channels must be its second axis. For small images, pass a smaller "
                f"{'`sigma`' if self.gaussian_kernel else '`kernel_size`'}{' or fewer `betas`' * (self._scales > 1)}."
            )

    def _by_axis(self, name: str, axes: int) -> Sequence[Any]:
        value = getattr(self, name)
        if isinstance(value, Sequence) and len(value) != axes:
            raise ShapeError(f"`{name}` is {value}, but the images have {axes} axes. Give one number, or one for each.")
        return value if isinstance(value, Sequence) else [value] * axes

    def _window(self, axes: int) -> Window:
        sigmas, halves = self._by_axis("sigma", axes), [size // 2 for size in self._by_axis("kernel_size", axes)]
        if self.gaussian_kernel:
            radii = [int(_TRUNCATE * sigma + 0.5) for sigma in sigmas]
        else:
            radii, sigmas = halves, [math.inf] * axes
        # TorchMetrics pads the last axis of a volume by `kernel_size`, also where `sigma` sets the window's size.
        window = list(map(Axis, radii, sigmas, radii[:2] + halves[2:]))
        return unpadded(window) if self.border == "valid" else window

    def _pyramid(self, preds: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The images at each scale, from the finest."""
        preds, target = where_float64_works(preds), where_float64_works(target)
        yield preds, target
        for _ in range(1, self._scales):
            preds, target = (halved(images, keep_odd=self.border == "valid") for images in (preds, target))
            yield preds, target

    @property
    def _names(self) -> list[str]:
        return [SCORE, EXTRA] if self._returns_extra else [SCORE]

    def _terms(self, scores: dict[str, Any]) -> dict[str, Any]:
        return scores if self.reduction in ("none", None) else {**scores, SCORE: Sum(scores[SCORE])}

    def finish(self, data: Data) -> Any:
        if data.facts.get(_IS_FLAT):
            data.warn(f"{self._known_as()}: the images are flat, so they have no range to go by. Pass `data_range`.")
        if self.reduction in ("none", None):
            value: Any = data.ordered(SCORE)[SCORE]
        elif self.reduction == "sum":
            value = data[SCORE]
        else:  # not `data.mean`: a total that the generated class has stored counts as one element
            value = floats.rounded(data.exact(SCORE).item() / Fraction(data.samples))
        return (value, data.ordered(EXTRA)[EXTRA]) if self._returns_extra else value

    def lists_samples(self) -> bool:
        return self._returns_extra or self.reduction in ("none", None)

    # Without a `data_range`.

    @property
    def _derives(self) -> bool:
        return self.data_range is None

    def derive(self, job: Job) -> Units:
        """Each rank scores its own images. Only their extremes and their scores travel."""
        if self.data_range is not None:
            return kept_rows(job)
        job = job.with_weights()
        chunks: list[Any] = [chunk for chunk in job.chunks() if columns.length(chunk)]
        ends = [self._extremes(each["preds"], each["target"])[columns.weights(each) > 0] for each in chunks]
        ranges = _ranges(np.concatenate([each for rank in job.gather(ends) for each in rank]))
        is_flat, ranges = 0 in ranges, [each or math.nan for each in ranges]
        with job.peers.uneven_work():
            own: list[Any] = [self._scores(each["preds"], each["target"], ranges) for each in chunks]
        scores = job._in_id_order(columns.join_all(own) if own else {}, self._names)
        return with_weights(Units(self._terms(scores), facts={_IS_FLAT: is_flat}), job)

    def _extremes(self, preds: Tensor, target: Tensor) -> np.ndarray:
        """The least and the greatest value, of shape (images, scales, 2 inputs, 2)."""
        levels = (images.detach().flatten(1) for pair in self._pyramid(preds, target) for images in pair)
        ends = [end.double() for images in levels for end in (images.amin(1), images.amax(1))]
        return host(torch.stack(ends, 1)).reshape(len(preds), self._scales, 2, 2)

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """As for any metric. But one that serves as a loss without a `data_range` does not keep the training set."""
        value = super().forward(*args, **kwargs)
        if self.data_range is None and not self.lists_samples():
            drop_training_inputs(self, value, self._kept_row_elements)
        return value

    # Attributes.

    @property
    def reduce(self) -> bool:
        """Whether `update` drops the images."""
        return self.data_range is not None

    def _stock_state(self, name: str, job: Job | None) -> Any:
        is_list = name == EXTRA or (name == SCORE and self.reduction in ("none", None))
        if job is None:
            return [] if is_list else self._deliver(0.0)
        if name == _TOTAL:
            return self._deliver(float(job.samples))
        data = Data(job, self.derive(job))
        return [row[None] for row in data.ordered(name)[name]] if is_list else self._deliver(data[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data_range" and value is not None:  # programs also set it between updates
            value = checked_range(value)
        if name in _ARGUMENTS and name in vars(self) and self._state.mode is not None and value != vars(self)[name]:
            if name == "data_range" and (value is None or self.data_range is None):
                raise InputError("`data_range` decides what is kept. Set it before the first update, or after reset().")
            if self.data_range is None:
                warn(
                    f"{self._known_as()} scores its images in compute(), so the new `{name}` also holds for the "
                    "batches that have come already. Set it before the first update, or after reset()."
                )
                self._set(_last_derived=None)
        super().__setattr__(name, value)

    # TorchMetrics' class.

    def _stock_twin(self) -> Any:
        twin: Any = super()._stock_twin()
        if self.border == "valid":  # which TorchMetrics lacks, so the gradient is that of our own formula
            twin.forward = self._differentiable_value
        return twin

    def _differentiable_value(self, preds: Tensor, target: Tensor) -> Any:
        given = self.data_range
        ranges = _ranges(self._extremes(preds, target)) if given is None else [given] * self._scales
        scores = self._scores(preds, target, ranges)
        reduce: Any = {"elementwise_mean": torch.mean, "sum": torch.sum}.get(self.reduction, torch.clone)
        return (reduce(scores[SCORE]), scores[EXTRA]) if self._returns_extra else reduce(scores[SCORE])

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        if self.data_range is None:
            return {"preds": kept["preds"], "target": kept["target"]}, {}
        return self._terms({name: _as_column(kept[name]) for name in self._names}), {}


def _as_column(state: Tensor | list[list[Tensor]]) -> columns.Column:
    return state[:, 0] if isinstance(state, Tensor) else columns.join([entry.double() for (entry,) in state])


def _ranges(extremes: np.ndarray) -> list[float]:
    """At each scale, the range of the predictions or that of the targets, whichever is larger."""
    with np.errstate(all="ignore"):
        return np.ptp(extremes, axis=(0, 3)).max(1).tolist()


def _checked_by_axis(value: Any, name: str, check: Callable[[Any, str], Any]) -> Any:
    if not isinstance(value, Sequence):
        return check(value, name)
    if len(value) not in (2, 3):
        raise InputError(f"`{name}` must be one number, or one for each of 2 or 3 axes, got {value!r}.")
    return tuple(check(each, name) for each in value)


def _odd_number(value: Any, name: str) -> int:
    if not whole_number(value, name) % 2:
        raise InputError(f"`{name}` must be odd, so that the window has a centre, got {value!r}.")
    return int(value)

"""The bases of the metrics that keep a network's features of each image: FID, KID and the Inception score."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Identity, Module
from typing_extensions import Self, Unpack

from ...core import Data, Job, RowKeywords, Units
from ...core.compat.twins import stock_class
from ...core.hints import Bias
from ...core.inputs import as_column, as_tensor, brief, has_rows, refuse, same_rows
from ...core.options import flag
from ...core.reference import part_with_roles, updating_reference
from ...core.repetition import check_whole
from ...core.state import config
from ...core.state.columns import Column
from ...errors import InputError, ShapeError
from ...kernels.dispatch import send
from ...wrappers._shared.formerly_generated import FormerlyGenerated
from ...wrappers._shared.generated_states import Upgraded
from ...wrappers._shared.isolation import takes_half_precision
from ...wrappers.feature_share import shared_run, unshared
from . import networks
from .feature_table import FEATURES, REAL, FeatureTable, compacted, different_widths

_WIDTH = "number of features"  # a fact of every state
_MOST_OVERSHOOT = 0.05  # resizing or an unbounded generator gives less, and images from -1 to 1 give about 0.25


class _FeatureError(InputError, TypeError):
    """TorchMetrics raises a ValueError for an unknown layer, and a TypeError for anything else."""


class FeatureMetric(FormerlyGenerated):
    """Turns images into features on the rank that has them, and keeps only those. A subclass supplies `_score`."""

    is_differentiable = False
    plot_lower_bound = 0.0
    feature_network = "inception"  # the attribute that `FeatureShare` replaces
    inception: Module

    def __init__(self, feature: Any, normalize: bool, inception_options: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.normalize = flag(normalize, "normalize")
        self.used_custom_model = feature is None or isinstance(feature, Module)
        if self.used_custom_model:
            self.inception = Identity() if feature is None else feature
        elif str(feature) in networks.INCEPTION_WIDTHS:
            self.inception = networks.inception(feature, **inception_options)
        else:
            raise _FeatureError(
                f"`feature` must be a layer of Inception ({', '.join(networks.INCEPTION_WIDTHS)}), a torch.nn.Module, "
                f"or None to update with features in place of images, got {brief(feature)}."
            )
        self._feature, self._width = config.describe(feature), networks.INCEPTION_WIDTHS.get(str(feature))
        self._batch_verdicts: dict[Any, bool] = {}

    # What a subclass supplies.

    def _score(self, table: FeatureTable) -> Any:
        """Collective. The value, which need be right only on rank 0."""
        raise NotImplementedError

    def _shortage(self, table: FeatureTable) -> str | None:
        """Why there are too few images for a value, if there are."""
        return None

    def _scales_images(self) -> bool:
        """Whether images from 0 to 1 are turned into bytes."""
        return self.normalize

    # Accumulating.

    def _add(self, imgs: Any, real: bool | Tensor, rows: RowKeywords) -> None:
        images = as_column(imgs, "imgs")
        size = same_rows(imgs=images, real=real if isinstance(real, Tensor) else None)
        if rows.get("sample_weight") is not None:
            check_whole(rows["sample_weight"], self)
        if not size:
            self.accumulate({FEATURES: images}, **rows)
            return
        features = self._features(imgs, self._blanked(rows, images)[0], rows)
        target = real if isinstance(real, Tensor) else None
        kinds = torch.full((size,), bool(real), device=self.device) if target is None else target
        facts = {_WIDTH: features.shape[1]}
        self.accumulate({FEATURES: features, REAL: kinds}, preds=images, target=target, facts=facts, **rows)
        self._set(_state=compacted(self._state))

    def _features(self, given: Any, images: Column, rows: RowKeywords) -> Tensor:
        """A checked matrix on the metric's device, with a row for each image. It waits for a device once."""
        pixels = None
        if self._are_features(images):
            found = as_tensor(images, "imgs")
        else:
            pixels = images if self._scales_images() and isinstance(images, Tensor) else None
            inputs = list(given) if isinstance(given, (list, tuple)) else [given]
            found = shared_run(self.inception, inputs, self._scales_images(), lambda net: self._run(net, images))
        (features,) = self._blanked(rows, send(self._as_matrix(found), self.device))
        return _checked(features, pixels)

    def _are_features(self, images: Column) -> bool:
        """Inception takes no matrix, so one that comes in place of its images holds features."""
        if self.used_custom_model:
            network = unshared(self.inception)
            return type(network) is Identity and networks.is_plain(network)
        shape = tuple(getattr(images, "shape", (len(images),)))
        if shape[1:] != (self._width,) and (len(shape) != 4 or shape[1] != 3):
            raise ShapeError(
                f"`imgs` must be RGB images of shape (N, 3, H, W), or their features of shape (N, {self._width}), got "
                f"shape {shape}. Repeat a grey channel three times, and permute images whose channels come last."
            )
        return len(shape) == 2

    def _run(self, network: Module, images: Column) -> Tensor:
        device = networks.device_of(network) or self.device
        if isinstance(images, Tensor):
            images = send(images, device)
            if images.is_floating_point() and images.itemsize < 4 and not takes_half_precision(network):
                images = images.float()
            if self._scales_images():
                images = images.mul(255).clamp_(0, 255).to(torch.uint8)
            if not self.used_custom_model and images.dtype != torch.uint8:
                raise InputError(
                    f"Inception takes images as torch.uint8, from 0 to 255, got {images.dtype}. For floats from 0 to "
                    "1, build the metric with normalize=True."
                )
        return networks.outputs(network, images, device, self._batch_verdicts)

    def _as_matrix(self, found: Tensor) -> Tensor:
        """Several axes are flattened only for a network that declares so many `num_features`."""
        width, declared = found.shape[1:].numel(), getattr(unshared(self.inception), "num_features", None)
        if not width or (width not in (1, *found.shape[1:]) and width != declared):
            raise ShapeError(
                f"{type(self).__name__} needs one vector of features for each image, shape (N, features), got shape "
                f"{tuple(found.shape)}. For images, pass a network as `feature` that pools or flattens its output."
            )
        return as_tensor(found.reshape(len(found), width), "the features")

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        """Each row has one tensor, in the list state of either the real or the generated images."""
        generated = next(kept[name] for name in ("generated", "fake_features", "features") if name in kept)
        real = kept.get("real") or kept.get("real_features") or [[]] * len(generated)
        rows = list(zip(real, generated, strict=True))
        features = torch.cat([(first or second)[0].reshape(1, -1) for first, second in rows])
        kinds = torch.tensor([bool(first) for first, _ in rows], device="cpu")
        return {FEATURES: features, REAL: kinds}, {_WIDTH: features.shape[1]}

    def reset(self) -> None:
        super().reset()
        self._batch_verdicts = {}  # settings such as TF32 may change between evaluations

    # Computing.

    def derive(self, job: Job) -> Units:
        table = FeatureTable(job, self.device)
        shortage = self._shortage(table)
        value = self.undefined_value() if shortage else job.peers.from_first_rank(self._score(table))
        return Units(facts={"value": value, "shortage": shortage})

    def finish(self, data: Data) -> Any:
        if data.facts["shortage"] and not (data.is_batch or data.partial):
            raise ShapeError(data.facts["shortage"])
        return data.facts["value"]

    def depends_on_order(self) -> bool:
        return True

    def _bias(self) -> Bias:
        return "replicates"

    def _to_plot(self) -> Any:
        """The value, or its mean if it is a mean and a standard deviation."""
        value = super()._to_plot()
        return value[0] if isinstance(value, tuple) else value

    # As in TorchMetrics.

    def set_dtype(self, dst_type: Any) -> Self:
        """Casts the network. The value is computed in float64 in any case."""
        self.inception.type(dst_type)
        if not self.used_custom_model:
            vars(unshared(self.inception))["_dtype"] = dst_type  # to which it casts the images
        self._batch_verdicts = {}
        return self

    def _stock_state(self, name: str, job: Job | None) -> Any:
        """By default a list of features."""
        if job is None:
            return []
        table = FeatureTable(job, self.device)
        positions = table.positions(real=name.startswith("real"))
        return [table.fetch([positions])] if len(positions) else []

    def _described_arguments(self) -> dict[str, str]:
        return {"feature": self._feature}

    def _stock_twin(self) -> Module:
        """Only for the keys of a checkpoint, so without a second copy of the network."""
        network = Identity()
        vars(network)["num_features"] = 1
        stock: Any = stock_class(type(self))
        return stock(
            network, sync_on_compute=False, **{"reset_real_features": False} if self._keeps_reference() else {}
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The generated class held its network one level further down."""
        for key in [key for key in state_dict if key.startswith(f"{prefix}metric.inception.")]:
            state_dict[prefix + key.removeprefix(f"{prefix}metric.")] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)


class FeatureDistance(FeatureMetric):
    """A distance between the features of real and of generated images."""

    higher_is_better = False
    _has_reference = True

    def __init__(self, *args: Any, reset_real_features: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reset_real_features = flag(reset_real_features, "reset_real_features")

    def update(self, imgs: Any, real: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch of real or of generated images.

        Args:
            imgs: the images, a list of images of different sizes, or a matrix of features.
            real: True for real images and False for generated ones; or one such flag for each image.
        """
        flags = as_tensor(real, "real")
        if flags.dtype != torch.bool:
            refuse((flags != 0) & (flags != 1), flags, "`real` must be True or False")
        if has_rows(flags):
            if not self.reset_real_features:
                raise InputError(
                    "With reset_real_features=False, `real` must be one flag for the whole batch. Pass the real and "
                    "the generated images in separate updates."
                )
            self._add(imgs, flags.reshape(-1).bool(), rows)
            return
        real = bool(flags)
        if rows.get("index") is not None or self._tracked_samples() is not None:
            rows["part"] = part_with_roles(rows.get("part"), {"real": real})
        with updating_reference(self) if real else nullcontext():
            self._add(imgs, real, rows)
        widths = {each.facts[_WIDTH] for each in (self._state, self._state.reference) if each and _WIDTH in each.facts}
        if len(widths) > 1:
            raise different_widths(widths)

    def _scales_images(self) -> bool:
        return self.normalize and not self.used_custom_model

    def _keeps_reference(self) -> bool:
        return not self.reset_real_features

    def _values_within_set(self, job: Job) -> np.ndarray:
        raise InputError(
            f"{self._known_as()} is a distance between two sets of images, and has no value for a single image. Use "
            "by_slice for groups of real and generated images."
        )


def shuffles(sets: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Each set of positions in a random order. Published values depend on these draws, so they must never change."""
    generator = torch.Generator().manual_seed(0)
    return (each[torch.randperm(len(each), generator=generator, device="cpu").numpy()] for each in sets)


def _checked(features: Tensor, pixels: Tensor | None) -> Tensor:
    """The features, in float32 if that holds them exactly. `pixels` are images that were clamped to 0 to 1."""
    narrow = features.float()
    overshoot = narrow.new_zeros(()) if pixels is None or not pixels.numel() else _overshoot(pixels)
    found = [narrow.isfinite().all(), (narrow == features).all(), send(overshoot, features.device) <= _MOST_OVERSHOOT]
    is_finite, is_exact, is_in_range = torch.stack(found).tolist()
    if pixels is not None and not is_in_range:
        raise InputError(
            f"With normalize=True, images must lie in 0 to 1, but these run from {pixels.min().item():g} to "
            f"{pixels.max().item():g}. Map -1 to 1 with (imgs + 1) / 2, and pass bytes with normalize=False."
        )
    if not is_finite:
        fix = "Look for a diverged generator, or an overflow in half precision."
        refuse(~narrow.isfinite(), features, "Features must be finite in float32", fix)
    return narrow if is_exact and features.dtype == torch.float64 else features


def _overshoot(pixels: Tensor) -> Tensor:
    """How far the mean pixel lies outside 0 to 1."""
    return pixels.clamp(0, 1).float().sub_(pixels).abs_().mean()

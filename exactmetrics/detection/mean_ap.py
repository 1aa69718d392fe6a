"""COCO's mean average precision and recall, for boxes and masks."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from typing_extensions import Unpack

from .._mirror import mirror
from ..core import Data, Job, RowKeywords, Units
from ..core.evaluation import own_job
from ..core.identity.hashing import digest
from ..core.inputs import brief
from ..core.options import flag, one_of, whole_number
from ..core.rows import has_weight
from ..core.state import config
from ..core.state.columns import DIGEST, Chunk
from ..errors import InputError
from ..kernels.arrays import host
from ..kernels.dispatch import accelerator_of
from ..wrappers._shared.formerly_generated import FormerlyGenerated
from ..wrappers._shared.generated_states import Upgraded
from ._shared import coco_files, images, masks, stock_states
from ._shared.curves import Curves, Result, Weights
from ._shared.matching import AREA_RANGES, Dataset, Ranking

IouType = Literal["bbox", "segm"]
Backend = Literal["pycocotools", "faster_coco_eval"]

_COCO_THRESHOLDS = {"iou_thresholds": (0.5, 0.95, 10), "rec_thresholds": (0.0, 1.0, 101)}  # as `linspace` takes them
_MOST_CURVE_POINTS = 10**5  # IoU thresholds times recall thresholds
_SIZES = list(AREA_RANGES)[1:]


class MeanAveragePrecision(FormerlyGenerated):
    """COCO's mean average precision and recall. They equal pycocotools', with tied scores ordered by image id.

    The value is a dict: `map`, `map_50`, `map_75`, `mar_1`, `mar_10` and `mar_100`; `map_` and `mar_` with `small`,
    `medium` and `large`; `map_per_class`, `mar_100_per_class` and their `classes`. An entry without any object to find
    is -1. With both IoU types, the keys start with `bbox_` and `segm_`.

    Args:
        box_format: corners (`"xyxy"`), the top left corner and the size (`"xywh"`), or the centre and the size.
        iou_type: whether boxes or masks are compared, or a tuple of both.
        iou_thresholds: by default 0.5, 0.55, ..., 0.95.
        rec_thresholds: the recalls at which precision is averaged; by default 0, 0.01, ..., 1.
        max_detection_thresholds: how many detections of each class count in an image; by default 1, 10 and 100.
            Each gives a `mar_` entry, and all other entries use the largest.
        class_metrics: fill in the entries for each class, which are -1 otherwise.
        extended_summary: add `ious`, `precision`, `recall` and `scores`, as pycocotools lays them out.
        average: `"micro"` takes all labels for one class.
        backend: the library for run-length encoded masks. Boxes, and masks that are tensors, need none.
        keep_masks: keep the masks, run-length encoded, for `tm_to_coco`. By default only their overlaps are kept.
        warn_on_many_detections: warn if an image has more detections of a class than the largest limit.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> preds = [{"boxes": [[0, 0, 10, 8]], "scores": [0.9], "labels": [3]}]
        >>> target = [{"boxes": [[0, 0, 10, 11]], "labels": [3]}]
        >>> MeanAveragePrecision()(preds, target)["map"]
        tensor(0.5000, dtype=torch.float64)
    """

    is_differentiable = False
    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _stock_states = tuple(stock_states.NAMES)

    def __init__(
        self,
        box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
        iou_type: IouType | tuple[IouType, ...] = "bbox",
        iou_thresholds: list[float] | None = None,
        rec_thresholds: list[float] | None = None,
        max_detection_thresholds: list[int] | None = None,
        class_metrics: bool = False,
        extended_summary: bool = False,
        average: Literal["macro", "micro"] = "macro",
        backend: Backend = "pycocotools",
        *,
        keep_masks: bool = False,
        warn_on_many_detections: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.box_format = one_of(box_format, ("xyxy", "xywh", "cxcywh"), "box_format")
        self.iou_type = _iou_types(iou_type)
        self.iou_thresholds = _thresholds(iou_thresholds, "iou_thresholds")
        self.rec_thresholds = _thresholds(rec_thresholds, "rec_thresholds")
        if (points := len(self.iou_thresholds) * len(self.rec_thresholds)) > _MOST_CURVE_POINTS:
            raise InputError(
                f"`iou_thresholds` times `rec_thresholds` make {points:,} points for each class; the limit is "
                f"{_MOST_CURVE_POINTS:,}. Pass fewer thresholds."
            )
        limits = _listed(max_detection_thresholds, "max_detection_thresholds") or [1, 10, 100]
        self.max_detection_thresholds = sorted(whole_number(each, "max_detection_thresholds", 0) for each in limits)
        self.class_metrics = flag(class_metrics, "class_metrics")
        self.extended_summary = flag(extended_summary, "extended_summary")
        self.average = one_of(average, ("macro", "micro"), "average")
        self.backend = one_of(backend, list(masks.BACKENDS), "backend")
        self.keep_masks = flag(keep_masks, "keep_masks")
        self.warn_on_many_detections = flag(warn_on_many_detections, "warn_on_many_detections")

    def update(self, preds: Any, target: Any, **rows: Unpack[RowKeywords]) -> None:
        """Adds a batch of images.

        Args:
            preds: a dict for each image, with `"labels"` (N,), `"scores"` (N,), and `"boxes"` (N, 4) in pixels or
                `"masks"`. Masks are a bool or uint8 tensor (N, height, width), or a list of run-length encodings.
                It may have `"detection_area"` (N,), which decides whether a detection is small, medium or large.
            target: likewise without `"scores"`. It may have `"iscrowd"` (N,), and `"area"` (N,), which decides an
                object's size. An area of 0 counts as not given.
        """
        preds, target = images.as_images(preds, target)
        counted = has_weight(self, rows, len(preds)).tolist()
        preds, target = images.only(preds, counted), images.only(target, counted)
        kept = self._reader().read(preds, target)
        self.accumulate(kept, preds=images.fingerprints(kept["detections"]), target=kept["target"], **rows)
        if preds and self._input_device is None and accelerator_of([scores := preds[0]["scores"]]):
            self._note_input_device(scores, had_rows=False)  # for the collectives; the rows stay on the host

    def _reader(self) -> images.Reader:
        return images.Reader(self.box_format, self.iou_type, self.average, self.backend, self.keep_masks)

    def depends_on_order(self) -> bool:
        return True

    # Computing.

    def derive(self, job: Job) -> Units:
        """Ranks and matches the detections. A unit is an image, and the curves take any weights of those."""
        names = ["detections", "objects", *["overlaps"] * ("segm" in self.iou_type)]
        dataset = Dataset(job.ordered(*names), self.iou_type)
        # A slice or a single image gets the classes of the whole dataset, so that its entries line up with the others'.
        classes = job.facts["classes"] if "classes" in job.facts else dataset.labels()
        limits = self.max_detection_thresholds
        facts = {
            "images": dataset.size,
            "classes": classes,
            "inverted": images.is_inverted(dataset.detections.rows).any(),
        }
        for average in dict.fromkeys([self.average, *["macro"] * self.class_metrics]):
            ranking = Ranking(dataset, classes if average == "macro" else None, limits[-1])
            in_full = self.extended_summary and average == self.average
            facts[f"{average} cut"] = ranking.is_cut
            for kind in self.iou_type:
                matches = ranking.matches(kind, self.iou_thresholds)
                facts[f"{kind} {average}"] = [
                    Curves(matches, len(ranking.classes), self.rec_thresholds, limits[: place + 1], in_full)
                    for place in range(0 if in_full else len(limits) - 1, len(limits))
                ]
                if in_full:
                    facts[f"{kind} ious"] = ranking.iou_matrices(kind)
        return Units({"image": np.arange(dataset.size)}, facts=facts)

    def derive_per_unit(self, job: Job) -> Units:
        return self.derive(job)

    def finish(self, data: Data) -> dict[str, Any]:
        drawn, given = data.weighted("image")
        weights = Weights(
            data.facts["images"], host(drawn["image"]), None if given is None else host(given), data.whole_weights
        )
        absent, value = data.undefined(-1.0), {}
        for kind in self.iou_type:
            results = [curves.result(weights) for curves in data.facts[f"{kind} {self.average}"]]
            entries, by_class = self._summary(results[-1], absent), results[-1]
            if self.extended_summary:
                entries["ious"] = data.facts[f"{kind} ious"]
                entries.update(_extended_summary(results, absent))
            if self.class_metrics and self.average == "micro":
                by_class = data.facts[f"{kind} macro"][-1].result(weights)
            entries.update(self._by_class(by_class, absent))
            value.update({self._key(kind, name): entry for name, entry in entries.items()})
        self._warn_of_unusual_boxes(data)
        return {**value, "classes": data.facts["classes"]}

    def _key(self, kind: str, name: str) -> str:
        return name if len(self.iou_type) == 1 else f"{kind}_{name}"

    def _summary(self, result: Result, absent: float) -> dict[str, Any]:
        precision, recall = result.average_precision, result.recall
        entries = {"map": _mean(precision[0], absent)}
        for name, threshold in ("map_50", 0.5), ("map_75", 0.75):
            chosen = np.equal(self.iou_thresholds, threshold)
            entries[name] = _mean(precision[0, chosen], absent) if chosen.any() else -1.0
        tables = [
            *zip((f"map_{size}" for size in _SIZES), precision[1:], strict=True),
            *zip((f"mar_{limit}" for limit in self.max_detection_thresholds), result.recall_by_limit, strict=True),
            *zip((f"mar_{size}" for size in _SIZES), recall[1:], strict=True),
        ]
        return {**entries, **{name: _mean(table, absent) for name, table in tables}}

    def _by_class(self, result: Result, absent: float) -> dict[str, Any]:
        names = "map_per_class", f"mar_{self.max_detection_thresholds[-1]}_per_class"
        if not self.class_metrics:
            return dict.fromkeys(names, -1.0)
        precision = sum(result.average_precision[0]) / len(self.iou_thresholds)  # in one order for any shape
        entries = zip(names, (precision, result.recall_by_limit[-1]), strict=True)
        return {name: np.nan_to_num(entry, nan=absent) for name, entry in entries}

    def _warn_of_unusual_boxes(self, data: Data) -> None:
        if data.facts["inverted"] and not data.partial:
            data.warn(
                f"{self._known_as()}: some predicted boxes can match nothing, since they have a negative width or "
                f"height {images.format_advice(self.box_format)}"
            )
        if data.facts[f"{self.average} cut"] and self.warn_on_many_detections and not data.partial:
            limit = self.max_detection_thresholds[-1]
            data.warn(
                f"{self._known_as()}: an image has more than {limit} detections of one class, and only the best "
                f"{limit} count. To count more, raise `max_detection_thresholds`. If the limit is meant, pass "
                "warn_on_many_detections=False."
            )

    def undefined_value(self) -> dict[str, Any]:
        curves = np.empty((len(AREA_RANGES), len(self.iou_thresholds), 0))
        nothing = Result(curves, curves, np.empty((len(self.max_detection_thresholds), 0)), None, None)
        names = [*self._summary(nothing, math.nan), *self._by_class(nothing, math.nan)]
        value = {self._key(kind, name): math.nan for kind in self.iou_type for name in names}
        return {**value, "classes": np.zeros(0, np.int64)}

    def _comparable(self, values: dict[Any, Any]) -> dict[Any, Any]:
        """A model may predict a label that occurs nowhere else, and then has other `classes`."""
        if type(self).compute is not FormerlyGenerated.compute:
            return values
        if len({str(value["classes"].tolist()) for value in values.values()}) == 1:
            return values
        return {
            model: {key: entry for key, entry in value.items() if not key.endswith(("classes", "_per_class"))}
            for model, value in values.items()
        }

    # COCO's files.

    @staticmethod
    def coco_to_tm(
        coco_preds: Any,
        coco_target: Any,
        iou_type: IouType | tuple[IouType, ...] = ("bbox",),
        backend: Backend = "pycocotools",
        *,
        decode_masks: bool | None = None,
        detection_area: Literal["pycocotools", "compared"] | None = None,
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Reads COCO's files into `preds` and `target` for a metric with `box_format="xywh"`.

        Every image that the ground truth lists is there, in the order of the ids. Numbers are float64, as in the files.

        Args:
            coco_preds: the path of a results file, or the list that it holds.
            coco_target: the path of the ground truth, or the dict that it holds.
            iou_type: whether to read boxes, masks or both.
            backend: the library for the masks.
            decode_masks: whether masks become tensors, with a byte for each pixel, or stay run-length encoded. By
                default they become tensors unless those would take more than 4 GB. `update` takes both forms.
            detection_area: what decides a detection's size. `"pycocotools"` is the rule of its `loadRes`: the box if
                the results have boxes, else the mask. `"compared"` is the box for `"bbox"` and the mask for `"segm"`.
                The default is pycocotools' rule, except for the files of `tm_to_coco`, which keep their value.
        """
        backend = one_of(backend, list(masks.BACKENDS), "backend")
        decode = one_of(decode_masks, (None, False, True), "decode_masks")
        area_rule = one_of(detection_area, (None, "pycocotools", "compared"), "detection_area")
        return coco_files.read(coco_preds, coco_target, _iou_types(iou_type), backend, decode, area_rule)

    def tm_to_coco(self, name: str = "tm_map_input") -> None:
        """Writes this rank's images, numbered in id order, to `{name}_preds.json` and `{name}_target.json`."""
        if self._drops_masks:
            raise InputError("tm_to_coco() needs the masks, which were dropped. Build the metric with keep_masks=True.")
        coco_files.write(name, _rows_of(own_job(self, self._state)), self.iou_type)

    @property
    def _drops_masks(self) -> bool:
        return "segm" in self.iou_type and not self.keep_masks

    # TorchMetrics' class, and the states of the class that was generated around it.

    def _stock_state(self, name: str, job: Job | None) -> Any:
        if name.endswith("_mask") and self._drops_masks:
            raise AttributeError(
                f"`{name}` needs the masks, which were dropped. Build the metric with keep_masks=True."
            )
        return stock_states.read(name, _rows_of(job), self.iou_type)

    def _value_alone(self, *inputs: Any) -> tuple[Any, dict[str, type[Warning]]]:
        """TorchMetrics' function gives -1 without images, as it does for an empty image."""
        preds, target = images.as_images(*inputs)
        return super()._value_alone(preds or [images.EMPTY], target or [images.EMPTY])

    def _stock_twin(self) -> Metric:
        return stock_states.Twin()

    def _check_owner(self, name: str, arguments: dict[str, str]) -> None:
        if "replay" in arguments:  # such a state has all masks, and its default thresholds were rounded to float32
            arguments = {key: each for key, each in arguments.items() if key != "backend"}
            arguments["keep_masks"] = config.describe(self.keep_masks)
            for key, steps in _COCO_THRESHOLDS.items():
                rounded = config.describe(torch.linspace(*steps, dtype=torch.float32, device="cpu"))
                if arguments.get(key) == rounded != config.describe(getattr(self, key)):
                    arguments[key] = config.describe(np.linspace(*steps))
        super()._check_owner(name, arguments)

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        found, true = (stock_states.as_images(kept, side) for side in ("detection", "groundtruth"))
        columns = self._reader().columns(found, true, box_format="xywh")
        return {**columns, DIGEST: digest(columns["target"])}, {}  # the stored digests were of the whole dicts


def _rows_of(job: Job | None) -> Chunk:
    return {} if job is None else job.with_weights().ordered()


def _mean(values: np.ndarray, absent: float) -> float:
    """The mean of the values that are not NaN; `absent` if there are none."""
    defined = values[~np.isnan(values)].tolist()
    return math.fsum(defined) / len(defined) if defined else absent


def _extended_summary(results: list[Result], absent: float) -> dict[str, np.ndarray]:
    """From a result for each limit. The axes are IoU thresholds, recall thresholds, classes, area ranges and limits."""
    tables = {}
    for name, axes in ("precision", (1, 3, 2, 0, 4)), ("recall", (1, 2, 0, 3)), ("scores", (1, 3, 2, 0, 4)):
        table = np.stack([getattr(result, name) for result in results], -1).transpose(axes)
        tables[name] = np.ascontiguousarray(np.where(np.isnan(table), absent, table))
    return tables


def _listed(value: Any, name: str) -> list[Any]:
    value = value.tolist() if isinstance(value, (Tensor, np.ndarray)) else value
    if value is not None and (isinstance(value, str) or not isinstance(value, Sequence)):
        raise InputError(f"`{name}` must be a list or None, got {brief(value)}.")
    return list(value or ())


def _thresholds(value: Any, name: str) -> list[float]:
    given = [each.item() if isinstance(each, Tensor) else each for each in _listed(value, name)]
    if not all(isinstance(each, numbers.Real) and 0 <= float(each) <= 1 + 1e-6 for each in given):  # as `arange` ends
        raise InputError(f"`{name}` must hold numbers from 0 to 1, got {brief(value)}.")
    return list(map(float, given)) or np.linspace(*_COCO_THRESHOLDS[name]).tolist()


def _iou_types(value: Any) -> tuple[str, ...]:
    given = value if isinstance(value, (list, tuple)) and value else [value]
    return tuple(one_of(each, list(images.KEYS), "iou_type") for each in given)


mirror(globals())

"""The checks that need TorchMetrics' class, and so torchvision. tests/wrappers/vision.py runs them."""

import inspect
import itertools
import pickle
import warnings

import numpy as np
import torch
import torchmetrics.functional.detection

import exactmetrics as em
from tests.detection.reference import scenes
from tests.detection.test_values import EVERYTHING, changed
from tests.helpers import alone, assert_close, bits, feed, take

OPTIONS = [
    {},
    {"box_format": "cxcywh", "average": "micro", "class_metrics": True},
    {"box_format": "xywh", "iou_thresholds": [0.5, 0.6], "max_detection_thresholds": [100, 2, 5]},
    {"iou_type": ("bbox", "segm")},
]


def check(stock, generated):
    def arguments(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in found if p.kind == p.POSITIONAL_OR_KEYWORD and p.name != "self"]

    for method in "__init__", "update", "coco_to_tm", "tm_to_coco":
        assert arguments(getattr(em.MeanAveragePrecision, method)) == arguments(getattr(stock, method))
    inputs = scenes(np.random.default_rng(0), 10, masks=True)
    for options in [*OPTIONS, EVERYTHING]:
        ours = em.MeanAveragePrecision(**options)
        thresholds = {"iou_thresholds": ours.iou_thresholds, "rec_thresholds": ours.rec_thresholds}
        assert_close(alone(ours, inputs), alone(stock(**{**options, **thresholds}), inputs), 1e-6)
        functions = em.functional.detection, torchmetrics.functional.detection
        assert_close(*(each.mean_average_precision(**inputs, **{**options, **thresholds}) for each in functions), 1e-6)

    inputs = changed(inputs, "boxes", lambda boxes: boxes + 0.25)
    for options, way in zip([*OPTIONS, {"iou_type": "segm"}], itertools.cycle(["indexed", "tracked"])):
        check_stored_states(generated, options, way, inputs)

    theirs = stock()
    theirs.persistent(True)
    em.MeanAveragePrecision().load_state_dict(theirs.state_dict())


def check_stored_states(generated, options, way, inputs):
    expected = feed(em.MeanAveragePrecision(**options), inputs, way=way)
    old = feed(generated(**options), inputs, way=way, shard=range(6))
    old.persistent(True)
    for load in [
        lambda metric: metric.restore(old.snapshot()),
        lambda metric: metric.load_state_dict(old.state_dict()),
        lambda metric: metric.merge_state(pickle.loads(pickle.dumps(old))),
    ]:
        load(metric := em.MeanAveragePrecision(**options, keep_masks=way == "indexed"))
        if way == "indexed":  # one image comes again, and must be known for a copy
            feed(metric, inputs, way=way, shard=range(5, 10))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(one process has no padding|The loop finished with)")
            found = metric.compute()
        whole = inputs if way == "indexed" else take(inputs, range(6))
        assert bits(found) == bits(alone(em.MeanAveragePrecision(**options), whole))

    (metric := em.MeanAveragePrecision(**options)).restore(feed(generated(**options), inputs, way=way).snapshot())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of the few images
        comparisons = em.compare(metric, expected, replicates=2)
    assert all(not torch.nan_to_num(each.difference).any() for each in comparisons.values())

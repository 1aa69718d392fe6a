from functools import partial

import exactmetrics as em
from tests.catalogue.row import Row
from tests.detection.reference import by_pycocotools, scenes

OPTIONS = {"iou_type": ("bbox", "segm"), "class_metrics": True, "iou_thresholds": [0.5, 0.75]}
# tests/detection has tied scores, where whole weights differ from real ones, and slices that lack a class.
images = partial(scenes, labels=(1, 90), objects=3, masks=True, score_steps=10**6, every_label=True)

ROWS = [Row(em.MeanAveragePrecision, OPTIONS, images, partial(by_pycocotools, **OPTIONS), stock=False)]

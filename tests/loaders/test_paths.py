"""A metric's path names it only where the user chose the name."""

from torch.nn import ModuleDict, ModuleList, Sequential
from torchmetrics import MetricCollection

import exactmetrics as em
from exactmetrics.loaders.paths import metrics_with_paths


def test_paths():
    shared = em.SumMetric()
    holders = [
        shared,
        ModuleDict({"0": em.SumMetric(), "heads": ModuleList([em.SumMetric()]), "shared": shared}),
        Sequential(ModuleList([em.SumMetric()])),
        MetricCollection({"top": em.MaxMetric()}),
    ]
    assert [path for _, path in metrics_with_paths(*holders)] == ["shared", "0", "heads.0", None, "top"]

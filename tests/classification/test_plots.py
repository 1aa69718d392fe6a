"""What plot() draws."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import exactmetrics as em
from tests.catalogue.classification import ROWS
from tests.classification.samples import draw
from tests.helpers import alone, assert_close

INPUTS = draw(np.random.default_rng(0), 40, "multiclass", {})


@pytest.fixture(autouse=True)
def closing():
    yield
    plt.close("all")


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.usefixtures("quietly")
@pytest.mark.parametrize("row", [row for row in ROWS if "task" not in row.kwargs], ids=str)
def test_every_class_draws_its_result(row):
    if row.kwargs.get("num_classes", 0) > 10 and "multidim_average" not in row.kwargs:
        row = type(row)(row.cls, {**row.kwargs, "num_classes": 4}, lambda rng, n: INPUTS)
    metric = row.make()
    alone(metric, row.inputs(n=8))
    figure, _ = metric.plot()
    assert any(ax.lines or ax.images for ax in figure.axes)


@pytest.mark.parametrize("thresholds", [None, 9])
def test_roc_with_areas_and_names(thresholds):
    metric = em.MulticlassROC(4, thresholds)
    fpr, tpr, _ = alone(metric, INPUTS)
    _, ax = metric.plot(score=True, labels=list("abcd"))
    areas = alone(em.MulticlassAUROC(4, None, thresholds), INPUTS)
    assert legend(ax) == [f"{name} AUC={area:.3f}" for name, area in zip("abcd", areas, strict=True)]
    assert_close(ax.lines[2].get_xydata(), torch.stack([fpr[2], tpr[2]], 1))


def test_a_precision_recall_curve_has_recall_along_x_and_shows_a_given_score():
    metric, (figure, ax) = em.BinaryPrecisionRecallCurve(), plt.subplots()
    curve = metric([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
    assert metric.plot(curve, torch.tensor(0.25), ax) == (figure, ax)
    assert (ax.get_xlabel(), ax.get_ylabel(), legend(ax)) == ("Recall", "Precision", ["AUC=0.250"])
    assert_close(ax.lines[0].get_xdata(), curve[1])


def test_confusion_matrix():
    metric = em.MulticlassConfusionMatrix(4)
    matrix = alone(metric, INPUTS)
    _, ax = metric.plot(labels=list("abcd"), cmap="Blues")
    assert [text.get_text() for text in ax.texts] == [str(count) for count in matrix.flatten().tolist()]
    assert [label.get_text() for label in ax.get_xticklabels()] == list("abcd")
    with pytest.raises(em.InputError, match="one confusion matrix"):
        metric.plot([matrix, matrix])


def test_an_operating_point_draws_its_value_and_not_its_threshold():
    metric = em.BinaryRecallAtFixedPrecision(0.6)
    metric.update([0.9, 0.8, 0.3, 0.7, 0.2], [0, 1, 0, 1, 0])
    assert [line.get_ydata().tolist() for line in metric.plot()[1].lines] == [[1.0]]

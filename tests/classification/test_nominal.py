"""The association between two sets of labels."""

import math

import numpy as np
import pytest
import torch
import torchmetrics

import exactmetrics as em
from tests.catalogue.nominal import corrected_v, labels, scores, with_gaps
from tests.helpers import alone, assert_close


@pytest.mark.parametrize("name", ["CramersV", "TschuprowsT", "PearsonsContingencyCoefficient", "TheilsU"])
def test_torchmetrics_value(name):
    corrections = [{"bias_correction": flag} for flag in (True, False)] if name in ("CramersV", "TschuprowsT") else [{}]
    for options in corrections:
        for data, more in (scores, {}), (with_gaps, {"nan_replace_value": 2}), (with_gaps, {"nan_strategy": "drop"}):
            inputs = data(np.random.default_rng(0), 40)
            assert_close(*(getattr(each, name)(6, **options, **more)(**inputs) for each in (em, torchmetrics)), 1e-5)


@pytest.mark.parametrize("table", [[30, 5, 10, 20], [97, 1, 1, 0]])
def test_yates_correction_stops_at_the_expected_count(table):
    preds, target = np.divmod(np.repeat(np.arange(4), table), 2)
    assert_close(em.CramersV(2)(preds, target), corrected_v(preds, target))


def test_constant_inputs_and_too_few_samples():
    constant, varied = [1, 1, 1], [0, 1, 2]
    assert em.TheilsU(3)(constant, varied) == em.PearsonsContingencyCoefficient(3)(constant, varied) == 0
    assert em.CramersV(3, bias_correction=False)(constant, varied).isnan()
    assert em.TheilsU(3, "drop")([math.nan], [1]).isnan()
    with pytest.warns(UserWarning, match="bias_correction=False"):
        assert alone(em.CramersV(3), {"preds": varied, "target": varied}).isnan()
    assert_close(em.CramersV(3, bias_correction=False)(varied, varied), 1)


def test_a_column_holds_labels_and_nan_among_scores_is_a_missing_label():
    preds, target = labels(np.random.default_rng(0), 30).values()
    assert em.TheilsU(4)(preds[:, None], target[:, None]) == em.TheilsU(4)(preds, target) > 0
    spoilt = torch.eye(4)[preds]
    spoilt[:5, 1] = math.nan
    assert em.TheilsU(4, "drop")(spoilt, target) == em.TheilsU(4)(preds[5:], target[5:])


@pytest.mark.parametrize("preds", [[0, 3], [0, -1], [0, 0.5], [0, math.inf], ["a", "b"], [[[0]], [[1]]]])
def test_what_is_no_class_number_is_refused(preds):
    with pytest.raises(em.InputError, match="`preds` must"):
        em.TheilsU(3).update(preds, [0, 1])


@pytest.mark.parametrize("options", [{"nan_strategy": "zero"}, {"nan_replace_value": None}, {"num_classes": 40_000}])
def test_wrong_arguments(options):
    with pytest.raises(em.InputError, match=next(iter(options))):
        em.CramersV(**{"num_classes": 3, **options})

"""Checks that are read late in an update, or in `compute`. On CUDA, a bad label that was used would end the process."""

import pytest

import exactmetrics as em
from tests.core.test_checks import LABELS, SCORES, TOO_HIGH, OneBehind, every_bad_batch
from tests.devices.helpers import on


@every_bad_batch
def test_update_refuses_in_the_words_of_the_cpu(device, cls, arguments, batch, words):
    messages = []
    for each in device, "cpu":
        metric = cls(*arguments).to(each)
        with pytest.raises(em.InputError, match=words) as refusal:
            metric.update(*on(each, batch))
        assert not metric.update_called
        messages.append(str(refusal.value))
    assert messages[0] == messages[1]


@every_bad_batch
def test_compute_raises_for_deferred_checks(device, cls, arguments, batch, words):
    metric = cls(*arguments, validate_args="deferred").to(device)
    metric.update(*on(device, batch))
    with pytest.raises(em.InputError, match=f"{words}.*of the rows"):
        metric.compute()


def test_forward_gives_no_number_for_a_bad_batch(device):
    metric = em.MulticlassAccuracy(3, validate_args="deferred").to(device)
    assert metric(*on(device, (SCORES, TOO_HIGH))).isnan()
    assert metric(*on(device, (SCORES, LABELS))) == 0.5


class WithConfidence(em.MulticlassAccuracy):
    def contribute(self, preds, target):
        return {**super().contribute(preds, target), "confidence": em.Sum(preds.gather(1, target[:, None]))}


@pytest.mark.parametrize("cls", [OneBehind, WithConfidence])
def test_a_subclass_can_rely_on_the_checks_of_its_base(device, cls):
    with pytest.raises(em.InputError, match="row 1 of this batch holds 3"):
        cls(3).to(device).update(*on(device, (SCORES, TOO_HIGH)))

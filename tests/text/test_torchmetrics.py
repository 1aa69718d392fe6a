"""What programs that were written for TorchMetrics, or for the generated classes, rely on."""

import inspect
import pickle

import numpy as np
import pytest
import torch
import torchmetrics as tm

import exactmetrics as em
from exactmetrics.wrappers._shared.generated import exact_class
from tests.helpers import alone, assert_close, bits, take
from tests.text.reference import PLAIN, corpus

PREDS, TARGET = corpus(0, 12, 1, words=[*PLAIN, "The", "mat."], gaps=[" "], sizes=(6, 12))
PREDS, FLAT = [pred.strip() for pred in PREDS], [each.strip() for (each,) in TARGET]
SEVERAL = [[each, FLAT[0]] for each in FLAT]
CASES = [
    ("WordErrorRate", "word_error_rate", {}, FLAT),
    ("CharErrorRate", "char_error_rate", {}, FLAT),
    ("BLEUScore", "bleu_score", {"n_gram": 2, "smooth": True, "weights": [0.5, 1.0]}, TARGET),
    ("SacreBLEUScore", "sacre_bleu_score", {"tokenize": "intl", "lowercase": True}, TARGET),
    ("CHRFScore", "chrf_score", {"n_char_order": 2}, TARGET),
    ("CHRFScore", "chrf_score", {"n_char_order": 2, "return_sentence_level_score": True}, SEVERAL),
    ("ROUGEScore", "rouge_score", {"rouge_keys": ("rougeL", "rouge2"), "accumulate": "avg"}, SEVERAL),
    ("ROUGEScore", "rouge_score", {"rouge_keys": "rouge1", "use_stemmer": True, "normalizer": str.upper}, SEVERAL),
]
every_case = pytest.mark.parametrize(("name", "function", "options", "target"), CASES, ids=[each[0] for each in CASES])


def as_in_torchmetrics(name, options):
    return getattr(em, name)(**options, **({"eps_smoothing": True} if name == "CHRFScore" else {}))


@every_case
def test_values(name, function, options, target):
    stock = getattr(tm.text, name)(**options)
    assert_close(as_in_torchmetrics(name, options)(PREDS, target), stock(PREDS, target), 1e-6)


def test_whitespace_as_in_torchmetrics():
    preds, target = corpus(1, 30, 1)
    target = [each for (each,) in target]
    assert_close(em.WordErrorRate(split_on="whitespace")(preds, target), tm.text.WordErrorRate()(preds, target), 1e-6)
    assert_close(em.CharErrorRate(strip=False)(preds, target), tm.text.CharErrorRate()(preds, target), 1e-6)


@every_case
def test_functions(name, function, options, target):
    ours, stock = getattr(em.functional.text, function), getattr(tm.functional.text, function)
    assert inspect.signature(ours) == inspect.signature(stock) and pickle.loads(pickle.dumps(ours)) is ours
    assert bits(ours(PREDS, target, **options)) == bits(getattr(em, name)(**options)(PREDS, target))
    assert_close(ours([], [], **options), stock([], [], **options))
    with pytest.raises(em.InputError):
        ours(PREDS, target[:-1], **options)


@every_case
@pytest.mark.parametrize("way", ["plain", "indexed", "weighted"])
def test_a_state_of_the_generated_class_goes_on(name, function, options, target, way):
    rows = {"plain": {}, "indexed": {"index": torch.arange(12)}, "weighted": {"sample_weight": torch.arange(12) % 3}}
    inputs = {"preds": PREDS, "target": target, **rows[way]}
    former, metric = exact_class(getattr(tm.text, name))(**options), as_in_torchmetrics(name, options)
    former.update(**take(inputs, range(7)))
    metric.restore(former.snapshot())
    rest = take(inputs, range(7, 12))
    assert_close(alone(metric, rest), alone(former, rest), 1e-6)
    if way == "indexed" and not metric.lists_samples():
        anew = as_in_torchmetrics(name, options)
        anew.update(**inputs)
        found = em.compare(metric, anew, replicates=2)
        assert all(abs(each.difference) < 1e-6 for each in (found.values() if type(found) is dict else [found]))


def test_stored_chrf_counts_take_the_default_formula_but_stored_sentence_scores_keep_theirs():
    inputs = {"preds": PREDS, "target": TARGET}
    for listed in (False, True):
        options = {"n_char_order": 2, "return_sentence_level_score": listed}
        former, metric = exact_class(tm.text.CHRFScore)(**options), em.CHRFScore(**options)
        former.update(**take(inputs, range(7)))
        metric.restore(former.snapshot())
        expected = alone(em.CHRFScore(**options, eps_smoothing=listed), inputs)
        assert_close(alone(metric, take(inputs, range(7, 12))), expected, 1e-6)
        metric.reset()
        assert bits(alone(metric, inputs)) == bits(alone(em.CHRFScore(**options), inputs))


@pytest.mark.parametrize(
    ("name", "states"),
    [("WordErrorRate", ["errors", "total"]), ("BLEUScore", ["preds_len", "target_len", "numerator", "denominator"])],
)
def test_the_totals_can_be_read(name, states):
    ours, stock = getattr(em, name)(), getattr(tm.text, name)()
    for _ in range(2):
        for state in states:
            np.testing.assert_array_equal(getattr(ours, state), getattr(stock, state))
        for metric in (ours, stock):
            metric.update(PREDS, FLAT if name == "WordErrorRate" else TARGET)


def test_sacre_bleus_tokeniser_can_be_replaced():
    metric = em.SacreBLEUScore(1)
    assert metric.tokenizer("A cat.") == ["A", "cat", "."]
    metric.tokenizer = list
    assert metric("ab", "ac") == 0.5


def test_in_a_collection_and_with_several_rows_for_a_sample():
    members = {"wer": em.WordErrorRate(), "bleu": em.SacreBLEUScore(), "chrf": em.CHRFScore()}
    expected = {name: metric.clone()(PREDS, FLAT) for name, metric in members.items()}
    collection = em.MetricCollection(members)
    collection.update(PREDS, FLAT, index=["a", "b", "c"], owner=torch.arange(12) % 3)
    assert bits(dict(sorted(collection.compute().items()))) == bits(dict(sorted(expected.items())))
    assert em.per_sample(collection)["bleu"][1] == em.SacreBLEUScore()(PREDS[1::3], FLAT[1::3])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CHRFScore", {"return_sentence_level_score": True, "n_char_order": 2}),
        ("ROUGEScore", {"rouge_keys": ("rouge1", "rougeL")}),
    ],
)
def test_the_states_of_chrf_and_rouge_can_be_read(name, options):
    ours, stock = (getattr(package.text, name)(**options) for package in (em, tm))
    for metric in ours, stock:
        metric.update(["the cat sat down", "a dog ran off"], [["the cat lay down"], ["the dog ran off"]])
    for state in stock.metric_state:
        assert_close(getattr(ours, state), getattr(stock, state), 1e-2 if "sentence" in state else 1e-6)

"""The forms that texts may come in, bad input, and long documents."""

import sys
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import exactmetrics as em
from exactmetrics.text import sacre_bleu
from tests.helpers import bits
from tests.text.reference import PLAIN, corpus

OVERLAPS = [em.BLEUScore, em.SacreBLEUScore, em.CHRFScore, em.ROUGEScore]
OF_TEXTS = [em.WordErrorRate, em.CharErrorRate, *OVERLAPS]
PREDS, TARGET = ["the cat sat on a mat", "dogs run on a mat"], ["the cat sat on a rug", "a dog ran on a mat"]


@pytest.mark.parametrize("cls", OF_TEXTS)
def test_any_sequence_of_strings_is_a_batch_and_a_string_is_one_sample(cls):
    expected = bits(cls()(PREDS, TARGET))
    for form in (
        tuple,
        iter,
        np.array,
        pd.Series,
        lambda texts: list(np.array(texts)),
        lambda x: dict.fromkeys(x).keys(),
    ):
        metric = cls()
        metric.update(form(PREDS), form(TARGET), index=[0, 1])
        assert bits(metric.compute()) == expected
    metric = cls()
    metric.update(PREDS[0], TARGET[0], index=[0])
    metric.update(PREDS[1], [TARGET[1]], index=[1])
    assert bits(metric.compute()) == expected


@pytest.mark.parametrize("cls", OVERLAPS)
def test_flat_and_nested_references(cls):
    expected = bits(cls()(PREDS, TARGET))
    for target in ([[each] for each in TARGET], np.array(TARGET)[:, None], [TARGET[0], (None, TARGET[1])]):
        assert bits(cls()(PREDS, target)) == expected
    several = bits(cls()(PREDS[:1], [TARGET[::-1]]))
    assert bits(cls()(PREDS[0], TARGET[::-1])) == bits(cls()(PREDS[:1], TARGET[::-1])) == several
    assert several != bits(cls()(PREDS[0], TARGET[1]))
    with pytest.raises(em.InputError, match=r"zip\(\*target\)"):
        cls().update(PREDS, [TARGET])


@pytest.mark.parametrize("cls", OVERLAPS)
def test_a_square_of_references_that_a_dataloader_has_transposed_gets_a_warning(cls):
    dataset = [
        ("the cat sat on a mat", ["the cat sat on a rug", "a cat was on the mat"]),
        ("it is raining in town", ["it rains in our town", "it is raining here"]),
    ]
    preds, target = torch.utils.data.default_collate(dataset)
    with pytest.warns(UserWarning, match=r"transposed.*zip\(\*target\)"):
        cls().update(preds, target)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cls().update(preds, list(zip(*target, strict=True)))
        cls().update(preds[::-1], list(zip(*target, strict=True)))  # a model that is wrong, and no more


def test_cer_takes_lists_of_phonemes_or_label_ids():
    assert em.CharErrorRate()([["HH", "AH", "L"], []], [("HH", "EH", "L", "OW"), ["AY"]]) == 3 / 5
    labels = torch.tensor([[1, 2, 3], [4, 5, 6]])
    assert em.CharErrorRate()(labels, [[1, 2], labels[1]]) == 1 / 5
    assert em.CharErrorRate()([None, [1]], [None, [1, 2]], sample_weight=[0, 1]) == 1 / 2
    with pytest.raises(em.InputError, match="one string for each sample"):
        em.CharErrorRate().update([["a cat"]], [["a hat"]])


BAD_TEXTS = [
    (PREDS, TARGET[0], "2 rows"),
    (PREDS, [*TARGET, ""], "2 rows"),
    (PREDS, [TARGET[0], None], "row 1"),
    (PREDS, [TARGET[0], []], "row 1"),
    (PREDS, [TARGET[0], [1, 2]], "row 1"),
    ([PREDS[0], float("nan")], TARGET, 'pass ""'),
    ([each.split() for each in PREDS], TARGET, "join words"),
    (torch.ones(2, 3), TARGET, "Decode token ids"),
    (set(PREDS), TARGET, "list of strings"),
    (PREDS, dict.fromkeys(TARGET), "list of strings"),
    (b"ab", TARGET, "list of strings"),
]
BAD_TAGS = [
    (["B-X", "O"], ["B-X", "O"], "single sentence"),
    ("O", "O", "single sentence"),
    ([["O"]], [["O"], ["O"]], "1 rows"),
    ([["O"]], [["O", "O"]], "1 tags"),
    ([[1, 0]], [["B-X", "O"]], "label ids"),
    (torch.ones(1, 2), [["B-X", "O"]], "label ids"),
    ([["O"]], [["PER"]], "`target` must hold tags"),
    ([["U-X"]], [["O"]], "prefix"),
    ([["B-Y"]], [["O"]], "'Y'.*entity_types"),
    ([["S-X"]], [["O"]], "no tag of IOB2"),
]


def assert_refuses(metric, good, bad):
    before = bits(metric(*good))
    for *batch, message in bad:
        with pytest.raises(em.InputError, match=message):
            metric.update(*batch)
    assert bits(metric.compute()) == before


@pytest.mark.parametrize("cls", OF_TEXTS)
def test_bad_texts_are_refused_and_change_nothing(cls):
    assert_refuses(cls(), (PREDS, TARGET), BAD_TEXTS)


def test_bad_tags_are_refused_and_change_nothing():
    assert_refuses(em.SpanF1Score(entity_types=["X"], strict="IOB2"), ([["B-X"]], [["B-X"]]), BAD_TAGS)


@pytest.mark.parametrize("cls", [*OF_TEXTS, em.SpanF1Score])
def test_a_row_of_weight_zero_may_hold_anything(cls):
    pred, true = (["B-X"], ["B-X"]) if cls is em.SpanF1Score else (PREDS[0], TARGET[0])
    assert bits(cls()([None, pred], [np.nan, true], sample_weight=[0, 1])) == bits(cls()([pred], [true]))


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (em.BLEUScore, {"n_gram": 10**9}, "at most 100"),
        (em.BLEUScore, {"weights": [0.5, 0.5]}, "4 numbers"),
        (em.BLEUScore, {"smooth": "exp"}, "smooth_method"),
        (em.BLEUScore, {"smooth": True, "smooth_method": "exp"}, "either"),
        (em.SacreBLEUScore, {"smooth_value": 1}, "not for 'exp'"),
        (em.SacreBLEUScore, {"tokenize": "13"}, "13a"),
        (em.CHRFScore, {"n_char_order": 0}, "from 1 up"),
        (em.ROUGEScore, {"rouge_keys": ("rouge1", "rougeW")}, "rougeW"),
        (em.ROUGEScore, {"tokenizer": "zh"}, "function"),
        (em.SpanF1Score, {"average": "macro"}, "entity_types"),
    ],
)
def test_bad_options(cls, options, message):
    with pytest.raises(em.InputError, match=message):
        cls(**options)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nltk.stem.porter", None)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ModuleNotFoundError, match="`stemmer` extra"):
        em.ROUGEScore(use_stemmer=True)
    with pytest.raises(ModuleNotFoundError, match="sentencepiece"):
        em.SacreBLEUScore(tokenize="flores200")
    assert em.ROUGEScore()("a b\nc", "c\na b")["rougeLsum_fmeasure"] == 1


def test_rouge_warns_where_it_drops_most_letters():
    with pytest.warns(UserWarning, match="normalizer=str.lower"):
        assert em.ROUGEScore()("кот спит", "кот спит")["rouge1_fmeasure"] == 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert em.ROUGEScore(normalizer=str.lower)("Кот спит", "кот спит")["rouge1_fmeasure"] == 1
        assert em.ROUGEScore()("a café — £5", "a café — £5")["rouge1_fmeasure"] == 1


def test_a_tokeniser_must_return_words():
    with pytest.raises(em.InputError, match="`tokenizer` must return a list of strings"):
        em.ROUGEScore(tokenizer=lambda text: [101, 102]).update(PREDS, TARGET)


@pytest.mark.parametrize("cls", OVERLAPS)
def test_a_corpus_at_once_has_the_bits_of_its_batches(cls):
    preds, target = corpus(0, 400, words=PLAIN, sizes=(30, 40))
    batched = cls()
    for start in range(0, 400, 50):
        batched.update(preds[start : start + 50], target[start : start + 50])
    assert bits(cls()(preds, target)) == bits(batched.compute())


@pytest.mark.parametrize("cls", OF_TEXTS)
def test_a_long_document_takes_memory_in_proportion_to_its_length(cls):
    words = [f"w{number}" for number in np.random.default_rng(0).integers(3000, size=10_000)]
    pred, true, metric = " ".join(words[100:]), " ".join(words), cls()
    metric(PREDS, TARGET)  # loads the libraries
    tracemalloc.start()
    value = metric(pred, true)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    score = value["rougeLsum_recall"] if cls is em.ROUGEScore else value if cls.higher_is_better else 1 - value
    assert abs(score - 0.99) < 0.003 and peak < 400 * len(true)


def test_sacrebleu_does_not_remember_documents():
    em.SacreBLEUScore().update("a " * 1000, "b " * 1000)
    tokenizer = sacre_bleu._loaded("13a")
    assert [each.__call__.cache_info().currsize for each in (tokenizer, tokenizer._post_tokenizer)] == [0, 0]


def test_summaries_too_long_to_align_are_refused():
    with pytest.raises(em.InputError, match="Leave rougeLsum out"):
        em.ROUGEScore(rouge_keys="rougeLsum").update("a " * 40_000 + "\nb", "a " * 40_000)

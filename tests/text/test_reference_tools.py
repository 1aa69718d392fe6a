"""Values against jiwer, sacrebleu, rouge-score, conlleval and seqeval, on awkward texts."""

import itertools
import re
from types import SimpleNamespace

import conlleval
import jiwer
import numpy as np
import pytest
import sacrebleu
from seqeval import metrics as seqeval
from seqeval import scheme

import exactmetrics as em
from tests.helpers import assert_close
from tests.text import reference
from tests.text.reference import PLAIN, corpus

pytestmark = pytest.mark.filterwarnings("ignore:ROUGEScore drops")
TYPES = ["LOC", "PER", "WORK-OF-ART"]


def assert_equal_on_corpus_and_parts(make, expected, preds, target):
    """Small parts reach the rules for orders without a match, and for empty texts."""
    for rows in [slice(None), *(slice(start, start + 1 + start % 2) for start in range(len(preds)))]:
        assert_close(make(preds[rows], target[rows]), expected(preds[rows], target[rows]), 1e-12)


def per_sample(metric, preds, target):
    metric.update(preds, target, index=range(len(preds)))
    return em.per_sample(metric)


@pytest.mark.parametrize(("ours", "theirs"), [(em.WordErrorRate(), jiwer.wer), (em.CharErrorRate(), jiwer.cer)])
def test_error_rates_equal_jiwers(ours, theirs):
    preds, target = corpus(0, 100, 1)
    target = [each for (each,) in target]
    assert "" in preds and "" in target
    assert_equal_on_corpus_and_parts(ours, lambda preds, target: float(theirs(target, preds)), preds, target)
    ours.reset()
    expected = [theirs(each, pred) if each.strip() else np.nan for pred, each in zip(preds, target, strict=True)]
    np.testing.assert_array_equal(per_sample(ours, preds, target)["value"], expected)


SMOOTHING = [
    {},
    {"smooth_method": "none"},
    {"smooth_method": "floor"},
    {"smooth_method": "floor", "smooth_value": 0.3, "effective_order": True},
    {"smooth_method": "add-k", "smooth_value": 2},
    {"effective_order": True},
]
TOKENISING = [{"tokenize": name} for name in ("none", "intl", "zh", "char")] + [{"lowercase": True}]


@pytest.mark.parametrize("options", SMOOTHING + TOKENISING, ids=str)
def test_sacre_bleu_equals_sacrebleus(options):
    ours = em.SacreBLEUScore(**options)
    assert_equal_on_corpus_and_parts(ours, lambda *texts: reference.bleu(*texts, **options), *corpus(1))


@pytest.mark.parametrize(("n_gram", "smooth"), [(1, False), (4, False), (4, True), (6, True)])
def test_bleu_is_sacrebleus_without_a_tokeniser(n_gram, smooth):
    options = {"tokenize": "none", "max_ngram_order": n_gram, "smooth_method": "add-k" if smooth else "none"}
    ours = em.BLEUScore(n_gram, smooth)
    assert_equal_on_corpus_and_parts(ours, lambda *texts: reference.bleu(*texts, **options), *corpus(2))


def test_an_order_of_weight_zero_needs_no_match():
    assert em.BLEUScore(weights=[1, 0, 0, 0])("a b", "a c") == em.BLEUScore(1)("a b", "a c") == 0.5


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(em.SacreBLEUScore(), sacrebleu.sentence_bleu), (em.CHRFScore(n_word_order=0), sacrebleu.sentence_chrf)],
)
def test_per_sample_values_are_sacrebleus_sentence_scores(ours, theirs):
    preds, target = corpus(3)
    expected = [theirs(*sample).score / 100 for sample in zip(preds, target, strict=True)]
    np.testing.assert_allclose(per_sample(ours, preds, target)["value"], expected, rtol=1e-12)


@pytest.mark.parametrize("eps_smoothing", [False, True])
@pytest.mark.parametrize(
    ("orders", "options"),
    [((6, 0), {}), ((6, 2), {}), ((3, 1), {"beta": 1, "lowercase": True}), ((6, 2), {"whitespace": True})],
    ids=str,
)
def test_chrf_equals_sacrebleus(orders, options, eps_smoothing):
    options, (preds, target) = {**options, "eps_smoothing": eps_smoothing}, corpus(4)

    def expected(preds, target):
        return reference.chrf(preds, target, char_order=orders[0], word_order=orders[1], **options)

    assert_equal_on_corpus_and_parts(em.CHRFScore(*orders, **options), expected, preds, target)
    listed = em.CHRFScore(*orders, return_sentence_level_score=True, **options)(preds, target)
    sentences = [expected([pred], [references]) for pred, references in zip(preds, target, strict=True)]
    assert listed[0] == expected(preds, target) and listed[1].tolist() == sentences


@pytest.mark.parametrize("use_stemmer", [False, True])
@pytest.mark.parametrize("style", [{}, {"words": PLAIN[:3], "sizes": (10, 40)}], ids=["awkward", "many ties"])
def test_rouge_equals_rouge_scores(style, use_stemmer):
    keys = ("rouge1", "rouge3", "rougeL", "rougeLsum")
    ours, (preds, target) = em.ROUGEScore(use_stemmer, rouge_keys=keys), corpus(5, **style)
    assert_close(ours(preds, target), reference.rouge(preds, target, keys, use_stemmer=use_stemmer), 1e-12)
    ours.reset()
    table = per_sample(ours, preds, target)
    for row in range(len(preds)):
        expected = reference.rouge([preds[row]], [target[row]], keys, use_stemmer=use_stemmer)
        assert {key: table[key][row].item() for key in expected} == expected


def test_rouge_with_functions_of_ones_own():
    preds, target = corpus(6, gaps=[" "])
    ours = em.ROUGEScore(normalizer=str, tokenizer=list, sentence_splitter=re.compile("!").split)
    by_lines = (
        [pred.replace("!", "\n") for pred in preds],
        [[each.replace("!", "\n") for each in row] for row in target],
    )
    tokenizer = SimpleNamespace(tokenize=list)
    expected = reference.rouge(preds, target, ["rouge1", "rouge2", "rougeL"], tokenizer=tokenizer)
    assert_close(ours(preds, target), expected | reference.rouge(*by_lines, ["rougeLsum"], tokenizer=tokenizer), 1e-12)


@pytest.mark.parametrize("prefixes", ["BI", "BIES", "IE"])
def test_span_f1_equals_conllevals(prefixes):
    preds, target = reference.tagged(np.random.default_rng(7), 300, prefixes)
    sentences = (
        [*(f"word {b} {a}" for a, b in zip(*each, strict=True)), ""] for each in zip(preds, target, strict=True)
    )
    expected = conlleval.evaluate(itertools.chain(*sentences))["overall"]["chunks"]["evals"]
    assert_close(em.SpanF1Score()(preds, target), expected["f1"], 1e-12)
    found = em.SpanF1Score(return_precision_recall=True)(preds, target)
    assert_close(found, {"precision": expected["prec"], "recall": expected["rec"], "f1": expected["f1"]}, 1e-12)


@pytest.mark.parametrize("average", ["micro", "macro", "weighted", None])
@pytest.mark.parametrize(("strict", "prefixes"), [(None, "BIES"), ("IOB2", "BI"), ("IOBES", "BIES")])
def test_span_f1_equals_seqevals(average, strict, prefixes):
    preds, target = reference.tagged(np.random.default_rng(8), 200, prefixes)
    options = {"average": average} | ({"mode": "strict", "scheme": getattr(scheme, strict)} if strict else {})
    expected = {
        key: getattr(seqeval, f"{key}_score")(target, preds, **options) for key in ("precision", "recall", "f1")
    }
    ours = em.SpanF1Score(average=average, entity_types=TYPES, strict=strict, return_precision_recall=True)
    assert_close(ours(preds, target), expected, 1e-12)


def test_spans_without_types_and_sentences_without_spans():
    assert em.SpanF1Score()([["B", "I", "O", "B"], ["I"]], [["B", "I", "O", "O"], ["B"]]) == 0.8
    assert em.SpanF1Score()([["O"], []], [["O"], []]) == 0
    assert per_sample(em.SpanF1Score(), [["O"], ["S-X"]], [["O"], ["B-X"]])["value"].nan_to_num(-1).tolist() == [-1, 1]

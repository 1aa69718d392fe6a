from functools import partial

import exactmetrics as em
from tests.catalogue.row import Row
from tests.text import reference
from tests.text.reference import PLAIN


def translations(rng, n, most_references=2):
    """Predictions have 4-grams, so that a sentence's BLEU is that of a corpus of it alone."""
    preds, target = reference.corpus(rng, n, most_references, words=PLAIN, gaps=[" "], sizes=(4, 9))
    return {"preds": [pred.strip() for pred in preds], "target": target}


def transcripts(rng, n):
    inputs = translations(rng, n, 1)
    return {**inputs, "target": [references[0].strip() for references in inputs["target"]]}


def tags(rng, n):
    return dict(zip(["preds", "target"], reference.tagged(rng, n), strict=True))


def error_rate(name, preds, target):
    import jiwer

    return getattr(jiwer, name)(target, preds)


def span_f1(preds, target, average="micro"):
    from seqeval.metrics import f1_score

    return f1_score(target, preds, average=average)


ROWS = [
    Row(em.WordErrorRate, {}, transcripts, partial(error_rate, "wer")),
    Row(em.CharErrorRate, {}, transcripts, partial(error_rate, "cer")),
    Row(em.BLEUScore, {}, partial(translations, most_references=1), partial(reference.bleu, tokenize="none")),
    # TorchMetrics takes other references where two are equally near in length, and has another formula for chrF.
    Row(
        em.SacreBLEUScore,
        {"smooth_method": "none"},
        translations,
        partial(reference.bleu, smooth_method="none"),
        stock=False,
    ),
    Row(em.CHRFScore, {}, translations, partial(reference.chrf, word_order=2), stock=False),
    Row(
        em.ROUGEScore,
        {"rouge_keys": ("rouge2", "rougeL")},
        translations,
        partial(reference.rouge, keys=["rouge2", "rougeL"]),
    ),
    Row(em.SpanF1Score, {}, tags, span_f1, stock=False),
    Row(
        em.SpanF1Score,
        {"average": "macro", "entity_types": ["LOC", "ORG", "PER", "WORK-OF-ART"]},
        tags,
        partial(span_f1, average="macro"),
        stock=False,
    ),
]

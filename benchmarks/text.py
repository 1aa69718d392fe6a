"""The text metrics beside TorchMetrics and the reference tools. All but the reference tools get batches of 32."""

import importlib
from functools import partial

import numpy as np
import torchmetrics

import exactmetrics as em
from benchmarks.measure import Case

BATCH, VOCABULARY = 32, 20_000


def texts(samples, words, references, scale, lines=1):
    """Words by Zipf's law, some with a comma. A fifth of them differ between a prediction and each reference."""
    rng = np.random.default_rng(0)
    vocabulary = ["".join(map(chr, rng.integers(97, 123, rng.integers(2, 9)))) for _ in range(VOCABULARY)]
    vocabulary = np.array([word + "," * (number % 12 == 5) for number, word in enumerate(vocabulary)])

    def drawn(size):
        return (VOCABULARY ** rng.random(size)).astype(int) - 1

    def text(original):
        chosen = vocabulary[np.where(rng.random(len(original)) < 0.1, drawn(len(original)), original)]
        return "\n".join(" ".join(line) for line in np.array_split(chosen, lines))

    def several(original):
        """Shortest first: of two that are equally near in length, TorchMetrics takes the first."""
        return sorted((text(original) for _ in range(references)), key=lambda each: each.count(","))

    originals = [drawn(rng.integers(words // 2, words * 3 // 2)) for _ in range(max(1, int(samples * scale)))]
    return [text(each[1:]) for each in originals], list(map(several if references else text, originals))


def in_batches(package, name, options, preds, target):
    metric = getattr(package.text, name)(**options)
    for start in range(0, len(preds), BATCH):
        metric.update(preds[start : start + BATCH], target[start : start + BATCH])
    value = metric.compute()
    return [float(value[key]) for key in value if "fmeasure" in key] if isinstance(value, dict) else float(value)


def with_jiwer(function, preds, target):
    return getattr(importlib.import_module("jiwer"), function)(target, preds)


def with_sacrebleu(name, options, preds, target):
    metric = getattr(importlib.import_module("sacrebleu"), name)(**options)
    return metric.corpus_score(preds, list(zip(*target, strict=True))).score / 100


def with_rouge_score(preds, target):
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"])
    scores = [scorer.score(*pair).values() for pair in zip(target, preds, strict=True)]
    return np.mean([[score.fmeasure for score in each] for each in scores], 0).tolist()


def without_remembered_texts(side, *inputs):
    """sacrebleu's tokeniser remembers its texts, which would speed up every run but the first."""
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a
    from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp

    for tokenizer in (Tokenizer13a, TokenizerRegexp):
        tokenizer.__call__.cache_clear()
    return side(*inputs)


def beside_both(key, title, name, data, target, tool, with_tool):
    ours = partial(without_remembered_texts, partial(in_batches, em, name, {}))
    stock = {"TorchMetrics": partial(in_batches, torchmetrics, name, {})}
    return {
        key: Case(title, data, ours, stock, target),
        f"{key}_{tool}": Case(title, data, ours, {tool: with_tool}, tolerance=1e-12),
    }


CASES = {
    **beside_both(
        "wer",
        "WER, 5,000 utterances of 20 words",
        "WordErrorRate",
        partial(texts, 5000, 20, 0),
        10,
        "jiwer",
        partial(with_jiwer, "wer"),
    ),
    **beside_both(
        "cer",
        "CER, 1,000 utterances of 20 words",
        "CharErrorRate",
        partial(texts, 1000, 20, 0),
        None,
        "jiwer",
        partial(with_jiwer, "cer"),
    ),
    **beside_both(
        "bleu",
        "BLEU, 3,000 sentences of 25 words",
        "BLEUScore",
        partial(texts, 3000, 25, 1),
        5,
        "sacrebleu",
        partial(with_sacrebleu, "BLEU", {"tokenize": "none"}),
    ),
    **beside_both(
        "sacre_bleu",
        "SacreBLEU, 3,000 sentences with 4 references",
        "SacreBLEUScore",
        partial(texts, 3000, 25, 4),
        5,
        "sacrebleu",
        partial(with_sacrebleu, "BLEU", {}),
    ),
    **beside_both(
        "chrf",
        "chrF++, 300 sentences of 25 words",
        "CHRFScore",
        partial(texts, 300, 25, 1),
        5,
        "sacrebleu",
        partial(with_sacrebleu, "CHRF", {"word_order": 2}),
    ),
    "rouge": Case(  # TorchMetrics' rougeLsum needs a download
        "ROUGE, 1,000 summaries of 60 words in 4 lines",
        partial(texts, 1000, 60, 0, lines=4),
        partial(in_batches, em, "ROUGEScore", {}),
        {"rouge-score": with_rouge_score},
        tolerance=1e-12,
    ),
}

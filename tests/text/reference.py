"""Awkward texts, and the reference tools with our layout of arguments."""

import itertools

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

PLAIN = ["the", "cat", "sat", "on", "a", "mat", "dogs", "running", "quickly"]
AWKWARD = [
    *PLAIN,
    "The",
    "mat.",
    "(a)",
    "!",
    "3.5",
    "1,000-odd",
    "&amp;",
    "&AMP;",
    "it's",
    "café",
    "«né»",
    "猫",
    "🙂",
    "re-",
]
GAPS = [" "] * 12 + ["  ", "\t", "\n", "\n", "\xa0", "\u3000", " \n"]


def text(rng, words=AWKWARD, gaps=GAPS, sizes=(0, 14)):
    """It may be empty, and may have whitespace at either end."""
    size = rng.integers(*sizes)
    pieces = itertools.chain(*zip(rng.choice(gaps, size), rng.choice(words, size), strict=True))
    joined = "".join(pieces) + rng.choice(gaps)
    return joined.strip() if rng.random() < 0.7 else joined


def edited(rng, original, words=AWKWARD):
    kept = (rng.choice(words) if rng.random() < 0.2 else word for word in original.split(" ") if rng.random() < 0.9)
    return " ".join(map(str, kept))


def corpus(seed, size=60, most_references=3, **style):
    """Predictions, and a list of references for each. Most references resemble their prediction."""
    rng, words = np.random.default_rng(seed), style.get("words", AWKWARD)
    preds = [text(rng, **style) for _ in range(size)]

    def reference(pred):
        return edited(rng, pred, words) if rng.random() < 0.8 else text(rng, **style)

    return preds, [[reference(pred) for _ in range(rng.integers(most_references) + 1)] for pred in preds]


def streams(target):
    return list(itertools.zip_longest(*target))


def bleu(preds, target, **options):
    return BLEU(force=True, **options).corpus_score(preds, streams(target)).score / 100


def chrf(preds, target, **options):
    return CHRF(**options).corpus_score(preds, streams(target)).score / 100


def rouge(preds, target, keys=("rouge1", "rouge2", "rougeL", "rougeLsum"), **options):
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(keys, **options)
    scores = [scorer.score_multi(references, pred) for pred, references in zip(preds, target, strict=True)]
    return {
        f"{key}_{name}": np.mean([getattr(each[key], name) for each in scores])
        for key in keys
        for name in ("fmeasure", "precision", "recall")
    }


def tagged(rng, size, prefixes="BIES", types=("PER", "LOC", "WORK-OF-ART")):
    """Tags in any order, so that many spans are ill formed."""
    tags = ["O"] * 4 + [f"{prefix}-{kind}" for prefix in prefixes for kind in types]
    target = [rng.choice(tags, (5 * number + 3) % 12).tolist() for number in range(size)]
    return [[tag if rng.random() < 0.8 else str(rng.choice(tags)) for tag in row] for row in target], target

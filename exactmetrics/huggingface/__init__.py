"""Exact evaluation under Hugging Face's `Trainer`.

| File | Job |
|---|---|
| `trainer` | the public classes |
| `evaluation_loop`, `internals` | one call of `evaluate` or `predict`, and its hooks into the Trainer |
| `batches`, `dealing` | give every rank equally many batches, also of a stream |
| `step`, `metrics`, `losses` | a step's outputs, and how they reach the metrics and the exact loss |
"""

import importlib.util

if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
    raise ImportError(
        "exactmetrics.huggingface needs `transformers` and `accelerate`: install the `transformers` extra."
    )

from .trainer import ExactSeq2SeqTrainer, ExactTrainer, ExactTrainerMixin

__all__ = ["ExactSeq2SeqTrainer", "ExactTrainer", "ExactTrainerMixin"]

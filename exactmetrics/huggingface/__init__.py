"""Exact evaluation under Hugging Face's `Trainer`.

`trainer.py` has the public classes. For each `evaluate` or `predict` they make an `EvaluationLoop`, which takes its
batches from `batches.py` and `dealing.py`, and hands each step's outputs to `metrics.py` and `losses.py`.
"""

import importlib.util

if not all(map(importlib.util.find_spec, ("transformers", "accelerate"))):
    raise ImportError(
        "exactmetrics.huggingface needs `transformers` and `accelerate`: install the `transformers` extra."
    )

from .trainer import ExactSeq2SeqTrainer, ExactTrainer, ExactTrainerMixin

__all__ = ["ExactSeq2SeqTrainer", "ExactTrainer", "ExactTrainerMixin"]

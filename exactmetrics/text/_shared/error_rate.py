"""The base of the word and character error rates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...core import Data, Sum
from ...wrappers._shared.generated_states import Upgraded
from .base import TextMetric


class ErrorRate(TextMetric):
    """The sum of the edit distances over the number of tokens in the references."""

    higher_is_better = False
    _stock_states = ("errors", "total")

    def _tokens(self, text: str) -> Sequence[str]:
        raise NotImplementedError

    def contribute(self, preds: Any, target: Any) -> dict[str, Sum]:
        from rapidfuzz.distance.Levenshtein import distance

        errors, total = [], []
        for pred, reference in zip(map(self._tokens, preds), map(self._tokens, target), strict=True):
            # The hint changes no result. With it, a long text takes time in proportion to its errors.
            errors.append(distance(pred, reference, score_hint=len(reference) // 32))
            total.append(len(reference))
        return {"errors": _sum(errors), "total": _sum(total)}

    def finish(self, data: Data) -> float:
        errors, total = data["errors"].item(), data["total"].item()
        return errors / total if total else data.undefined(float(errors))

    def _from_generated(self, kept: dict[str, Any]) -> Upgraded:
        return {name: Sum(kept[name][:, 0].long()) for name in self._stock_states}, {}


def _sum(counts: list[int]) -> Sum:
    return Sum(torch.from_numpy(np.array(counts, np.int64)))

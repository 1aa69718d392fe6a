"""pass@k, for generated programs, proofs and answers."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from typing_extensions import Unpack

from ..core import Data, ExactMetric, Job, RowKeywords, Sum, Units
from ..core.checks import ValidateArgs, check
from ..core.hints import NUMBERED
from ..core.identity.ids import as_id, id_kind
from ..core.inputs import as_ids, as_tensor, has_rows, same_rows
from ..core.options import whole_number
from ..core.state import columns
from ..core.state.columns import ID, SUBROW, WEIGHT, Column
from ..errors import InputError
from ..kernels.arrays import host


class PassAtK(ExactMetric):
    """The chance that at least one of k generations solves a problem, averaged over the problems.

    From n generations of which c pass, the unbiased estimate is 1 - C(n - c, k) / C(n, k). Problems may differ in n,
    and one with fewer than k is an error. The problem is the unit of weights, slices and intervals.

    Args:
        k: one number, or several for a dict with the keys `"pass@1"`, `"pass@10"` and so on.
        validate_args: check that results are 0 or 1, which waits for the device.
        **kwargs: the keywords of every `ExactMetric`.

    Examples:
        >>> PassAtK(k=2)([[1, 0, 0, 0], [0, 0, 0, 0]])
        tensor(0.2500, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    def __init__(self, k: int | Sequence[int] = 1, *, validate_args: ValidateArgs = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        several = isinstance(k, (list, tuple, range))
        self.k: Any = list(dict.fromkeys(whole_number(each, "k") for each in k)) if several else whole_number(k, "k")  # type: ignore[union-attr]
        if not self.k:
            raise InputError("`k` is empty; expected at least one number, such as [1, 10].")
        self.validate_args = validate_args

    def update(self, passed: Any, problem: Any = None, **rows: Unpack[RowKeywords]) -> None:
        """Adds results.

        Args:
            passed: whether each generation passed. Shape (N, n) has a row for each problem, as has a list of lists or
                tensors of different lengths. Shape (N,) has one for each generation, with `owner=` or `problem`.
            problem: each row's problem, as any kind of id. Its rows may then lie in any batches, on any ranks.
        """
        passed, generated = _as_matrix(passed)
        (passed,) = self._blanked(rows, passed)
        if self.validate_args and passed.dtype != torch.bool:
            bad = (passed != 0) & (passed != 1)
            check(self.validate_args, bad, passed, "`passed` must be 0 or 1", "Compare scores with a threshold.")
        counts = torch.stack([generated, (passed != 0).sum(1)], 1)
        kept: dict[str, Column] = {"counts": counts}
        if problem is not None:
            kept["problem"] = as_ids(problem, len(counts), "problem")
            if len(kept["problem"]) == 1 != len(counts):
                kept["problem"] = columns.take(kept["problem"], np.zeros(len(counts), np.int64))
            same_rows(passed=counts, problem=kept["problem"])
        kind = "none" if problem is None else id_kind(kept["problem"])
        self.accumulate(kept, facts={"kind of problem id": kind}, **rows)

    def update_key(self) -> tuple[Any, ...]:
        return "generations", self.validate_args

    def depends_on_order(self) -> bool:
        return False

    def derive(self, job: Job) -> Units:
        """Adds up each problem's generations. Without `problem`, a problem is a sample."""
        named = job.facts["kind of problem id"] != "none"
        rows = job.ordered("counts", "problem" if named else SUBROW, *[ID] * (job.has_ids and not named))
        if named:
            problems, unit = columns.distinct(rows["problem"])
            names = as_ids(problems, len(problems), "problem") if isinstance(rows["problem"], Tensor) else problems
        else:
            unit = (first := host(rows[SUBROW]) == 0).cumsum() - 1
            names = (
                columns.take(rows[ID], np.flatnonzero(first))
                if ID in rows
                else torch.arange(unit[-1] + 1, device="cpu")
            )
        generated, passes = (np.bincount(unit, side).astype(np.int64) for side in host(rows["counts"]).T)
        counted = (
            np.bincount(unit, host(job.ordered(WEIGHT)[WEIGHT])) > 0 if job.weighted else np.ones(len(passes), bool)
        )
        short = np.flatnonzero((generated < max(self._ks)) & counted)
        if len(short) and not (job.is_batch or job.partial):
            first = as_id(names[short[0]], "problem")
            raise InputError(
                f"pass@{max(self._ks)} needs that many generations for every problem, but {len(short)} of "
                f"{len(generated)} have fewer: problem {first!r} has {generated[short[0]]}. Generate more or lower "
                "`k`; if a problem's generations are rows of their own, pass `problem` or owner=."
            )
        pairs, place = np.unique(np.column_stack([generated, passes]), axis=0, return_inverse=True)
        terms = {}
        for k in self._ks:
            values = torch.from_numpy(np.array([_estimate(n, c, k) for n, c in pairs.tolist()])[place.ravel()])
            terms[f"pass@{k}"] = Sum(values, where=~values.isnan())  # a batch may hold too few of a problem's rows
        return Units(terms, names, {NUMBERED: not (named or job.has_ids)}, members=(range(len(unit)), unit))

    def derive_per_unit(self, job: Job) -> Units:
        return self.derive(job)

    @property
    def _ks(self) -> list[int]:
        return self.k if isinstance(self.k, list) else [self.k]

    def _by_k(self, value: Any) -> Any:
        return (
            {f"pass@{k}": value(f"pass@{k}") for k in self.k} if isinstance(self.k, list) else value(f"pass@{self.k}")
        )

    def finish(self, data: Data) -> Any:
        return self._by_k(data.mean)

    def undefined_value(self) -> Any:
        return self._by_k(lambda name: math.nan)


def _as_matrix(passed: Any) -> tuple[Tensor, Tensor]:
    """The results with shape (N, n), where shorter rows are filled up with failures, and each row's own length."""
    if isinstance(passed, (list, tuple)) and len({len(row) for row in passed if has_rows(row)}) > 1:
        rows = [as_tensor(row, "passed").flatten().cpu().double() for row in passed]
        return pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows], device="cpu")
    matrix = torch.atleast_1d(as_tensor(passed, "passed"))
    width = matrix.shape[1:].numel()
    return matrix.reshape(len(matrix), width), torch.full((len(matrix),), width, device=matrix.device)


@functools.lru_cache(maxsize=4096)
def _estimate(n: int, c: int, k: int) -> float:
    """In integers, rounded once."""
    return math.nan if n < k else float(1 - Fraction(math.comb(n - c, k), math.comb(n, k)))

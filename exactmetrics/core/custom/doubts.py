"""Says why the value of a user's `Metric` may depend on how the samples were split, and how to fix that."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..identity.marks import Mark
from ..identity.placing import USE_TRIM
from ..identity.reconcile import Reconciled
from ..terms import MOST_REDUCED_ELEMENTS
from .changes import call_counters
from .settings import VARIES
from .shares import Share, state_tensor
from .states import holds_metrics, states_of, syncs_by_itself

_UNTRACKED = (
    "its rows came on several ranks without being tracked, so a sampler's padding counts. Loop over em.track(loader, "
    "metric), with presharded=True if each rank has its own data, or add the ExactEvaluation() callback in Lightning. "
    "To pass index= to update, wrap the metric in em.Exact."
)


def may_be_settings(names: list[str]) -> list[str]:
    """The warning for arguments that had their padding cut, although their value never changed between updates."""
    if not names:
        return []
    return [
        f"`{'`, `'.join(names)}` had the same value in every batch, and as many entries as the batch has samples. It "
        f"was cut along with the padding, which is wrong if it is a setting. {USE_TRIM}."
    ]


class Doubts:
    """Collects the reasons why the value may differ from that of one process. All ranks find the same."""

    def __init__(self, metric: Any, shares: list[Share], outcome: Reconciled) -> None:
        self._metric, self._shares, self._outcome = metric, shares, outcome
        self._is_tracked = outcome.summary.mode == "tracked"
        self._sums: list[str] = []  # the reasons that `reduce=True` would remove
        self._others: list[str] = []

    def _found(self, kind: str) -> list[str]:
        return list(dict.fromkeys(name for share in self._shares for name in share.findings[kind]))

    def judge(self, path: str, reduction: str | None, values: list[Any], is_joined: bool, is_unordered: bool) -> None:
        if reduction is None and not is_joined:
            self._others.append(f"`{path}` is a tensor without a dist_reduce_fx")
        elif len(self._shares) == 1:  # this rank has had every sample, as one process would
            return
        elif reduction == "custom":
            self._others.append(f"`{path}` has a dist_reduce_fx of its own")
        elif is_joined:
            if is_unordered and self._is_tracked:
                self._others.append(f"`{path}` cannot be put in sample order, for want of one row or item per sample")
        elif reduction == "mean":
            self._others.append(f"`{path}` is averaged over the ranks")
        elif reduction == "sum" and (path in self._found("fractional") or not _adds_exactly(path, values)):
            self._sums.append(f"`{path}` is a sum of floats")
        elif path in self._found("restarted"):
            self._sums.append(f"forward adds the default of `{path}` once for each batch")
        elif reduction == "sum" and self._counts_batches(path):
            self._others.append(f"`{path}` counts the calls of update")

    def _counts_batches(self, path: str) -> bool:
        updates = sum(share.updates[""] for share in self._shares)
        by_batch = self._is_tracked and updates < self._outcome.summary.covered and not self._found("repeats")
        return by_batch and path in call_counters(type(self._metric))

    def _never_varied(self, name: str) -> bool:
        """Whether this argument had one value in all updates of all ranks."""
        entries = (entry.split(" ", 1) for entry in self._found("arguments"))
        digests = {digest for digest, argument in entries if argument == name}
        return len(digests) == 1 and VARIES not in digests

    def warnings(self) -> list[str]:
        is_untracked = Mark.UNGUARDED in self._outcome.marks
        if self._outcome.summary.mode == "anonymous" and not is_untracked:
            return []  # a training epoch, in which every row counts
        messages = [_UNTRACKED] * is_untracked
        if names := self._found("beside_padding"):
            messages.append(
                f"`{names[0]}` stood for a whole batch that is partly padding, so the padding counts. Pass "
                "trim=True to track() or ExactEvaluation()."
            )
        messages += may_be_settings(list(filter(self._never_varied, self._found("cut_in_doubt"))))
        others = self._others
        if syncs_by_itself(self._metric):
            others.append("it syncs its states in its own way")
        elif len(self._shares) > 1 or self._found("accumulating"):
            settings = [set(share.findings["settings"]) for share in self._shares]
            unlike = {entry.partition(" ")[0] for entry in set.union(*settings) - set.intersection(*settings)}
            names = sorted({*self._found("accumulating"), *unlike})
            others += [f"update changes `{name}`, which is not a state and so is not merged" for name in names]
        if self._found("partly_replica"):
            others.append("some ranks hold both rows of their own and rows that other ranks have too")
        if self._is_tracked or not is_untracked:
            others += [f"`{name}` was changed outside update" for name in self._found("foreign")]
        if reasons := self._sums + others:
            messages.append(
                f"its value may depend on how the samples were split among the ranks: {'; '.join(reasons)}. "
                f"For the same bits on any split, {self._fix()}."
            )
        return messages

    def _fix(self) -> str:
        states = (held.value for held in states_of({"": self._metric}).values())
        is_small = sum(state.numel() for state in states if isinstance(state, Tensor)) <= MOST_REDUCED_ELEMENTS
        can_reduce = is_small and not (self._others or self._found("settings") or holds_metrics(self._metric))
        wrap = f"use em.Exact({type(self._metric).__name__}(...){', reduce=True' if can_reduce else ''})"
        if names := self._found("not_by_row"):
            return f"have update take tensors with a row for each sample in place of `{'`, `'.join(names)}`, and {wrap}"
        return wrap


def _adds_exactly(path: str, values: list[Any]) -> bool:
    """Whether these are whole numbers, small enough for every sum of them to be exact in their dtype."""
    tensors = [state_tensor(path, value).cpu() for value in values]
    if any(tensor.is_complex() for tensor in tensors):
        return False
    if not (floats := [tensor for tensor in tensors if tensor.is_floating_point()]):
        return True
    limit = min(2 / torch.finfo(tensor.dtype).eps for tensor in floats)
    total = functools.reduce(torch.add, (tensor.double().abs() for tensor in tensors))
    return all(bool((tensor == tensor.round()).all()) for tensor in floats) and bool((total < limit).all())

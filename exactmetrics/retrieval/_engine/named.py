"""The bases of the collections that give many metrics by name from one store: `RetrievalMetrics` and its relatives."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MetricCollection

from ..._pickles import by_public_name
from ...core import Coverage, ExactMetric, Units
from ...core.compat.adapter import STATE_KEY
from ...core.evaluation import Derived
from ...core.state.state import State
from ...errors import ExactMetricsError, InputError


class NamedMetric(ExactMetric):
    """One name of a `NamedMetrics`. All share one state, and with equal `derive_key`s one `derive`.

    List the class in `_UNEXPORTED` of `_pickles.py`, since users hold it without naming it.
    """

    measure: str  # the name as the user typed it, and the term of the units that holds this metric's values
    _key: str | None = None  # in the collection's results, if that is not `measure`
    _collection = ""  # the name of the collection's class, once this metric is in one
    _last_units: Units | None = None  # outlives `reset`, as `coverage` does

    def _siblings(self) -> list["NamedMetric"]:
        """The members of this metric's collection, which are reset and restored together."""
        members = self._compute_group.members() if self._collection else []
        return [each for each in members if type(each) is type(self)] or [self]

    def reset(self) -> None:
        """Forgets all rows, for every metric that shares them."""
        for member in self._siblings():
            member._forget()

    def _replace_state(self, state: State) -> None:
        for member in self._siblings():
            ExactMetric._replace_state(member, state)

    def _known_as(self) -> str:
        return super()._known_as().replace(type(self).__name__, self._collection or type(self).__name__, 1)

    def _owner(self) -> tuple[str, dict[str, str]]:
        kind, arguments = super()._owner()
        return kind, {"name" if key == "measure" else key: value for key, value in arguments.items()}  # as stored

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_units": None}

    def _note_derived(self, derived: Derived) -> None:
        super()._note_derived(derived)
        self._set(_last_units=derived.units)

    def _last_result(self, caller: str) -> Units:
        """The units of the last `compute`."""
        if self._last_units is None or not (self._last_units.terms or self._last_units.facts):
            raise ExactMetricsError(f"{caller}() tells of the last compute(): call that first, on every rank.")
        return self._last_units

    def _per_query(self) -> dict[str, Tensor | list[str]]:
        """For metrics whose units are queries: their ids, and the values of each name that has been computed."""
        columns: dict[str, Any] = {"index": copy.deepcopy(self._last_result("per_query").ids)}
        for each in self._siblings():
            if each._last_units is not None and each.measure in each._last_units.terms:
                columns[each._key or each.measure] = torch.tensor(each._last_units.terms[each.measure], device="cpu")
        return columns


class NamedMetrics(MetricCollection):
    """A `MetricCollection` whose members, given by their keys, share one store of rows."""

    def __init__(self, members: Mapping[str, NamedMetric], prefix: str | None, postfix: str | None) -> None:
        super().__init__({}, prefix=prefix, postfix=postfix, compute_groups=False)
        lineage = next(iter(members.values()))._lineage
        for key, member in members.items():
            member._set(_lineage=lineage, _key=key)
            self._modules[key] = member  # `add_module` refuses a dot, as in "tar@0.001"
        self._adopt()

    def _names(self, names: Sequence[str], example: list[str]) -> list[str]:
        """The constructor's `names`, as a list that is not empty."""
        if listed := [names] if isinstance(names, str) else list(names):
            return listed
        raise InputError(f"{type(self).__name__} needs at least one name, such as {example}.")

    def _adopt(self) -> None:
        for member in self._members():
            member._set(_collection=type(self).__name__)
        self._store()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._adopt()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return by_public_name(self, super().__reduce_ex__(protocol))

    def _members(self) -> list[Any]:
        members = list(self.children())
        if not all(isinstance(each, NamedMetric) and each._lineage == members[0]._lineage for each in members):
            raise InputError(
                f"{type(self).__name__} holds only its own names. Put it and others in a MetricCollection."
            )
        return members

    def _store(self) -> Any:
        """The first member, after all have been given the state of the one that was fed most."""
        members = self._members()
        with members[0]._exact_lock:
            fed = max(members, key=lambda member: member.update_count)
            for member in members:
                member._share_state_of(members[0], fed._state)
                member._set(_update_count=fed.update_count)
        return members[0]

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Stores a batch once for all names."""
        self._store().update(*args, **kwargs)
        self._store()

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        with self._store()._exact_lock:
            try:
                return super().forward(*args, **kwargs)
            finally:
                self._store()

    def compute(self) -> dict[str, Any]:
        self._store()
        return super().compute()

    def coverage(self) -> Coverage:
        """Which rows went into the last `compute`."""
        return min(self._members(), key=lambda member: member._last is None).coverage()

    def plot(self, val: Any = None, ax: Any = None, together: bool = False) -> Any:
        last = {name: member._to_plot() for name, member in self.items()} if val is None else val  # type: ignore[operator]
        return super().plot(last, ax, together)

    def snapshot(self) -> dict[str, Any]:
        """The whole job's store; see `ExactMetric.snapshot`."""
        return self._store().snapshot()

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Replaces the store with a snapshot, which may have been taken under other names."""
        self._store().restore(snapshot)

    def merge_state(self, incoming_state: Any) -> None:
        """Takes in the rows of another such collection, as of another rank."""
        mine = isinstance(incoming_state, NamedMetrics)
        self._store().merge_state(incoming_state._store() if mine else incoming_state)

    def persistent(self, mode: bool = True) -> None:
        """Whether `state_dict` holds the store, which it does once."""
        self._members()[0].persistent(mode)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Loads the store from under whichever name it was saved."""
        for key in [key for key in state_dict if key.startswith(prefix) and key.endswith(f".{STATE_KEY}")]:
            self._store()._load_from_state_dict({STATE_KEY: state_dict.pop(key)}, "", *args)
        super()._load_from_state_dict(state_dict, prefix, *args)

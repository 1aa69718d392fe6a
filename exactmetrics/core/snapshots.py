"""Saving, restoring and merging a metric's state. `state/storage.py` has the format."""

from typing import Any

from torch import Tensor

from ..distributed import Peers, connect
from ..errors import InputError
from .compat.adapter import stored_in
from .evaluation import request
from .identity.reconcile import reconcile
from .state import config, storage
from .state.state import State
from .syncing import Syncing


class Snapshots(Syncing):
    """A base of `ExactMetric`."""

    _has_reference = False  # whether some of its rows go to `State.reference`

    def snapshot(self) -> dict[str, Any]:
        """The whole job's state, without copies, for `torch.save`. Collective, and the same on every rank."""
        state = self._state
        with self._peers("snapshot") as peers:
            whole, doubts = self._whole_job(state, peers)
            if self._has_reference:
                reference, more = self._whole_job(state.reference or State(), peers)
                whole, doubts = whole._replace(reference=reference), doubts + more
            stored = storage.dump(whole, *self._owner())
        self._warn(doubts)
        self._warn_of_left_out()
        return storage.wrap(stored)

    def _whole_job(self, state: State, peers: Peers) -> tuple[State, list[str]]:
        """Collective. With the warnings about copies, since those are gone from it and no later compute can tell."""
        outcome = reconcile(state, peers, request(self, peers))
        return storage.whole_job(state, outcome, peers), outcome.warnings if outcome.ledger.mode == "indexed" else []

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Replaces the state with a snapshot, taken at any world size. Every rank restores the same one."""
        self._replace_state(self._load(storage.unwrap(snapshot)))
        self._set(_stock_left_out="")

    def _dump(self, state: State) -> Tensor:
        return storage.dump(state, *self._owner(), holder=connect().rank)

    def _load(self, stored: Any, shared: bool = True) -> State:
        return storage.load(stored, self._check_owner, shared)

    def _check_owner(self, name: str, arguments: dict[str, str]) -> None:
        storage.check_metric(name, arguments, *self._owner())

    def merge_state(self, incoming_state: Any) -> None:
        """Takes in the rows of another metric of this configuration (or its `metric_state`), as of another rank."""
        if isinstance(incoming_state, Snapshots) and incoming_state._owner() == self._owner():
            state = incoming_state._state
        elif (stored := stored_in(incoming_state)) is not None:
            state = self._load(stored, shared=False)
        else:
            exact = isinstance(incoming_state, Snapshots)
            found = config.call(*incoming_state._owner()) if exact else f"a {type(incoming_state).__name__}"
            raise InputError(
                f"{config.call(*self._owner())} can merge only a metric of the same class and arguments, or its "
                f"metric_state, got {found}."
            )
        with self._exact_lock:
            self._replace_state(self._state.merge(state))
            self._set(_stock_left_out=self._stock_left_out or getattr(incoming_state, "_stock_left_out", ""))

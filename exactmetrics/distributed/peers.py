"""Collectives in which an error on one rank is raised on all ranks, so that none is left waiting.

Every step starts by gathering a fixed-size header from every rank. Whichever step the other ranks have reached, they
are therefore waiting for a header, and a rank that fails reports its error in the header that it sends.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from types import TracebackType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..errors import CoverageError, InputError, SyncError
from . import codec
from .transport import Reduction, Transport

T = TypeVar("T")

HEADER_BYTES = 512
_FIELD_BYTES = 32  # topic, step, length of the message, spare; a short message fills the rest
_PARCEL = np.dtype((np.void, 4096))
_RELAYED = {kind.__name__: kind for kind in (InputError, CoverageError)}


class _Step(IntEnum):
    GATHER = 1
    REDUCE = 2
    ROUTE = 3
    DONE = 4
    FAILED = 5


class Peers:
    """The ranks of one collective call, as a context manager: all of them leave it, or all of them raise.

    Args:
        transport: carries the bytes.
        topic: what this rank is doing, in words. Ranks whose topics differ get a `SyncError`.
        confirm: whether to wait, on leaving, until every rank has come through without an error.
    """

    def __init__(self, transport: Transport, topic: str = "", confirm: bool = True) -> None:
        self.transport, self.topic, self.confirm = transport, topic, confirm
        self.rank, self.size = transport.rank, transport.size
        self._code = int.from_bytes(hashlib.sha256(topic.encode()).digest()[:7], "little")
        self._can_report = self.size > 1  # False during a collective, and once all ranks know of a failure

    def __enter__(self) -> "Peers":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if not self._can_report:
            return
        if error is None and self.confirm:
            self._open(_Step.DONE)
        elif isinstance(error, Exception):
            try:
                self._open(_Step.FAILED, (type(error).__name__, str(error)))
            except (SyncError, InputError, CoverageError):
                return  # the others have been told; this rank's own error is the better one to raise

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value` (plain data, see `codec`), in rank order."""
        if self.size == 1:
            return [value]
        return [codec.decode(message) for message in self._open(_Step.GATHER, value)]

    def decide(self, value: Any, rule: Callable[[list[Any]], T]) -> T:
        """`rule(gather(value))`, for a pure `rule` that all ranks share. Do not write to the result."""
        if self.size == 1:
            return rule([value])
        messages = self._open(_Step.GATHER, value)
        return self.transport.alike(lambda: rule([codec.decode(message) for message in messages]))

    def reduce(self, values: np.ndarray, reduction: Reduction = "sum", announced: bool = False) -> np.ndarray:
        """The sum or maximum over ranks of an int64 array. Integer sums do not depend on the order.

        Pass `announced` to skip the header, directly after a `gather` in which the ranks agreed on the array's shape.
        """
        if self.size == 1:
            return values
        flat = torch.from_numpy(np.array(values, dtype=np.int64).reshape(-1))
        if not announced:
            self._agree(_Step.REDUCE, list(values.shape))
        if not len(flat):
            return values
        return self._run(self.transport.all_reduce, flat, reduction).cpu().numpy().reshape(values.shape)

    def route(self, rows: np.ndarray, destinations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sends each entry of a 1-D array to a rank. Returns the entries received and their senders.

        They arrive in rank order and, from one sender, in the order in which it held them.
        """
        if self.size == 1:
            return rows, destinations
        send = np.bincount(destinations, minlength=self.size)
        order = np.argsort(destinations.astype(np.min_scalar_type(self.size)), kind="stable")
        raw = torch.from_numpy(rows[order].view(np.uint8).reshape(len(rows), rows.itemsize))
        self._agree(_Step.ROUTE, rows.itemsize)
        ones = [1] * self.size
        receive = self._run(self.transport.all_to_all, torch.from_numpy(send), ones, ones).tolist()
        received = self._run(self.transport.all_to_all, raw, send.tolist(), receive).cpu().numpy()
        return received.reshape(-1).view(rows.dtype), np.repeat(np.arange(self.size), receive)

    def on_first_rank(self, value: Any) -> list[Any]:
        """Every rank's `value` on rank 0. The others get an empty list, and so need no memory."""
        return list(self.send({0: value}).values())

    def send(self, values: dict[int, Any]) -> dict[int, Any]:
        """Sends plain data to the ranks that are its keys. Returns what this rank was sent, by sender, in order."""
        packed = {rank: codec.encode(value) for rank, value in values.items() if rank != self.rank}
        parcels = [np.pad(each, (0, -len(each) % _PARCEL.itemsize)).view(_PARCEL) for each in packed.values()]
        destinations = np.repeat(np.array(list(packed), np.int64), [len(each) for each in parcels])
        received, senders = self.route(np.concatenate([np.empty(0, _PARCEL), *parcels]), destinations)
        messages = np.split(received, np.searchsorted(senders, range(1, self.size)))
        return {
            rank: values[rank] if rank == self.rank else codec.decode(message.view(np.uint8))
            for rank, message in enumerate(messages)
            if len(message) or (rank == self.rank and rank in values)
        }

    def from_first_rank(self, value: Any) -> Any:
        """Rank 0's `value`, so that even ranks with different processors agree in every bit."""
        return self.gather(None if self.rank else value)[0]

    @contextmanager
    def uneven_work(self) -> Iterator[None]:
        """Encloses long work of some ranks. The rest wait in a roll call, where `timeout=` may exceed the group's."""
        try:
            yield
        except Exception:
            self._run(self.transport.roll_call)
            raise
        self._run(self.transport.roll_call)

    def gather_bytes(self, raw: Tensor, sizes: list[int], same_device_type: bool = False) -> list[Tensor]:
        """Every rank's row of bytes, directly after a `gather` in which the ranks exchanged their `sizes`.

        With `same_device_type`, known to hold on all ranks, the bytes need not pass through the host.
        """
        transport = self.transport.near(raw.device) if same_device_type else self.transport
        width = codec.aligned(max(sizes))
        if width * self.size > 2 * sum(sizes) + 2**20:  # padding to one size would cost more than the content
            rows = [raw if rank == self.rank else raw.new_empty(size) for rank, size in enumerate(sizes)]
            return [self._run(transport.broadcast, row, rank) if len(row) else row for rank, row in enumerate(rows)]
        if not width:
            return [raw] * self.size
        padded = raw if len(raw) == width else torch.nn.functional.pad(raw, (0, width - len(raw)))
        gathered = self._run(transport.all_gather, padded)
        return [row[:size] for row, size in zip(gathered, sizes, strict=True)]

    def _agree(self, step: _Step, form: Any) -> None:
        messages = self._open(step, form)
        if self.transport.alike(lambda: len({message.tobytes() for message in messages})) > 1:
            raise SyncError(f"The ranks hold statistics of different shapes in {self.topic}.")

    def _open(self, step: _Step, value: Any = None) -> Any:
        """Starts a step and returns every rank's message. If one failed or is in another step, all ranks raise."""
        fields, messages = self._exchange(step, value)
        topics, steps = fields[:, 0], fields[:, 1]
        if (steps == _Step.FAILED).any():
            self._can_report = False
            rank = int(np.argmax(steps == _Step.FAILED))
            kind, text = codec.decode(messages[rank])
            raise _RELAYED.get(kind, SyncError)(f"Rank {rank} failed with {kind}: {text}")
        if (differs := (topics != topics[0]) | (steps != steps[0])).any():
            rank = int(np.argmax(differs))
            _, names = self._exchange(step, self.topic)
            self._can_report = False
            raise SyncError(
                f"The ranks disagree: rank 0 is in {codec.decode(names[0])}, but rank {rank} is in "
                f"{codec.decode(names[rank])}. Every rank must build the same metrics with the same arguments, "
                "and compute them in the same order."
            )
        return messages

    def _exchange(self, step: _Step, value: Any) -> tuple[np.ndarray, Any]:
        message = codec.encode(value)
        room = HEADER_BYTES - _FIELD_BYTES
        header = np.zeros(HEADER_BYTES, np.uint8)
        header[:_FIELD_BYTES].view(np.int64)[:3] = self._code, step, len(message)
        if len(message) <= room:
            header[_FIELD_BYTES : _FIELD_BYTES + len(message)] = message
        headers = self._run(self.transport.all_gather, torch.from_numpy(header)).cpu().numpy()
        fields = headers[:, :_FIELD_BYTES].view(np.int64)
        if fields[:, 2].max() <= room:
            return fields, headers[:, _FIELD_BYTES:]
        rows = self.gather_bytes(torch.from_numpy(message), fields[:, 2].tolist())
        return fields, [row.cpu().numpy() for row in rows]

    def _run(self, collective: Callable[..., T], *args: Any) -> T:
        can_report, self._can_report = self._can_report, False  # if it raises, no header can be sent any more
        result = collective(*args)
        self._can_report = can_report
        return result

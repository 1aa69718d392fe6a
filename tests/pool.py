"""One pool of long-lived processes. Each job gets a fresh gloo group on loopback, and a deadline."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from datetime import timedelta

import cloudpickle
import torch
import torch.distributed as dist

import exactmetrics as em
from tests.devices import standin

DIED = "died"


class Pool:
    def __init__(self, standin_kind=None):
        self.standin_kind = standin_kind
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["tests.pool", "pytest", "torch._dynamo"])  # DDP imports the last
        self.workers = {}

    def run(self, ranks, fn, *args, timeout=120, may_die=(), backend="gloo", store="file"):
        """Returns `fn(rank, *args)` of each rank. A rank in `may_die` that exits gives DIED."""
        with _store(store) as address:
            job = cloudpickle.dumps((fn, args, ranks, address, backend, timeout))
            try:
                for rank in range(ranks):
                    self._pipe(rank).send_bytes(job)
                deadline = time.monotonic() + timeout
                outcomes = [self._receive(rank, deadline, may_die) for rank in range(ranks)]
            except BaseException:
                self.close()
                raise
        failures = [f"rank {rank}:\n{value}" for rank, (ok, value) in enumerate(outcomes) if not ok]
        assert not failures, "\n".join(failures)
        return [value for _, value in outcomes]

    def _pipe(self, rank):
        if rank not in self.workers:
            ours, theirs = self.context.Pipe()
            process = self.context.Process(target=_serve, args=(rank, theirs, self.standin_kind))
            process.start()
            theirs.close()
            self.workers[rank] = process, ours
        return self.workers[rank][1]

    def _receive(self, rank, deadline, may_die):
        pipe = self._pipe(rank)
        assert pipe.poll(max(0, deadline - time.monotonic())), f"rank {rank} hangs"
        try:
            return cloudpickle.loads(pipe.recv_bytes())
        except (EOFError, ConnectionResetError):
            self.workers.pop(rank)[0].join()
            return rank in may_die, DIED

    def close(self):
        while self.workers:
            process, _ = self.workers.popitem()[1]
            process.kill()
            process.join()


@contextmanager
def _store(kind):
    """The path for a FileStore, or the port of a TCPStore that this process serves, as torchrun's agent does."""
    if kind == "file":
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/store"
        return
    server = tcp_store()
    yield server.port


def tcp_store():
    """A store served by this process, on loopback only if torch allows."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    try:
        return dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
    except NotImplementedError:  # older torch opens its own socket
        return dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)


def _serve(rank, pipe, standin_kind):
    if standin_kind:
        standin.install(standin_kind)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a script on Linux
    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        environment = dict(os.environ)
        try:
            outcome = cloudpickle.dumps((True, _work(rank, standin_kind, *cloudpickle.loads(job))))
        except BaseException:
            outcome = cloudpickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(outcome)
        os.environ.clear()
        os.environ.update(environment)


def _work(rank, standin_kind, fn, args, ranks, store, backend, timeout):
    # The group of the last job is taken down only now, when no rank can still be using it.
    if dist.is_initialized():
        dist.destroy_process_group()
    if (accelerate := sys.modules.get("accelerate.state")) is not None:  # it keeps the last job's ranks in a singleton
        accelerate.AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    if "nccl" in backend:
        torch.cuda.set_device(rank)
    where = (
        {"store": dist.TCPStore("127.0.0.1", store)} if isinstance(store, int) else {"init_method": f"file://{store}"}
    )
    pretends = standin_kind and "nccl" in backend
    limit = timedelta(seconds=timeout)
    dist.init_process_group("gloo" if pretends else backend, timeout=limit, world_size=ranks, rank=rank, **where)
    with standin.pretend_nccl(backend) if pretends else nullcontext(), warnings.catch_warnings():
        warnings.simplefilter("error", em.InexactWarning)
        return fn(rank, *args)

"""Communication through torch.distributed: gloo on a CPU, NCCL on GPUs."""

from __future__ import annotations

import atexit
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from polyshard.backends.cpu.backend import recordable
from polyshard.core.backend import Backend, Tensor
from polyshard.core.group import Group
from polyshard.core.job import Job, environment

# The forms that take one tensor and so make no copies. Later versions of torch renamed them.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def join(backend: Backend) -> None:
    """Join the job through torch.distributed, unless the user's program already has."""
    job = backend.job
    if job.size == 1 or dist.is_initialized():
        return
    job.choose_interfaces()
    options = {"rank": job.rank, "world_size": job.size, "timeout": _timeout(job)}
    has_own_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if has_own_store:
        job.check_port(job.port)
    if job.is_on_loopback and has_own_store:
        # Left to itself, the store listens on every interface.
        host = job.meeting_host
        server = socket.create_server((host, job.port)).detach() if job.rank == 0 else None
        options["store"] = dist.TCPStore(
            host, job.port, job.size, job.rank == 0, _timeout(job), master_listen_fd=server
        )
    with environment(**job.variables()), _greetings_to_stderr():
        dist.init_process_group(_engine(backend), **options)
    atexit.register(_leave)


class TorchGroup(Group):
    def __init__(self, backend: Backend, ranks: Sequence[int]) -> None:
        super().__init__(backend, ranks)
        job = backend.job
        # Where the user's program has joined the job, nothing has chosen gloo's interface yet.
        variables = job.gloo_variables() if job.is_surely_on_one_host else {}
        with environment(**variables), _greetings_to_stderr():
            self.handle = dist.new_group(list(ranks), _timeout(job), _engine(backend))
        if not backend.uses_nccl:
            atexit.register(self._close)

    def _close(self) -> None:
        """End gloo's threads. One that frees a tensor while Python shuts down aborts the rank."""
        if hasattr(sys, "last_value"):  # as in `_leave`
            return
        with suppress(ValueError):  # the user's program may have destroyed it already
            if dist.is_initialized():
                dist.destroy_process_group(self.handle)
        del self.handle

    def begin_all_reduce(self, x: Tensor) -> Callable[[], Tensor]:
        x = x.detach().contiguous()
        return partial(_wait_for, dist.all_reduce(x, group=self.handle, async_op=True), x)

    def begin_reduce_scatter(self, x: Tensor) -> Callable[[], Tensor]:
        if not self.backend.uses_nccl:  # gloo's own is an all-reduce too, with one more copy
            return super().begin_reduce_scatter(x)
        mine, whole = x.new_empty(x.shape[1:]), x.detach().contiguous().view(-1)
        work = _reduce_scatter(mine.view(-1), whole, group=self.handle, async_op=True)
        return partial(_wait_for, work, mine)

    def begin_all_gather(self, x: Tensor, into: Tensor) -> Callable[[], object]:
        mine = x.detach().contiguous().view(-1)
        work = _all_gather(into.data.view(-1), mine, group=self.handle, async_op=True)
        return partial(_wait_for, work, mine)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.backend.eager(self._all_reduce)(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self.backend.eager(self._all_gather)(x)

    @recordable
    def _all_reduce(self, x: Tensor) -> Tensor:
        x = x.detach().contiguous()
        dist.all_reduce(x, group=self.handle)
        return x

    @recordable
    def _all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty([self.size, *x.shape])
        _all_gather(gathered.view(-1), x.detach().contiguous().view(-1), group=self.handle)
        return gathered

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        rows = x.new_empty([sum(received), x.shape[1]])
        x = x.detach().contiguous()
        dist.all_to_all_single(rows, x, list(received), list(sent), group=self.handle)
        return rows

    def broadcast(self, x: Tensor, root: int) -> Tensor:
        x = x.detach().contiguous()
        dist.broadcast(x, self.ranks[root], group=self.handle)
        return x

    def begin_send(self, x: Tensor, peer: int) -> Callable[[], object]:
        x = x.detach().contiguous()
        return partial(_wait_for, dist.isend(x, self.ranks[peer], group=self.handle), x)

    def begin_recv(self, shape: Sequence[int], like: Tensor, peer: int) -> Callable[[], Tensor]:
        x = like.new_empty(list(shape))
        return partial(_wait_for, dist.irecv(x, self.ranks[peer], group=self.handle), x)

    def send(self, x: Tensor, peer: int) -> None:
        self.begin_send(x, peer)()

    def recv(self, shape: Sequence[int], like: Tensor, peer: int) -> Tensor:
        return self.begin_recv(shape, like, peer)()


@contextmanager
def _greetings_to_stderr() -> Iterator[None]:
    """Send stdout to stderr, since before torch 2.11 gloo announces groups where results go."""
    with ExitStack() as stack:
        if torch.__version__ < "2.11":  # which compares as a version
            original = os.dup(1)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, 1)
            os.dup2(2, 1)
        yield


def _wait_for(work: Any, result: Tensor) -> Tensor:
    work.wait()
    return result


def _timeout(job: Job) -> timedelta:
    return timedelta(seconds=job.group_timeout)


def _engine(backend: Backend) -> str:
    return "nccl" if backend.uses_nccl else "gloo"


def _leave() -> None:
    # After an uncaught error the peers may be in a collective, and this would wait for them.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()

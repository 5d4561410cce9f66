"""Communication through torch.distributed: gloo on a CPU, NCCL on GPUs."""

from __future__ import annotations

import atexit
import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from polyshard.core.backend import Backend, Tensor
from polyshard.core.group import Group
from polyshard.core.job import Job, environment


def join(backend: Backend) -> None:
    job = backend.job
    if job.size == 1 or dist.is_initialized():
        return
    job.choose_gloo_interface()
    options = {"rank": job.rank, "world_size": job.size, "timeout": _timeout(job)}
    if job.is_on_loopback and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # Left to itself, the store listens on every interface.
        server = socket.create_server((job.host, job.port)).detach() if job.rank == 0 else None
        options["store"] = dist.TCPStore(
            job.host, job.port, job.size, job.rank == 0, _timeout(job), master_listen_fd=server
        )
    with environment(**job.variables()):
        dist.init_process_group(_engine(backend), **options)
    atexit.register(_leave)


class TorchGroup(Group):
    def __init__(self, backend: Backend, ranks: Sequence[int]) -> None:
        super().__init__(backend, ranks)
        self.handle = dist.new_group(list(ranks), _timeout(backend.job), _engine(backend))

    def begin_all_reduce(self, x: Tensor) -> Callable[[], Tensor]:
        x = x.detach().contiguous()
        return partial(_after, dist.all_reduce(x, group=self.handle, async_op=True), x)

    def begin_reduce_scatter(self, x: Tensor) -> Callable[[], Tensor]:
        if not self.backend.on_gpu:  # where its own is this too, with one more copy
            return super().begin_reduce_scatter(x)
        mine, parts = x.new_empty(x.shape[1:]), list(x.detach().contiguous())
        return partial(
            _after, dist.reduce_scatter(mine, parts, group=self.handle, async_op=True), mine
        )

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.backend.uncompiled(self._all_reduce)(x)

    def all_gather(self, x: Tensor) -> Tensor:
        return self.backend.uncompiled(self._all_gather)(x)

    def _all_reduce(self, x: Tensor) -> Tensor:
        x = x.detach().contiguous()
        dist.all_reduce(x, group=self.handle)
        return x

    def _all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty([self.size, *x.shape])
        dist.all_gather(list(gathered), x.detach().contiguous(), group=self.handle)
        return gathered

    def broadcast(self, x: Tensor, root: int) -> Tensor:
        x = x.detach().contiguous()
        dist.broadcast(x, self.ranks[root], group=self.handle)
        return x

    def send(self, x: Tensor, peer: int) -> None:
        dist.send(x.detach().contiguous(), self.ranks[peer], group=self.handle)

    def recv(self, shape: Sequence[int], like: Tensor, peer: int) -> Tensor:
        x = like.new_empty(list(shape))
        dist.recv(x, self.ranks[peer], group=self.handle)
        return x


def _after(work: Any, result: Tensor) -> Tensor:
    work.wait()
    return result


def _timeout(job: Job) -> timedelta:
    return timedelta(seconds=job.timeout + 60)  # a trainer's own, clearer error comes first


def _engine(backend: Backend) -> str:
    return "nccl" if backend.on_gpu else "gloo"


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

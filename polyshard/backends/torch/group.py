"""Communication through torch.distributed: gloo on a CPU, NCCL on GPUs."""

from __future__ import annotations

import atexit
from collections.abc import Sequence

import torch
import torch.distributed as dist

from polyshard.core.backend import Backend, Tensor
from polyshard.core.group import Group


def join(backend: Backend) -> None:
    if backend.job.size > 1 and not dist.is_initialized():
        dist.init_process_group(_engine(backend))
        atexit.register(_leave)


class TorchGroup(Group):
    def __init__(self, backend: Backend, ranks: Sequence[int]) -> None:
        super().__init__(backend, ranks)
        self.handle = dist.new_group(list(ranks), backend=_engine(backend))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.detach().contiguous()
        dist.all_reduce(x, group=self.handle)
        return x

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def all_gather(self, x: Tensor) -> Tensor:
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


def _engine(backend: Backend) -> str:
    return "nccl" if backend.on_gpu else "gloo"


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

"""Communication through OneFlow's runtime, on local tensors.

Its global tensors cannot serve: every rank of the job would have to call for every group.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

import oneflow as flow

from polyshard.backends.cpu.backend import recordable
from polyshard.core.backend import Backend, Tensor
from polyshard.core.group import Group


def join(backend: Backend) -> None:
    """Let a failed rank exit without waiting for the others. The import has joined the job."""
    if backend.job.size == 1:
        return
    show = sys.excepthook

    def show_and_leave(*error: Any) -> None:
        show(*error)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an orderly exit waits for the other ranks, which wait for this one

    sys.excepthook = show_and_leave


def host_count() -> int:
    """Return the number of hosts that the ranks joined from."""
    return int(flow.env.get_node_size())


def detach(x: Tensor) -> Tensor:
    """Detach `x`, as a copy if it starts partway into its storage.

    A detached view forgets its offset, and views of it silently read the wrong values.
    """
    return (x.clone() if x.storage_offset() else x).detach()


class OneFlowGroup(Group):
    def __init__(self, backend: Backend, ranks: Sequence[int]) -> None:
        super().__init__(backend, ranks)
        # An op keeps the first group that it meets, and silently sums over that one ever after.
        self.op = flow.stateful_op("eager_ccl_all_reduce").Input("in").Output("out").Build()
        tag = "cuda" if backend.uses_nccl else "cpu"
        per_host = backend.job.local_size
        visible = len(backend.gpus()) if backend.uses_nccl else per_host  # perhaps only its own GPU
        members = "".join(f' device_name: "@{rank}:{rank % per_host % visible}"' for rank in ranks)
        self.placement = f'device_tag: "{tag}"{members}'

    @recordable
    def all_reduce(self, x: Tensor) -> Tensor:
        total = flow._C.dispatch_eager_ccl_all_reduce(
            self.op, self._sendable(x), parallel_conf=self.placement
        )
        return self.backend.cast(total, x)

    def send(self, x: Tensor, peer: int) -> None:
        flow._C.send(self._sendable(x), self.ranks[peer], send_meta=False)

    def recv(self, shape: Sequence[int], like: Tensor, peer: int) -> Tensor:
        dtype = self._sendable(like.new_zeros(1)).dtype
        x = flow._C.recv(self.ranks[peer], shape=tuple(shape), dtype=dtype, device=like.device)
        return self.backend.cast(x, like)

    def _sendable(self, x: Tensor) -> Tensor:
        """Return `x` contiguous and detached, and widened unless it goes through NCCL.

        Between CPUs, a 16-bit tensor aborts the process.
        """
        return detach((x if self.backend.uses_nccl else self.backend.widen(x)).contiguous())

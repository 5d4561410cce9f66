"""Dividing rows among OneFlow's worker threads, since each of its CPU kernels uses only one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import oneflow as flow

from polyshard.core.backend import Backend, Tensor
from polyshard.core.parallel.sharding import divide

MOST_THREADS = 16
LEAST_WORK = 1 << 23  # multiply-adds for each thread; with less, handing it over costs more
EXP_WORK = 256  # the cost of an exponential, in multiply-adds


def by_rows(threads: int, work: int, function: Callable[..., Tensor], *xs: Tensor) -> Tensor:
    """Return `function(*xs)`, computed on several threads if its `work` is worth that.

    Each row of the result must depend only on the same row of every `x`.
    """
    # Two parts for each core, since the scheduler's thread spins and takes as much time as any.
    count = min(2 * threads, MOST_THREADS, xs[0].shape[0], work // LEAST_WORK)
    if min(threads, count) < 2 or xs[0].is_cuda or flow.is_grad_enabled():
        return function(*xs)
    parts = []
    for number, rows in enumerate(divide(xs[0].shape[0], count)):
        with flow.asyncs.thread(_thread(number)) if number else nullcontext():
            parts.append(function(*(x[rows.start : rows.stop] for x in xs)))
    return flow.cat(parts, 0)


@functools.cache
def _thread(number: int) -> Any:
    return flow.asyncs.Thread()


@dataclass(frozen=True)
class Linear:
    """A linear layer with a threaded backward pass. Autograd's own would use one thread."""

    ops: Backend

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return self.ops.matmul(x, weight, tb=True), (x, weight)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return self.ops.matmul(grad, weight), self.ops.matmul(grad, x, ta=True)


@dataclass(frozen=True)
class SwiGLU:
    """SwiGLU that keeps the sigmoid, which costs as much as twenty multiplications."""

    threads: int

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        gate, up = (half.contiguous() for half in x.chunk(2, -1))
        sigmoid = by_rows(self.threads, gate.numel() * EXP_WORK, flow.sigmoid, gate)
        silu = gate * sigmoid
        return silu * up, (sigmoid, silu, up)

    def backward(self, grad: Tensor, sigmoid: Tensor, silu: Tensor, up: Tensor) -> Sequence[Tensor]:
        return (flow.cat([grad * up * (sigmoid + silu - silu * sigmoid), grad * silu], -1),)

"""Gradients across ranks: summed over replicas and tied copies, and measured as one vector."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from polyshard.core import buckets
from polyshard.core.backend import Backend, Tensor
from polyshard.core.group import Group
from polyshard.core.mesh import Mesh
from polyshard.core.module import Parameter


@contextmanager
def reducing(mesh: Mesh, parameters: Sequence[Parameter]) -> Iterator[None]:
    """Around backward passes: gives every copy of a parameter the sum of all copies' gradients."""
    ops = mesh.backend
    for p in parameters:  # what was reduced earlier must enter the sum once
        if mesh.dp.rank > 0 or not p.on_first_stage:
            ops.set_grad(p.tensor, None)
    yield
    # Replicas first: all of them then add the same numbers in the second step, which keeps the
    # tied copies identical to the bit.
    _sum_over(mesh.dp, [p for p in parameters if ops.requires_grad(p.tensor)])
    for p in sorted((p for p in parameters if p.stages), key=lambda p: p.name):
        holders = mesh.group("pp", p.stages)
        frozen = ops.tensor(np.array([not ops.requires_grad(p.tensor)], np.float32))
        if ops.numpy(holders.all_reduce(frozen)).item():  # under either name, as on one stage
            ops.set_grad(p.tensor, None)
        else:
            _sum_over(holders, [p])


def norm(mesh: Mesh, grads: Iterable[Parameter], over_replicas: bool = False) -> float:
    """The 2-norm of the whole model's reduced gradient, each value counted once."""
    ops = mesh.backend
    squares = [ops.tensor(np.zeros(1, np.float32))]

    def add(block: Tensor, weight: float) -> None:
        squares.append(ops.cast(ops.sum_squares(ops.widen(block)), squares[0]) * weight)

    for grad in (grad for grad in grads if grad.on_first_stage):
        pieces = grad.pieces
        if all(piece.first for piece in pieces):
            add(grad.tensor, 1)
        else:
            for piece in pieces:  # a copy adds nothing, unless it has overflowed
                add(grad.tensor[piece.local], float(piece.first))
    total = mesh.pp.all_reduce(mesh.tp.all_reduce(ops.sum(ops.concat(squares, 0), 0)))
    return math.sqrt(ops.numpy(mesh.dp.all_reduce(total) if over_replicas else total).item())


def clipping(norm: float, max_norm: float) -> float:
    """The factor that brings a gradient of `norm` within `max_norm`."""
    return min(1.0, max_norm / (norm + 1e-6))


def or_zeros(ops: Backend, x: Tensor) -> Tensor:
    grad = ops.grad(x)
    return ops.zeros(x.shape, x) if grad is None else grad


def _sum_over(group: Group, parameters: Sequence[Parameter]) -> None:
    if group.size == 1 or not parameters:
        return
    ops = group.backend
    with ops.no_grad():
        # A parameter that no rank has used keeps no gradient, or weight decay would move it.
        mine = np.array([ops.grad(p.tensor) is not None for p in parameters], np.float32)
        used = ops.numpy(group.all_reduce(ops.tensor(mine)))
        for bucket in buckets.fill(itertools.compress(parameters, used), lambda p: p.size):
            sums = buckets.begin_sum(group, [or_zeros(ops, p.tensor) for p in bucket])()
            for p, grad in zip(bucket, sums, strict=True):
                ops.set_grad(p.tensor, grad)

"""Gradients across ranks: summed over replicas and tied copies, and measured as one vector."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from polyshard.core.backend import Backend, Tensor
from polyshard.core.group import Group
from polyshard.core.mesh import Mesh
from polyshard.core.module import Parameter

BUCKET = 1 << 23  # values in one collective: 32 MiB of fp32


def reduce(mesh: Mesh, parameters: Sequence[Parameter]) -> None:
    """Give every copy of a parameter the sum of all copies' gradients."""
    ops = mesh.backend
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


def keep_once(mesh: Mesh, parameters: Sequence[Parameter]) -> None:
    """Drop all but one copy of gradients already reduced, so that more can be added to them."""
    for p in parameters:
        if mesh.dp.rank > 0 or not _on_first_stage(mesh, p):
            mesh.backend.set_grad(p.tensor, None)


def norm(mesh: Mesh, parameters: Sequence[Parameter]) -> float:
    """The 2-norm of the whole model's reduced gradient, each value counted once."""
    ops = mesh.backend
    squares = [ops.tensor(np.zeros(1, np.float32))]
    for p in parameters:
        grad = ops.grad(p.tensor)
        if grad is not None and _on_first_stage(mesh, p):
            counted = [piece for piece in p.pieces if piece.first]
            whole = len(counted) == len(p.pieces)
            for block in [grad] if whole else [grad[piece.local] for piece in counted]:
                squares.append(ops.cast(ops.sum_squares(ops.widen(block)), squares[0]))
    total = mesh.pp.all_reduce(mesh.tp.all_reduce(ops.sum(ops.concat(squares, 0), 0)))
    return math.sqrt(ops.numpy(total).item())


def or_zeros(ops: Backend, x: Tensor) -> Tensor:
    grad = ops.grad(x)
    return ops.zeros(x.shape, x) if grad is None else grad


def _on_first_stage(mesh: Mesh, p: Parameter) -> bool:
    return not p.stages or p.stages[0] == mesh.pp.rank


def _sum_over(group: Group, parameters: Sequence[Parameter]) -> None:
    if group.size == 1 or not parameters:
        return
    ops = group.backend
    with ops.no_grad():
        # A parameter that no rank has used keeps no gradient, or weight decay would move it.
        mine = np.array([ops.grad(p.tensor) is not None for p in parameters], np.float32)
        used = ops.numpy(group.all_reduce(ops.tensor(mine)))
        for bucket in _buckets(itertools.compress(parameters, used)):
            grads = [or_zeros(ops, p.tensor).reshape([-1]) for p in bucket]
            total = group.all_reduce(ops.concat(grads, 0) if len(grads) > 1 else grads[0])
            sums = ops.split(total, [grad.shape[0] for grad in grads], 0)
            for p, grad in zip(bucket, sums, strict=True):
                ops.set_grad(p.tensor, grad.reshape(list(p.tensor.shape)))


def _buckets(parameters: Iterable[Parameter]) -> Iterator[list[Parameter]]:
    bucket: list[Parameter] = []
    filled = 0
    for p in parameters:
        size = math.prod(p.tensor.shape)
        if bucket and filled + size > BUCKET:
            yield bucket
            bucket, filled = [], 0
        bucket.append(p)
        filled += size
    if bucket:
        yield bucket

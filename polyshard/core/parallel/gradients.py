"""Gradients across ranks: summed over replicas and tied copies, and measured as one vector."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from polyshard.core.backend import Backend, Tensor
from polyshard.core.group import Group
from polyshard.core.parallel import buckets
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.parameter import Parameter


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


def squared_norm(mesh: Mesh, grads: Iterable[Parameter], over_replicas: bool = False) -> Tensor:
    """Of the whole model's reduced gradient, each value counted once. It stays on the device."""
    ops, blocks, counts = mesh.backend, [], [0]
    for grad in (grad for grad in grads if grad.on_first_stage):
        pieces = grad.pieces
        if all(piece.first for piece in pieces):
            blocks.append(grad.tensor)
            counts.append(1)
        else:  # a copy adds nothing, unless it has overflowed
            blocks += [grad.tensor[piece.local] for piece in pieces]
            counts += [piece.first for piece in pieces]
    weights = ops.tensor(np.array(counts, np.float32))
    squares = [ops.zeros([1], weights)]
    squares += [ops.cast(ops.squared_norms(blocks), weights)] if blocks else []
    total = mesh.pp.all_reduce(mesh.tp.all_reduce(ops.sum(ops.concat(squares, 0) * weights, 0)))
    return mesh.dp.all_reduce(total) if over_replicas else total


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

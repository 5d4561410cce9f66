"""The norm of the whole model's gradient over all ranks, and clipping by it."""

from collections.abc import Iterable

import numpy as np

from polyshard.core.backend import Tensor
from polyshard.core.parallel.layout import AXES, REPLICA_AXES
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.parameter import Parameter


def squared_norm(mesh: Mesh, grads: Iterable[Parameter], each_replica: bool = False) -> Tensor:
    """The whole model's squared gradient norm, each value counted once. It stays on the device.

    With `each_replica`, for gradients that we have not reduced, a replica measures its own.
    """
    if not each_replica:
        return mesh.all_reduce(_own_share(mesh, grads, False))
    held = list(grads)
    experts = _own_share(mesh, (grad for grad in held if grad.sharding.stack), True)
    others = _own_share(mesh, (grad for grad in held if not grad.sharding.stack), True)
    return mesh.all_reduce(others + mesh.ep.all_reduce(experts), set(AXES) - set(REPLICA_AXES))


def _own_share(mesh: Mesh, grads: Iterable[Parameter], each_replica: bool) -> Tensor:
    ops, blocks, counts = mesh.backend, [], [0]
    for grad in grads:
        if not grad.is_first_copy or (
            grad.replicas.rank and grad.rows is None and not each_replica
        ):
            continue
        firsts = [piece.first for piece in grad.pieces]  # a copy adds nothing, unless it overflowed
        is_mixed = len(set(firsts)) > 1
        blocks += [grad.tensor[piece.local] for piece in grad.pieces] if is_mixed else [grad.tensor]
        counts += firsts if is_mixed else [all(firsts)]
    weights = ops.tensor(np.array(counts, np.float32))
    squares = [ops.zeros([1], weights)]
    squares += [ops.cast(ops.squared_norms(blocks), weights)] if blocks else []
    return ops.sum(ops.concat(squares, 0) * weights, 0)


def clipping(norm: float, max_norm: float) -> float:
    """The factor that brings a gradient of `norm` within `max_norm`."""
    return min(1.0, max_norm / (norm + 1e-6))

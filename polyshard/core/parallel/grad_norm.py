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
    axes = set(AXES).difference(REPLICA_AXES if each_replica else ())
    return mesh.all_reduce(ops.sum(ops.concat(squares, 0) * weights, 0), axes)


def clipping(norm: float, max_norm: float) -> float:
    """The factor that brings a gradient of `norm` within `max_norm`."""
    return min(1.0, max_norm / (norm + 1e-6))

"""The norm of the whole model's gradient over all ranks, and clipping by it."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from polyshard.core.backend import Tensor
from polyshard.core.parallel.layout import AXES, REPLICA_AXES
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.parameter import Parameter


def squared_norm(mesh: Mesh, grads: Iterable[Parameter]) -> Tensor:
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
    # Without ZeRO, every replica has the whole gradient.
    axes = [axis for axis in AXES if mesh.layout.zero or axis not in REPLICA_AXES]
    return mesh.all_reduce(ops.sum(ops.concat(squares, 0) * weights, 0), axes)


def clipping(norm: float, max_norm: float) -> float:
    """The factor that brings a gradient of `norm` within `max_norm`."""
    return min(1.0, max_norm / (norm + 1e-6))

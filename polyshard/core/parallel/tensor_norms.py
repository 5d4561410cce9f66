"""The norm of each logical tensor, from the parts of it that ranks hold."""

from collections.abc import Sequence

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.joining import joined
from polyshard.core.parallel.parameter import Parameter


def tensor_norms(parameters: Sequence[Parameter]) -> list[Tensor]:
    """Return, for each parameter, a tensor that gives each value its logical tensor's norm.

    That tensor broadcasts against the parameter's. A stage's ranks all call this with the same
    names. Stages need not, since each one that shares a tied weight has all of it.
    """
    if not parameters:
        return []
    mesh, names = parameters[0].mesh, [p.logical_names for p in parameters]
    ops = mesh.backend
    blocks = [_counted(p, name) for p, own in zip(parameters, names, strict=True) for name in own]
    squares = mesh.replica_group.all_reduce(mesh.tp.all_reduce(ops.squared_norms(blocks)))
    norms = ops.split((squares**0.5).reshape([-1, 1]), [len(own) for own in names], 0)
    results = []
    for p, own, x in zip(parameters, names, norms, strict=True):
        shape = [1] * p.tensor.ndim
        if len(own) > 1:
            shape[p.sharding.dim] = -1
            x = ops.take_rows(x, ops.tensor(_owners(p, own), x))
        results.append(x.reshape(shape))
    return results


def _counted(p: Parameter, name: str) -> Tensor:
    """Return the values of a logical tensor that this rank counts: no copies, and no padding."""
    ops, pieces = p.mesh.backend, p.pieces
    counted = [piece for piece in pieces if piece.first and piece.name == name]
    if not counted or (p.rows is None and p.replicas.rank > 0):
        return ops.zeros([1], p.tensor)
    if len(counted) == len(pieces):
        return p.tensor if p.rows is None else ops.rows(p.tensor, 0, len(p.rows))
    return joined(ops, [p.tensor[piece.local].reshape([-1]) for piece in counted], 0)


def _owners(p: Parameter, names: list[str]) -> Array:
    """Number the logical tensor at each place along the fused dimension. Padding gets the first."""
    dim = p.sharding.dim
    owners = np.zeros(p.tensor.shape[dim], np.int64)
    for piece in p.pieces:
        owners[piece.local[dim]] = names.index(piece.name)
    return owners

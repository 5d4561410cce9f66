"""A parameter as one rank would hold it: gathering that from the shards, and reading pieces of it.

The whole tensor has a parameter's fused parts end to end, and its experts one below another.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from polyshard.core.backend import Array, Shape, Tensor
from polyshard.core.group import Group
from polyshard.core.parallel import mappings
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.parallel.sharding import Piece, Sharding, Split


def whole_shape(sharding: Sharding) -> Shape:
    rows, *rest = sharding.shape[::-1] if sharding.transposed else sharding.shape
    return rows * (sharding.stack.size if sharding.stack else 1), *rest


def gather(p: Parameter) -> Tensor:
    """Return the whole tensor, which may share memory with `p`. All who hold shards call this.

    One that is held in NF4 comes dequantised, in fp32.
    """
    ops, sharding, stack = p.mesh.backend, p.sharding, p.sharding.stack
    whole = ops.detach(p.tensor)
    if p.rows is not None:
        whole = p.replicas.all_gather(whole).reshape([-1, *whole.shape[1:]])[: p.shape[0]]
    if sharding.in_nf4:
        whole = ops.dequantise(whole, p.shape[1], ops.tensor(np.zeros(1, np.float32)))
    if stack:
        whole = whole.reshape([stack.widths[p.mesh.ep.rank], -1, *whole.shape[1:]])
    if not sharding.is_copied:
        dim = sharding.dim + 1 if stack else sharding.dim
        whole = _gather_parts(p.mesh.tp, whole, dim, sharding.parts)
    if stack:
        whole = _gather_parts(p.mesh.ep, whole, 0, [stack])
    if sharding.transposed:
        whole = ops.permute(whole, [0, 2, 1] if stack else [1, 0])
    return whole.reshape([-1]).reshape(list(whole_shape(sharding)))  # row by row, for safetensors


def reader_of(p: Parameter, whole: Array) -> Callable[[Piece], Array]:
    """Return a reader of the logical tensors in a whole tensor, for `Parameter.fill`."""
    sharding, parts = p.sharding, [whole]
    if sharding.modules:
        ends = np.cumsum([part.size for part in sharding.parts[:-1]])
        parts = np.split(whole, ends, -1 - sharding.dim if sharding.transposed else sharding.dim)
    tensors = dict(zip(p.logical_names, parts, strict=True))
    return lambda piece: tensors[piece.name].reshape(piece.shape)[piece.index]


def _gather_parts(group: Group, x: Tensor, dim: int, parts: Sequence[Split]) -> Tensor:
    """Gather `x` along `dim`, which consists of `parts` that are each divided among the ranks."""
    ops = group.backend
    order = list(range(x.ndim))
    order[dim], order[-1] = order[-1], order[dim]
    shards = ops.split(ops.permute(x, order), [part.widths[group.rank] for part in parts], -1)
    wholes = [mappings.gather_from(group, *pair) for pair in zip(shards, parts, strict=True)]
    return ops.permute(ops.concat(wholes, -1), order)

"""Muon: momentum, orthogonalised by Newton-Schulz iterations, for the matrices of the layers.

The iterations need a whole logical matrix. Each parameter is gathered on one of the ranks that hold
a part or a copy of it, those ranks iterate side by side, and each then broadcasts its result. In a
stack of experts, each expert's part is a matrix of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polyshard.core.backend import Backend, Tensor
from polyshard.core.joining import padded
from polyshard.core.optim.adamw import AdamW
from polyshard.core.optim.optimizer import Optimizer, Slot, Update
from polyshard.core.parallel import buckets
from polyshard.core.parallel.parameter import Parameter

MOMENTUM, ITERATIONS, EPS = 0.95, 5, 1e-7
COEFFICIENTS = 3.4445, -4.7750, 2.0315
RMS = 0.2  # of an update, which is about AdamW's, so that one learning rate serves both


@dataclass(frozen=True)
class Muon(Optimizer):
    name = "muon"

    adamw: AdamW  # for embeddings, the head and vectors. Its weight decay is Muon's too

    @classmethod
    def from_config(cls, train: Any) -> Muon:
        return cls(AdamW.from_config(train))

    def needs_whole(self, parameter: Parameter) -> bool:
        return parameter.in_layer and len(parameter.shape) == 2

    def state_names(self, parameter: Parameter) -> Sequence[str]:
        return ("momentum",) if self.needs_whole(parameter) else self.adamw.state_names(parameter)

    def update(self, slots: Sequence[Slot], update: Update) -> None:
        self.adamw.update([slot for slot in slots if not self.needs_whole(slot.parameter)], update)
        # By size, so that the ranks of one round have about the same work.
        matrices = [slot for slot in slots if self.needs_whole(slot.parameter)]
        matrices.sort(key=lambda slot: math.prod(slot.parameter.sharding.shape))
        for replicas, alike in buckets.by_group((s.parameter.replicas, s) for s in matrices):
            holders = replicas.size * alike[0].parameter.mesh.tp.size
            for start in range(0, len(alike), holders):
                self._round(alike[start : start + holders], update)

    def _round(self, slots: Sequence[Slot], update: Update) -> None:
        """Update some matrices side by side, at most one for each rank that holds them."""
        ops, shards, mine = slots[0].parameter.mesh.backend, slots[0].parameter.mesh.tp, None
        owners = [divmod(turn, shards.size) for turn in range(len(slots))]
        for (p, _, grad, state), (replica, shard) in zip(slots, owners, strict=True):
            grad = grad * (update.grad_scale * (1 - MOMENTUM))
            ops.overwrite(state["momentum"], state["momentum"] * MOMENTUM + grad)
            x = state["momentum"] * MOMENTUM + grad  # Nesterov's
            if p.rows is not None:
                x = p.replicas.all_gather(x).reshape([-1, p.shape[1]])[: p.shape[0]]
            if p.replicas.rank == replica:
                x = shards.all_gather(_padded(p, x))
                mine = (p, x) if shards.rank == shard else mine
        result = _orthogonalised(*mine) if mine else None
        for (p, weight, _, _), (replica, shard) in zip(slots, owners, strict=True):
            x = ops.zeros(p.shape, weight)
            if p.replicas.rank == replica:
                x = result if shards.rank == shard else ops.zeros(_stacked_shape(p), weight)
                x = shards.broadcast(x, shard)[shards.rank][: p.shape[0], : p.shape[1]]
            x = p.replicas.broadcast(x, replica)
            x = x if p.rows is None else buckets.share_of(p.replicas, x)
            decayed = weight * (1 - update.lr * self.adamw.weight_decay)
            ops.overwrite(weight, decayed - x * update.lr)


def newton_schulz(ops: Backend, x: Tensor, precision: str = "fp32") -> Tensor:
    """Bring the singular values of the fp32 matrix `x` near 1, by iterations in `precision`.

    An fp32 run keeps to fp32, since bf16 would turn the rounding by which layouts differ into a
    difference of 1%. The norm is divided out first, which brings the values into fp16's range.
    """
    (a, b, c), is_tall = COEFFICIENTS, x.shape[0] > x.shape[1]
    square = ops.sum_squares(x).reshape([1])
    x = x * ops.rsqrt(ops.max(ops.concat([square, ops.zeros([1], x) + EPS**2], 0), 0))
    if precision != "fp32":
        x = ops.cast(x, ops.parameter((1,), precision))
    for _ in range(ITERATIONS):
        gram = ops.matmul(x, x, ta=is_tall, tb=not is_tall)  # the smaller of the two
        factor = gram * b + ops.matmul(gram, gram) * c
        x = x * a + (ops.matmul(x, factor) if is_tall else ops.matmul(factor, x))
    return ops.widen(x)


def _orthogonalised(p: Parameter, stacked: Tensor) -> Tensor:
    """Turn the stacked, padded shards of a parameter's momentum into those of its update."""
    ops, sharding = p.mesh.backend, p.sharding
    shards = [stacked[rank] for rank in range(p.mesh.tp.size)]
    blocks = _expert_updates(p, shards) if sharding.stack else _matrix_updates(p, shards)
    joined = (ops.concat(own, 0 if sharding.stack else sharding.dim) for own in blocks)
    return ops.concat([_padded(p, x) for x in joined], 0).reshape(_stacked_shape(p))


def _update(p: Parameter, blocks: Sequence[Tensor]) -> Tensor:
    x = p.mesh.backend.concat(blocks, p.sharding.dim)
    return newton_schulz(p.mesh.backend, x, p.mesh.precision) * (RMS * math.sqrt(max(x.shape)))


def _matrix_updates(p: Parameter, shards: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return the update of each rank's pieces of a parameter's logical matrices."""
    sharding, ranks = p.sharding, range(len(shards))
    dim, pieces = sharding.dim, [sharding.pieces(p.name, rank) for rank in ranks]
    along, whole = -1 - dim if sharding.transposed else dim, {}
    for name in dict.fromkeys(piece.name for piece in pieces[0]):
        held = {
            piece.index[along].start: shards[rank][piece.local]
            for rank in ranks
            for piece in pieces[rank]
            if piece.name == name and piece.first
        }
        whole[name] = _update(p, [held[start] for start in sorted(held)])
    order = -1 if sharding.transposed else 1
    return [[whole[piece.name][piece.index[::order]] for piece in own] for own in pieces]


def _expert_updates(p: Parameter, shards: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return the update of each rank's pieces of a stack of experts."""
    ops, sharding, updates = p.mesh.backend, p.sharding, []
    pieces = (sharding.pieces(p.name, rank, p.mesh.ep.rank) for rank in range(len(shards)))
    for of_one in zip(*pieces, strict=True):
        held = [x[piece.local] for x, piece in zip(shards, of_one, strict=True) if piece.first]
        parts = ops.split(_update(p, held), [x.shape[sharding.dim] for x in held], sharding.dim)
        updates.append(list(parts) * (len(shards) // len(held)))  # a copied factor goes to all
    return [list(own) for own in zip(*updates, strict=True)]


def _stacked_shape(p: Parameter) -> list[int]:
    shapes = (p.sharding.local_shape(rank, p.mesh.ep.rank) for rank in range(p.mesh.tp.size))
    return [p.mesh.tp.size, *max(shapes)]


def _padded(p: Parameter, x: Tensor) -> Tensor:
    """Pad a shard to the shape of the largest."""
    return padded(p.mesh.backend, x, p.sharding.dim, _stacked_shape(p)[1 + p.sharding.dim])

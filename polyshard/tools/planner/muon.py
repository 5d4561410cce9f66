"""The cost of Muon's update to a stage's ranks, which take turns to orthogonalise its matrices."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from polyshard.core.optim.muon import ITERATIONS, Muon
from polyshard.core.optim.optimizer import Slot, Update
from polyshard.core.parallel import buckets
from polyshard.core.parallel.layout import Layout
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.parallel.sharding import Sharding, Split
from polyshard.core.shapes.backend import shape_mesh
from polyshard.core.shapes.tensor import ring
from polyshard.training.config import TrainConfig


@dataclass(frozen=True)
class MuonCost:
    """The cost of one step on the busiest rank. Only the iterations are ever in 16 bits."""

    tp: float = 0  # bytes sent along each of these two axes
    dp: float = 0
    temporary: int = 0  # bytes held beyond the weights, gradients and state
    flops: int = 0


def muon_cost(matrices: Sequence[Parameter], tp: int, dp: int, is_sliced: bool) -> MuonCost:
    """Return the cost of updating `matrices` on `tp` times `dp` ranks.

    `is_sliced` says that ZeRO divides the momentum, which must then be all-gathered.
    """
    if not matrices:
        return MuonCost()
    matrices = sorted(matrices, key=lambda p: math.prod(p.sharding.shape))
    owned = Counter[int]()  # by replica, whose ranks all-gather each matrix and broadcast it back
    for turn, p in enumerate(matrices):
        owned[turn // tp % dp] += p.size
    slices = 0
    if is_sliced:
        slices = sum(math.prod(buckets.share_shape(p.shape, dp)) for p in matrices)
    each = [_one_matrix(p.sharding, tp, p.mesh.precision) for p in matrices]
    rounds = (each[start : start + tp * dp] for start in range(0, len(each), tp * dp))
    return MuonCost(
        tp=2 * 4 * max(owned.values()) * (tp - 1),
        dp=4 * slices * (dp - 1) + 4 * owned.total() * ring(dp),
        temporary=max(cost.temporary for cost in each),
        flops=sum(max(cost.flops for cost in side_by_side) for side_by_side in rounds),
    )


@functools.cache
def _one_matrix(sharding: Sharding, tp: int, precision: str) -> MuonCost:
    """Return one matrix's FLOPs, and the memory that the real update takes when run on shapes."""
    count = len(sharding.stack.ranges[0]) if sharding.stack else 1
    if count > 2:  # each further expert adds as much as the second
        stacks = (replace(sharding, stack=Split.even(n, 1)) for n in (1, 2))
        one, two = (_one_matrix(stack, tp, precision) for stack in stacks)
        temporary = one.temporary + (count - 1) * (two.temporary - one.temporary)
        return MuonCost(temporary=temporary, flops=count * one.flops)
    mesh = replace(shape_mesh(Layout(tp=tp)), precision=precision)
    x = mesh.backend.parameter(sharding.local_shape(0))
    p = Parameter(mesh, "layer.weight", x, sharding, in_layer=True)
    with mesh.backend.no_grad():
        Muon.from_config(TrainConfig()).update([Slot(p, x, x, {"momentum": x})], Update(1, 1, 1))
    logical = list({piece.name: sorted(piece.shape) for piece in p.pieces}.values())
    if sharding.stack:
        sizes = [sorted([part.size, sharding.shape[1 - sharding.dim]]) for part in sharding.parts]
        logical = sizes * count
    flops = ITERATIONS * sum(2 * short**2 * (2 * long + short) for short, long in logical)
    return MuonCost(temporary=x.ledger.peak, flops=flops)

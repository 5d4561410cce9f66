"""The parameters that a pipeline rank holds, counted in the ways that memory and traffic need."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass

from polyshard.core.backend import Shape
from polyshard.core.optim.muon import Muon
from polyshard.core.parallel import buckets
from polyshard.core.pipeline.placement import Placement
from polyshard.core.pipeline.stage import buffer_turns
from polyshard.core.shapes.tensor import ring
from polyshard.tools.planner.costs import Workload
from polyshard.tools.planner.muon import MuonCost, muon_cost


@dataclass(frozen=True)
class Holding:
    """Counts of the parameter values that one rank shares with the same `replicas`.

    A "slice" is what ZeRO leaves to this replica.
    """

    replicas: int
    whole: int
    buffers: int  # that its blocks take turns in, at ZeRO-3
    frozen_slices: int
    gathered_slices: int  # at ZeRO-3, for a micro-batch: once for each pass of each block
    # The others count trainable values only.
    trainable: int
    slices: int
    state: int  # the optimizer's
    used_slices: int  # a tied one counted for each block that uses it
    copied_slices: int  # on every tensor-parallel rank
    tied_slices: float  # times the part of it that a ring over its holders sends
    muon: MuonCost


@functools.cache
def first_alike(work: Workload, placement: Placement) -> list[int]:
    """For each pipeline rank, the first that holds the same kinds of blocks."""
    differentiated, kinds = placement.routes()[0].differentiated, []
    for rank in range(placement.ranks):
        paths = [block.path for stage in placement.stages_of(rank) for block in stage]
        kinds.append([(work.twins.get(path, path), path in differentiated) for path in paths])
    return [kinds.index(kind) for kind in kinds]


@functools.cache
def holding(
    work: Workload,
    placement: Placement,
    rank: int,
    tp: int,
    replicas: int,
    zero: bool,
    ep: int | None,
) -> Holding:
    """With `ep` above 1, of the experts alone. With None, of all but the experts."""
    parameters, dp = work.parameters(tp, ep or 1), replicas // (ep or 1)
    blocks = list(itertools.chain(*placement.stages_of(rank)))
    chosen = {
        block.path: [
            p
            for p in parameters[block.path]
            if ep == 1 or (p.sharding.stack is None) == (ep is None)
        ]
        for block in blocks
    }
    uses = [
        (p, math.prod(buckets.share_shape(p.shape, dp if zero else 1)), block)
        for block in blocks
        for p in chosen[block.path]
    ]
    held = {use[0].name: use for use in uses}.values()
    trained = [use for use in held if use[0].trainable]
    differentiated, forwards = placement.routes()[0].differentiated, 1 + work.extra_forward_passes
    is_muon = isinstance(work.optimizer, Muon)
    matrices = [p for p, _, _ in trained if is_muon and work.optimizer.needs_whole(p)]
    buffers: Counter[tuple[int, Shape, bool]] = Counter()
    distinct = list({block.path: block for block in blocks}.values())
    for block, turn in zip(distinct, buffer_turns(distinct), strict=True):
        buffers |= Counter((turn, p.shape, p.trainable) for p in chosen[block.path])
    return Holding(
        replicas=dp,
        whole=sum(p.size for p, _, _ in held),
        buffers=sum(math.prod(shape) * n for (_, shape, _), n in buffers.items()),
        frozen_slices=sum(n for p, n, _ in held if not p.trainable),
        gathered_slices=sum(n * (forwards + (b.path in differentiated)) for _, n, b in uses),
        trainable=sum(p.size for p, _, _ in trained),
        slices=sum(n for _, n, _ in trained),
        state=sum(n * len(work.optimizer.state_names(p)) for p, n, _ in trained),
        used_slices=sum(n for p, n, _ in uses if p.trainable),
        copied_slices=sum(n for p, n, _ in trained if p.sharding.is_copied),
        tied_slices=sum(n * ring(len(placement.holders[block.name])) for _, n, block in trained),
        muon=muon_cost(matrices, tp, dp, zero),
    )

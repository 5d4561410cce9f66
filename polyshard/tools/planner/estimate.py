"""One layout's memory, traffic and time, from its placement, its schedule and its blocks' costs."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polyshard.core.backend import DTYPES, Shape
from polyshard.core.optim.muon import Muon
from polyshard.core.parallel import buckets
from polyshard.core.pipeline.placement import Placement
from polyshard.core.pipeline.schedules import SCHEDULES, Kind, Pipeline, Schedule, timeline
from polyshard.core.pipeline.stage import buffer_turns
from polyshard.core.shapes.tensor import ring
from polyshard.tools.planner.costs import Cost, Workload
from polyshard.tools.planner.muon import MuonCost, muon_cost
from polyshard.training.config import ParallelConfig

# Only the order of the list rests on these: a device's FLOP/s for each size of item, and bytes a
# second within a host and between hosts.
FLOPS = {2: 400e12, 4: 50e12}
NEAR, FAR = 300e9, 25e9


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    peak: int  # less than the sum where gradients grow only as activations are freed


@dataclass(frozen=True)
class Traffic:
    """Bytes that one rank sends in a step."""

    tp: float
    pp: float
    dp: float
    ep: float = 0


@dataclass(frozen=True)
class _Holding:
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
def _first_alike(work: Workload, placement: Placement) -> list[int]:
    """For each pipeline rank, the first that holds the same kinds of blocks."""
    differentiated, kinds = placement.routes()[0].differentiated, []
    for rank in range(placement.ranks):
        paths = [block.path for stage in placement.stages_of(rank) for block in stage]
        kinds.append([(work.twins.get(path, path), path in differentiated) for path in paths])
    return [kinds.index(kind) for kind in kinds]


@functools.cache
def _holding(
    work: Workload,
    placement: Placement,
    rank: int,
    tp: int,
    sequence: bool,
    dp: int,
    zero: bool,
    ep: int | None,
) -> _Holding:
    """With `ep` above 1, of the experts alone. With None, of all but the experts."""
    costs, dp = work.costs(tp, sequence, 1, ep or 1), dp // (ep or 1)
    blocks = list(itertools.chain(*placement.stages_of(rank)))
    chosen = {
        block.path: [
            p
            for p in costs[block.path].parameters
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
    differentiated, forwards = placement.routes()[0].differentiated, 1 + work.has_reference_pass
    is_muon = isinstance(work.optimizer, Muon)
    matrices = [p for p, _, _ in trained if is_muon and work.optimizer.needs_whole(p)]
    buffers: Counter[tuple[int, Shape, bool]] = Counter()
    distinct = list({block.path: block for block in blocks}.values())
    for block, turn in zip(distinct, buffer_turns(distinct), strict=True):
        buffers |= Counter((turn, p.shape, p.trainable) for p in chosen[block.path])
    return _Holding(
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


class Plan:
    def __init__(
        self,
        work: Workload,
        parallel: ParallelConfig,
        placement: Placement,
        micro_batch_size: int,
        recompute: bool | int,
    ) -> None:
        self.work, self.parallel, self.placement = work, parallel, placement
        self.recompute, self.recomputed = recompute, placement.recomputed(recompute)
        samples = -(-work.train.batch_size // parallel.dp)
        self.micro_batch_size = size = min(micro_batch_size, samples)
        self.sizes = Counter([size] * (samples // size) + [samples % size] * bool(samples % size))
        self.pipeline = Pipeline(parallel.pp, placement.chunks, self.sizes.total())
        self.item = np.dtype(DTYPES[work.train.precision]).itemsize
        self._memories: dict[int, Memory] = {}
        self.schedule, self.costs = SCHEDULES[parallel.schedule], self._costs(size)

    def _costs(self, samples: int) -> dict[str, Cost]:
        return self.work.costs(self.parallel.tp, self.parallel.sequence, samples, self.parallel.ep)

    def _holdings(self, rank: int) -> list[_Holding]:
        parallel, rank = self.parallel, _first_alike(self.work, self.placement)[rank]
        layout = parallel.tp, parallel.sequence, parallel.dp, parallel.zero > 0
        kinds = [1] if parallel.ep == 1 else [None, parallel.ep]
        return [_holding(self.work, self.placement, rank, *layout, ep) for ep in kinds]

    @cached_property
    def memory(self) -> Memory:
        """The memory of the fullest rank."""
        return max(map(self.memory_of, range(self.parallel.pp)), key=lambda memory: memory.peak)

    def fits(self, memory: int) -> bool:
        return all(self.memory_of(rank).peak <= memory for rank in range(self.parallel.pp))

    def memory_of(self, rank: int) -> Memory:
        if rank not in self._memories:
            self._memories[rank] = self._estimate_memory(rank)
        return self._memories[rank]

    def _estimate_memory(self, rank: int) -> Memory:
        zero, holdings = self.parallel.zero, self._holdings(rank)
        weights = gradients = state = 0
        for held in holdings:
            computing = held.buffers + held.frozen_slices if zero == 3 else held.whole
            weights += computing * self.item + 4 * held.slices * (zero == 3 or self.item < 4)
            gradients += 4 * (held.slices if zero >= 2 else held.trainable)
            state += 4 * held.state
        kept, passing = [], 0
        for route in self.placement.routes()[rank :: self.parallel.pp]:
            kept.append(0)
            for block in route.blocks:
                cost, again = self.costs[block.path], block.path in self.recomputed
                if has_backward := block.path in route.differentiated or not block.shape:
                    kept[-1] += cost.output if again else cost.kept
                # A pass also holds what was not kept for it, and its weights' gradients.
                own = cost.kept * (again or not has_backward) + self.item * cost.trainable_size
                passing = max(passing, cost.passing + own)
        activations = _most_held(self.schedule, self.pipeline, rank, kept)
        both = max if self.pipeline.micro_batches == 1 else sum
        peak = weights + state + both([activations, gradients]) + passing
        # Muon's update comes once the activations have been freed.
        if temporary := max(held.muon.temporary for held in holdings):
            copies = zero in (1, 2) and self.item == 4  # of weights that have no master weights
            slices = sum(held.slices for held in holdings)
            peak = max(peak, weights + state + 4 * slices * (1 + copies) + temporary)
        return Memory(weights, gradients, state, activations + passing, peak)

    @cached_property
    def traffic(self) -> Traffic:
        """The traffic of the busiest rank."""
        each = map(self.traffic_of, range(self.parallel.pp))
        return max(each, key=lambda traffic: traffic.tp + traffic.pp + traffic.dp + traffic.ep)

    def traffic_of(self, rank: int) -> Traffic:
        parallel, placement, count = self.parallel, self.placement, self.pipeline.micro_batches
        tp, pp, dp, ep, forwards = 0.0, 0.0, 0.0, 0.0, 1 + self.work.has_reference_pass
        for samples, times in self.sizes.items():
            costs = self._costs(samples)
            for stage in range(rank, len(placement.stages), parallel.pp):
                route = placement.routes()[stage]
                for block in route.blocks:
                    cost, passes = costs[block.path], forwards + (block.path in self.recomputed)
                    tp += times * (cost.sent_forward * passes + cost.sent_backward)
                    ep += times * (cost.dispatched_forward * passes + cost.dispatched_backward)
                crossing = route.with_gradients(route.entering)
                crossing += route.leaving * (stage < len(placement.stages) - 1) * forwards
                pp += times * sum(costs[block.path].output for block in crossing)

        for held in self._holdings(rank):
            tp += 8 * held.copied_slices * ring(parallel.tp) * parallel.sequence + held.muon.tp
            pp += 8 * held.tied_slices
            spread = ring(held.replicas) * (held.replicas if parallel.zero else 1)
            once, each_pass = held.slices * spread, count * held.used_slices * spread
            by_level = (
                8 * once,
                4 * once + self.item * once,
                4 * each_pass + self.item * once,
                4 * each_pass + self.item * count * held.gathered_slices * spread,
            )
            dp += by_level[parallel.zero] + held.muon.dp
        return Traffic(tp, pp, dp, ep)

    @cached_property
    def stage_costs(self) -> tuple[float, ...]:
        return tuple(self.placement.work(stage) or 1 for stage in self.placement.stages)

    @property
    def bubble(self) -> float:
        """The pipeline bubble: the share of the ranks' time spent waiting for another stage."""
        return _bubble(self.schedule, self.pipeline, self.stage_costs)

    def seconds(self, per_host: int) -> float:
        parallel, traffic, blocks = self.parallel, self.traffic, self.work.blocks
        repeated = [block for block in blocks if block.path in self.recomputed]
        if self.work.train.has_pairs and self.costs[blocks[-1].path].trainable_size:
            repeated.append(blocks[-1])  # a head that trains makes its logits twice under DPO
        again = sum(block.cost for block in repeated) / sum(block.cost for block in blocks)
        again += self.work.has_reference_pass
        samples = sum(size * times for size, times in self.sizes.items())
        each = self.work.multiply_adds * (6 * self.placement.work_left + 2 * again)
        flops = samples * each / (parallel.tp * parallel.pp)
        spans = parallel.ep, parallel.dp, parallel.dp * parallel.pp
        ep_rate, dp_rate, pp_rate = (NEAR if n * parallel.tp <= per_host else FAR for n in spans)
        busy = flops / FLOPS[self.item] + traffic.tp / NEAR + traffic.pp / pp_rate
        busy += traffic.ep / ep_rate
        stages = map(self._holdings, range(parallel.pp))
        iterating = max(sum(held.muon.flops for held in each) for each in stages) / FLOPS[4]
        return busy / (1 - self.bubble) + traffic.dp / dp_rate + iterating


def shortened(pipeline: Pipeline) -> Pipeline:
    """Without whole rounds of its steady state, which all take the same time and memory."""
    ranks, _, count = pipeline
    return pipeline._replace(micro_batches=min(count, 2 * ranks + count % ranks))


def _most_held(schedule: Schedule, pipeline: Pipeline, rank: int, kept: Sequence[int]) -> int:
    """`kept` is what one micro-batch leaves in each of the rank's chunks."""
    peaks = _in_flight(
        schedule, pipeline if schedule is SCHEDULES["gpipe"] else shortened(pipeline), rank
    )
    return max(sum(n * size for n, size in zip(counts, kept, strict=True)) for counts in peaks)


@functools.cache
def _in_flight(schedule: Schedule, pipeline: Pipeline, rank: int) -> set[tuple[int, ...]]:
    """The micro-batches in each chunk, at each moment when the rank turns to a backward pass."""
    counts, peaks = [0] * pipeline.chunks, set()
    for action, following in itertools.pairwise(schedule(pipeline, rank)):
        counts[action.stage // pipeline.ranks] += 1 if action.kind == Kind.FORWARD else -1
        if (action.kind, following.kind) == (Kind.FORWARD, Kind.BACKWARD):
            peaks.add(tuple(counts))
    return peaks


@functools.cache
def _bubble(schedule: Schedule, pipeline: Pipeline, costs: tuple[float, ...]) -> float:
    short, ranks = shortened(pipeline), pipeline.ranks
    each = [3 * sum(costs[rank::ranks]) for rank in range(ranks)]
    end = _end(schedule, short, costs) + (pipeline.micro_batches - short.micro_batches) * max(each)
    return max(0.0, 1 - pipeline.micro_batches * sum(each) / ranks / end)


@functools.cache
def _end(schedule: Schedule, pipeline: Pipeline, costs: tuple[float, ...]) -> float:
    return max(slots[-1][1] for slots in timeline(schedule, pipeline, costs))

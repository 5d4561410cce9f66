"""One layout's memory, traffic and time, from its placement, its schedule and its blocks' costs."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from polyshard.core.backend import Shape
from polyshard.core.parallel import buckets
from polyshard.core.pipeline.placement import Placement
from polyshard.core.pipeline.schedules import SCHEDULES, Kind, Pipeline, Schedule, timeline
from polyshard.core.pipeline.stage import buffer_turns
from polyshard.core.shapes.backend import ITEM_SIZES, ring
from polyshard.tools.planner.costs import Cost, Workload
from polyshard.training.config import ParallelConfig
from polyshard.training.trainer import recomputed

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


@dataclass(frozen=True)
class _Holding:
    """Counts of one rank's parameter values. All but the first two are of its replica's share."""

    whole: int
    buffers: int  # that its blocks take turns in, at level 3
    share: int
    used: int  # a tied one counted for each block that uses it
    copied: int  # on every tensor-parallel rank
    tied: float  # times the part of it that a ring over its holders sends


@functools.cache
def _holding(
    work: Workload, placement: Placement, rank: int, tp: int, sequence: bool, replicas: int
) -> _Holding:
    costs, blocks = work.costs(tp, sequence, 1), list(itertools.chain(*placement.stages_of(rank)))
    uses = [
        (p, math.prod(buckets.share_shape(p.shape, replicas)), len(placement.holders[block.name]))
        for block in blocks
        for p in costs[block.path].parameters
    ]
    held = {use[0].name: use for use in uses}.values()
    buffers: Counter[tuple[int, Shape]] = Counter()
    distinct = list({block.path: block for block in blocks}.values())
    for block, turn in zip(distinct, buffer_turns(distinct), strict=True):
        buffers |= Counter((turn, p.shape) for p in costs[block.path].parameters)
    return _Holding(
        whole=sum(p.size for p, _, _ in held),
        buffers=sum(math.prod(shape) * n for (_, shape), n in buffers.items()),
        share=sum(share for _, share, _ in held),
        used=sum(share for _, share, _ in uses),
        copied=sum(share for p, share, _ in held if p.sharding.is_copied),
        tied=sum(share * ring(holders) for _, share, holders in held),
    )


class Layout:
    def __init__(
        self,
        work: Workload,
        parallel: ParallelConfig,
        placement: Placement,
        micro_batch_size: int,
        recompute: bool | int,
    ) -> None:
        self.work, self.parallel, self.placement = work, parallel, placement
        self.recompute, self.recomputed = recompute, recomputed(placement, recompute)
        samples = -(-work.train.batch_size // parallel.dp)
        self.micro_batch_size = size = min(micro_batch_size, samples)
        self.sizes = Counter([size] * (samples // size) + [samples % size] * bool(samples % size))
        self.pipeline = Pipeline(parallel.pp, placement.chunks, self.sizes.total())
        self.schedule, self.item = SCHEDULES[parallel.schedule], ITEM_SIZES[work.train.precision]
        self.costs = self._costs(size)

    def _costs(self, samples: int) -> dict[str, Cost]:
        return self.work.costs(self.parallel.tp, self.parallel.sequence, samples)

    def _holding(self, rank: int) -> _Holding:
        tp, replicas = self.parallel.tp, self.parallel.dp if self.parallel.zero else 1
        return _holding(self.work, self.placement, rank, tp, self.parallel.sequence, replicas)

    @cached_property
    def memory(self) -> Memory:
        """Of the fullest rank."""
        return max(map(self.memory_of, range(self.parallel.pp)), key=lambda memory: memory.peak)

    def memory_of(self, rank: int) -> Memory:
        zero, held = self.parallel.zero, self._holding(rank)
        whole, share, computing = held.whole, held.share, held.buffers if zero == 3 else held.whole
        weights = computing * self.item + 4 * share * (zero == 3 or self.item < 4)
        gradients = 4 * (share if zero >= 2 else whole)

        costs = [
            [(self.costs[block.path], block.path in self.recomputed) for block in blocks]
            for blocks in self.placement.stages_of(rank)
        ]
        kept = tuple(sum(c.output if again else c.kept for c, again in stage) for stage in costs)
        # A backward pass also holds the gradients of its block's activations, in turn, and weights.
        passing = max(
            c.passing + c.kept * again + self.item * c.size for stage in costs for c, again in stage
        )
        activations = _most_held(self.schedule, self.pipeline, rank, kept)
        both = max if self.pipeline.micro_batches == 1 else sum
        peak = weights + 8 * share + both([activations, gradients]) + passing
        return Memory(weights, gradients, 8 * share, activations + passing, peak)

    @cached_property
    def traffic(self) -> Traffic:
        """Of the busiest rank."""
        each = map(self.traffic_of, range(self.parallel.pp))
        return max(each, key=lambda traffic: traffic.tp + traffic.pp + traffic.dp)

    def traffic_of(self, rank: int) -> Traffic:
        parallel, placement, count = self.parallel, self.placement, self.pipeline.micro_batches
        tp = pp = 0.0
        for samples, times in self.sizes.items():
            costs = self._costs(samples)
            for stage in range(rank, len(placement.stages), parallel.pp):
                route = placement.routes()[stage]
                for block in route.blocks:
                    cost, passes = costs[block.path], 1 + (block.path in self.recomputed)
                    tp += times * (cost.sent_forward * passes + cost.sent_backward)
                crossing = route.entering + route.leaving * (stage < len(placement.stages) - 1)
                pp += times * sum(costs[block.path].output for block in crossing)

        held = self._holding(rank)
        tp += 8 * held.copied * ring(parallel.tp) * parallel.sequence
        pp += 8 * held.tied
        spread = ring(parallel.dp) * (parallel.dp if parallel.zero else 1)
        once, each_pass = held.share * spread, count * held.used * spread
        dp = (
            8 * once,
            4 * once + self.item * once,
            4 * each_pass + self.item * once,
            4 * each_pass + 2 * self.item * each_pass,
        )[parallel.zero]
        return Traffic(tp, pp, dp)

    @cached_property
    def stage_costs(self) -> tuple[float, ...]:
        return tuple(sum(block.cost for block in stage) or 1 for stage in self.placement.stages)

    @property
    def bubble(self) -> float:
        """The share of the ranks' time in which they wait for another stage."""
        return _bubble(self.schedule, self.pipeline, self.stage_costs)

    def seconds(self, per_host: int) -> float:
        parallel, traffic, blocks = self.parallel, self.traffic, self.work.blocks
        repeated = (block for block in blocks if block.path in self.recomputed)
        again = sum(block.cost for block in repeated) / sum(block.cost for block in blocks)
        samples = sum(size * times for size, times in self.sizes.items())
        flops = samples * self.work.multiply_adds * (6 + 2 * again) / (parallel.tp * parallel.pp)
        ranks = parallel.tp * parallel.dp
        dp_rate, pp_rate = (NEAR if n <= per_host else FAR for n in (ranks, ranks * parallel.pp))
        busy = flops / FLOPS[self.item] + traffic.tp / NEAR + traffic.pp / pp_rate
        return busy / (1 - self.bubble) + traffic.dp / dp_rate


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

"""One layout's memory, traffic and time, from its placement, its schedule and its blocks' costs."""

from __future__ import annotations

from collections import Counter
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.pipeline.placement import Placement
from polyshard.core.pipeline.schedules import SCHEDULES, Passes, Pipeline, zero_bubble
from polyshard.core.shapes.tensor import ring
from polyshard.tools.planner import pipelines
from polyshard.tools.planner.costs import CP, EP, TP, Cut, Workload
from polyshard.tools.planner.hardware import Hardware
from polyshard.tools.planner.holdings import Holding, first_alike, holding
from polyshard.tools.planner.stages import PP, Stages, stage_costs
from polyshard.training.config import ParallelConfig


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
    cp: float = 0


class Plan:
    def __init__(
        self,
        work: Workload,
        hardware: Hardware,
        parallel: ParallelConfig,
        placement: Placement,
        micro_batch_size: int,
        recompute: bool | int,
    ) -> None:
        self.work, self.hardware, self.parallel = work, hardware, parallel
        self.placement, self.recompute = placement, recompute
        self.samples = -(-work.train.batch_size // parallel.dp)
        self.micro_batch_size = size = min(micro_batch_size, self.samples)
        self.pipeline = Pipeline(parallel.pp, placement.chunks, -(-self.samples // size))
        self.item, self.devices = work.item, parallel.tp * parallel.cp * parallel.dp * parallel.pp
        self.schedule = SCHEDULES[parallel.schedule]
        degrees = parallel.tp, parallel.sequence, parallel.cp, parallel.ep
        self.cut = Cut(*degrees, is_split=self.schedule is zero_bubble)
        self._memories: dict[int, Memory] = {}

    def _stages(self, samples: int) -> Stages:
        return stage_costs(self.work, self.placement, self.cut, samples, self.recompute)

    def _holdings(self, rank: int) -> list[Holding]:
        parallel, rank = self.parallel, first_alike(self.work, self.placement)[rank]
        layout = parallel.tp, parallel.dp * parallel.cp, parallel.zero > 0
        kinds = [1] if parallel.ep == 1 else [None, parallel.ep]
        return [holding(self.work, self.placement, rank, *layout, ep) for ep in kinds]

    # Memory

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
        stages, own = self._stages(self.micro_batch_size), slice(rank, None, self.parallel.pp)
        sizes, passing = [*stages.kept[own], sum(stages.waiting[own])], max(stages.passing[own])
        activations, both = (
            pipelines.most_held(self.schedule, self.pipeline, rank, [*sizes, more])
            for more in (0, gradients)
        )
        if self.cut.is_split and zero >= 2 and rank == self.parallel.pp - 1 > 0:
            head = self.work.costs(self.cut, self.micro_batch_size)[self.work.blocks[-1].path]
            passing += 4 * head.trainable_size * (not head.waiting)  # held until the second half
        peak = weights + state + both + passing
        # Muon's update comes once the activations have been freed.
        if temporary := max(held.muon.temporary for held in holdings):
            copies = zero in (1, 2) and self.item == 4  # of weights that have no master weights
            slices = sum(held.slices for held in holdings)
            peak = max(peak, weights + state + 4 * slices * (1 + copies) + temporary)
        return Memory(weights, gradients, state, activations + passing, peak)

    # Traffic

    @cached_property
    def traffic(self) -> Traffic:
        """The traffic of the busiest rank."""
        return max(map(self.traffic_of, range(self.parallel.pp)), key=lambda x: sum(astuple(x)))

    def traffic_of(self, rank: int) -> Traffic:
        whole, rest = divmod(self.samples, self.micro_batch_size)
        sizes, own = +Counter({self.micro_batch_size: whole, rest: bool(rest)}), self.parallel.pp
        works = [n * self._stages(size).work[rank::own] for size, n in sizes.items()]
        sent = np.sum(works, (0, 1, 2))
        tp, pp, dp = np.sum([self._state_traffic(held) for held in self._holdings(rank)], 0)
        return Traffic(*map(float, (sent[TP] + tp, sent[PP] + pp, dp, sent[EP], sent[CP])))

    def _state_traffic(self, held: Holding) -> tuple[float, float, float]:
        """Of gradients and weights: along tp, along pp, and to its replicas."""
        parallel, count = self.parallel, self.pipeline.micro_batches
        spread = ring(held.replicas) * (held.replicas if parallel.zero else 1)
        once, each_pass = held.slices * spread, count * held.used_slices * spread
        by_level = (
            8 * once,
            4 * once + self.item * once,
            4 * each_pass + self.item * once,
            4 * each_pass + self.item * count * held.gathered_slices * spread,
        )
        tp = 8 * held.copied_slices * ring(parallel.tp) * parallel.sequence + held.muon.tp
        return tp, 8 * held.tied_slices, by_level[parallel.zero] + held.muon.dp

    # Time. No message is taken to overlap any computing.

    @cached_property
    def _rates(self) -> list[float]:
        """For each column of the work, how much of it is done in a second."""
        hardware, (tp, _, cp, ep, _), devices = self.hardware, self.cut, self.devices
        return [
            hardware.flops(self.item),
            hardware.bandwidth,
            hardware.link(tp, 1, devices),
            hardware.link(cp, tp, devices, "all-to-all"),
            hardware.link(ep, tp, devices, "all-to-all"),
            hardware.link(self.parallel.pp, devices // self.parallel.pp, devices, "chain"),
        ]

    @cached_property
    def _times(self) -> Array:
        """[stages, passes], for the mean micro-batch."""
        mean = self.samples / self.pipeline.micro_batches / self.micro_batch_size
        times: Array = (self._stages(self.micro_batch_size).work / self._rates).sum(2) * mean
        return times

    @cached_property
    def passes(self) -> tuple[Passes, ...]:
        return tuple(Passes(*row) for row in self._times.tolist())

    @cached_property
    def least_seconds(self) -> float:
        """A bound on `seconds` that is quick to find: the passes of the busiest rank."""
        by_rank = self._times.reshape(-1, self.parallel.pp, 3).sum((0, 2))
        return float(by_rank.max()) * self.pipeline.micro_batches

    @cached_property
    def update_seconds(self) -> float:
        """Those that gradients, weights and the optimizer take on the slowest rank."""
        hardware, rates, seconds = self.hardware, self._rates, []
        for rank in set(first_alike(self.work, self.placement)):
            seconds.append(0.0)
            for held in self._holdings(rank):
                tp, pp, dp = self._state_traffic(held)
                seconds[-1] += tp / rates[TP] + pp / rates[PP]
                stride = self.devices // self.parallel.pp // held.replicas
                seconds[-1] += dp / hardware.link(held.replicas, stride, self.devices)
                seconds[-1] += (16 * held.slices + 8 * held.state) / hardware.bandwidth
                seconds[-1] += held.muon.flops / hardware.flops(self.item)
        return max(seconds)

    @cached_property
    def _pipeline_seconds(self) -> float:
        return pipelines.duration(self.schedule, self.pipeline, self.passes)

    @property
    def seconds(self) -> float:
        """The estimated time of a step."""
        return self._pipeline_seconds + self.update_seconds

    @property
    def bubble(self) -> float:
        """The pipeline bubble: the share of the ranks' time spent waiting for another stage."""
        busy = self.pipeline.micro_batches * float(self._times.sum()) / self.parallel.pp
        return max(0.0, round(1 - busy / self._pipeline_seconds, 9))

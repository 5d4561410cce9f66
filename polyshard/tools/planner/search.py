"""The layouts of a run on some devices, and the best of those that fit."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from pydantic import ByteSize

from polyshard.core.errors import InputError
from polyshard.core.pipeline.placement import Placement
from polyshard.core.registry import discover
from polyshard.data.samples import DEFAULT_SEQ_LEN
from polyshard.tools.planner.costs import Workload
from polyshard.tools.planner.estimate import Plan
from polyshard.tools.planner.hardware import Hardware
from polyshard.training.config import ParallelConfig, RunConfig
from polyshard.training.model_source import describe, open_source
from polyshard.weights.huggingface.store import HuggingFaceModel

CP_TOKENS = 1024  # of a sample, that a rank must have for a cp above 4 to be tried


class Planner:
    def __init__(self, config: RunConfig, hardware: Hardware, margin: float = 0) -> None:
        if config.parallel.layers or config.parallel.chunks:
            raise InputError(
                "parallel.layers and parallel.chunks fit one layout; remove them to plan"
            )
        store = open_source(config)
        if store and isinstance(model := store.base or store, HuggingFaceModel):
            model.may_download = False
        spec, _, adapter = describe(config, store)
        is_new = not (store and store.adapter)
        length = config.data.seq_len or min(DEFAULT_SEQ_LEN, spec.positions)
        spec.check_length(length, "data.seq_len")
        on_gpu, plugin = config.device != "cpu", discover().backends.get(config.backend)
        is_fused = on_gpu and config.kernels == "auto" and plugin is not None and plugin.fuses
        self.work = Workload(spec, config.train, length, on_gpu, is_fused, adapter, is_new)
        self.hardware, self.margin = hardware, margin
        self.placement = functools.cache(
            lambda ranks, chunks: Placement(self.work.blocks, ranks, None, chunks, self.work.frozen)
        )

    def plan(self, parallel: ParallelConfig, micro_batch_size: int, recompute: bool | int) -> Plan:
        placement = self.placement(parallel.pp, parallel.stages_a_rank)
        return Plan(self.work, self.hardware, parallel, placement, micro_batch_size, recompute)

    def best(self, devices: int, memory: int) -> list[Plan]:
        """For each tp, cp and pp, the quickest way to fit. The quickest of those first."""
        found = [_quickest(ways, self._usable(memory)) for ways in self._ways(devices)]
        if not any(found):
            raise InputError(self._advice(devices, memory))
        return sorted(filter(None, found), key=_rank)

    def _usable(self, memory: int) -> int:
        return int(memory * (1 - self.margin))

    def _grids(self, devices: int) -> Iterator[dict[str, int]]:
        work, per_host = self.work, self.hardware.per_host
        layers = sum(block.is_layer for block in work.blocks)
        most = min(work.length, max(4, work.length // CP_TOKENS)) if work.spec.takes_cp else 1
        for tp in (tp for tp in _divisors(devices, per_host) if min(devices, per_host) % tp == 0):
            try:
                work.parameters(tp, 1)
            except InputError:  # more ranks than heads
                continue
            for pp in _divisors(devices // tp, layers):
                for cp in _divisors(devices // tp // pp, most):
                    dp = devices // tp // pp // cp
                    if dp <= work.train.batch_size:
                        yield {"tp": tp, "pp": pp, "dp": dp, "cp": cp}

    def _ways(self, devices: int, leanest: bool = False) -> Iterator[list[Plan]]:
        work, layers = self.work, sum(block.is_layer for block in self.work.blocks)
        for grid in self._grids(devices):
            pp, replicas, schedules = grid["pp"], grid["dp"] * grid["cp"], ["1f1b"]
            if pp > 1 and not leanest:
                schedules += ["zero-bubble", *["interleaved"] * (pp <= layers // 2)]
            # Dividing the sequence saves memory, and sends no more activations.
            fixed = grid | {"sequence": grid["tp"] > 1}
            layouts = [
                ParallelConfig.parse(fixed | {"ep": ep, "schedule": schedule, "zero": zero})
                for ep in _divisors(replicas, work.experts or 1)
                for schedule in schedules
                for zero in range(4 if replicas > 1 else 1)
            ]
            sizes = sorted({1, 1 if leanest else work.train.micro_batch_size}, reverse=True)
            choices = itertools.product(layouts, sizes, [True] if leanest else [False, True])
            yield [self.plan(*each) for each in choices]

    def _least(self, devices: int) -> int | None:
        peaks = (way.memory.peak for ways in self._ways(devices, leanest=True) for way in ways)
        return min(peaks, default=None)

    def _advice(self, devices: int, memory: int) -> str:
        least, fixes = self._least(devices), []
        if least is not None:
            fixes.append(f"{in_units(least * 1.05 / (1 - self.margin))} a device")
        counts = [1 << n for n in range(17) if least is None or 1 << n > devices]
        for count in sorted(counts, key=lambda count: abs(count - devices)):
            ways = itertools.chain.from_iterable(self._ways(count, leanest=True))
            if any(way.fits(self._usable(memory)) for way in ways):
                fixes.append(f"{count} devices")
                break
        why = f"fits in {in_units(memory)} with a margin of {self.margin:.0%}"
        why = why if least else "divides this model and train.batch_size"
        needs = " or with ".join(fixes) or "more memory"
        return f"no layout of {devices} device(s) {why}; one would with {needs}"


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def _rank(plan: Plan) -> tuple[float, int]:
    return float(f"{plan.seconds:.3g}"), plan.memory.peak


def _quickest(ways: list[Plan], memory: int) -> Plan | None:
    """A schedule is simulated only for a way that fits, and that might be the quickest."""
    timed: list[Plan] = []
    to_beat = math.inf
    for way in sorted(ways, key=lambda way: way.least_seconds):
        if way.least_seconds > to_beat:
            break
        if way.fits(memory) and way.least_seconds + way.update_seconds <= to_beat:
            timed.append(way)
            to_beat = min(to_beat, way.seconds * 1.01)  # or nearly so, in less memory
    return min((way for way in timed if way.seconds <= to_beat), key=_rank, default=None)


def in_units(size: float) -> str:
    return ByteSize(size).human_readable()

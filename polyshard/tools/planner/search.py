"""The layouts of a run on some devices, and the best of those that fit."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from pydantic import ByteSize

from polyshard.core.errors import InputError
from polyshard.core.pipeline.placement import Placement
from polyshard.core.registry import discover
from polyshard.data.samples import DEFAULT_SEQ_LEN
from polyshard.tools.planner.costs import Workload
from polyshard.tools.planner.estimate import Plan
from polyshard.training.config import ParallelConfig, RunConfig
from polyshard.training.model_source import describe_adapter, describe_model, source_of
from polyshard.weights.stored import open_store


class Planner:
    def __init__(self, config: RunConfig, per_host: int) -> None:
        if config.parallel.layers or config.parallel.chunks:
            raise InputError(
                "parallel.layers and parallel.chunks fit one layout; remove them to plan"
            )
        source = source_of(config)
        spec, adapter = describe_adapter(config, describe_model(config, source)[0], source)
        is_new = not (source and open_store(source).adapter)
        length = config.data.seq_len or min(DEFAULT_SEQ_LEN, spec.positions)
        spec.check_length(length, "data.seq_len")
        on_gpu, plugin = config.device != "cpu", discover().backends.get(config.backend)
        is_fused = on_gpu and config.kernels == "auto" and plugin is not None and plugin.fuses
        self.work = Workload(spec, config.train, length, on_gpu, is_fused, adapter, is_new)
        self.per_host = per_host
        self.placement = functools.cache(
            lambda ranks, chunks: Placement(self.work.blocks, ranks, None, chunks, self.work.frozen)
        )

    def plan(self, parallel: ParallelConfig, micro_batch_size: int, recompute: bool | int) -> Plan:
        placement = self.placement(parallel.pp, parallel.stages_a_rank)
        return Plan(self.work, parallel, placement, micro_batch_size, recompute)

    def best(self, devices: int, memory: int) -> list[Plan]:
        """For each tp and pp, the quickest way to fit. The quickest of those first."""
        found = []
        for ways in self._ways(devices):
            if fitting := [way for way in ways if way.fits(memory)]:
                found.append(min(fitting, key=self._rank))
        if not found:
            raise InputError(self._advice(devices, memory))
        return sorted(found, key=self._rank)

    def _rank(self, plan: Plan) -> tuple[float, int]:
        return float(f"{plan.seconds(self.per_host):.3g}"), plan.memory.peak

    def _ways(self, devices: int, leanest: bool = False) -> Iterator[list[Plan]]:
        work, layers = self.work, sum(block.is_layer for block in self.work.blocks)
        for tp, pp in itertools.product(range(1, self.per_host + 1), range(1, layers + 1)):
            dp, left_over = divmod(devices, tp * pp)
            if (
                left_over
                or dp > work.train.batch_size
                or (devices > self.per_host and self.per_host % tp)
            ):
                continue
            try:
                work.costs(tp, tp > 1, 1, 1)
            except InputError:  # more ranks than heads
                continue
            choices = itertools.product(
                [ep for ep in range(1, min(dp, work.experts or 1) + 1) if dp % ep == 0],
                ["1f1b", "interleaved"] if 1 < pp <= layers // 2 and not leanest else ["1f1b"],
                range(4 if dp > 1 else 1),
                sorted({1, 1 if leanest else work.train.micro_batch_size}, reverse=True),
                [True] if leanest else [False, True],
            )
            # Dividing the sequence saves memory, and sends no more activations.
            degrees = {"tp": tp, "pp": pp, "dp": dp, "sequence": tp > 1}
            yield [
                self.plan(
                    ParallelConfig.parse(degrees | {"ep": ep, "schedule": s, "zero": zero}), *rest
                )
                for ep, s, zero, *rest in choices
            ]

    def _least(self, devices: int) -> int | None:
        peaks = (way.memory.peak for ways in self._ways(devices, leanest=True) for way in ways)
        return min(peaks, default=None)

    def _advice(self, devices: int, memory: int) -> str:
        least, fixes = self._least(devices), []
        if least is not None:
            fixes.append(f"{in_units(least * 1.05)} a device")
        counts = [1 << n for n in range(17) if least is None or 1 << n > devices]
        for count in sorted(counts, key=lambda count: abs(count - devices)):
            if (self._least(count) or memory + 1) <= memory:
                fixes.append(f"{count} devices")
                break
        why = f"fits in {in_units(memory)}" if least else "divides this model and train.batch_size"
        needs = " or with ".join(fixes) or "more memory"
        return f"no layout of {devices} device(s) {why}; one would with {needs}"


def in_units(size: float) -> str:
    return ByteSize(size).human_readable()

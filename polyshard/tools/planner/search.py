"""Searching the layouts of a run on some devices for the fastest ones that fit."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pydantic import ByteSize

from polyshard.core.errors import InputError
from polyshard.core.parallel.layout import Layout
from polyshard.core.registry import discover
from polyshard.data.row_kinds import Rows
from polyshard.data.samples import DEFAULT_SEQ_LEN
from polyshard.lora.config import LoraConfig
from polyshard.objectives.preparation import Inputs
from polyshard.tools.planner.costs import Workload
from polyshard.tools.planner.estimate import Plan, place
from polyshard.tools.planner.hardware import Hardware
from polyshard.training.config import ParallelConfig, RunConfig
from polyshard.training.model_source import describe, describe_without_data, open_source
from polyshard.weights.huggingface.store import HuggingFaceModel
from polyshard.weights.loading import open_store

CP_TOKENS = 1024  # a cp above 4 is tried only if it leaves a rank this many tokens of a sample


class Planner:
    """A maker of plans for one config. `margin` is the share of the memory to leave free."""

    def __init__(self, config: RunConfig, hardware: Hardware, margin: float = 0) -> None:
        if config.parallel.layers or config.parallel.chunks:
            raise InputError(
                "parallel.layers and parallel.chunks fit one layout; remove them to plan"
            )
        store = open_source(config)
        objective = config.train.make_objective()
        others = {name: open_store(name) for name in objective.other_models}
        for each in filter(None, [store, *others.values()]):
            if isinstance(model := each.base or each, HuggingFaceModel):
                model.may_download = False
        if objective.rows is Rows.PROMPTS:  # to read them would import any tools
            spec, tokenizer, adapter = describe_without_data(config, store, needs_names=False)
        else:
            spec, tokenizer, adapter = describe(config, store)
        self.inputs = Inputs(spec=spec, tokenizer=tokenizer, layout=Layout(), models=others)
        objective.check_models(self.inputs)
        length = config.data.seq_len or min(
            DEFAULT_SEQ_LEN + objective.answers.length, spec.positions
        )
        spec.check_length(length, "data.seq_len")
        on_gpu = config.device != "cpu"
        plugin = discover().backends.get(config.backend)
        self._workload = partial(
            Workload,
            spec,
            config.train,
            length,
            on_gpu=on_gpu,
            is_fused=on_gpu and config.kernels == "auto" and plugin is not None and plugin.fuses,
            is_adapter_new=not (store and store.adapter),
            others={name: (other.spec(), other.adapter) for name, other in others.items()},
        )
        self.adapter, self.work = adapter, self._workload(adapter=adapter)
        self.hardware, self.margin = hardware, margin

    def plan(self, parallel: ParallelConfig, micro_batch_size: int, recompute: bool | int) -> Plan:
        """Return the plan for one given layout."""
        placement = place(self.work, parallel.pp, parallel.stages_a_rank)
        return Plan(self.work, self.hardware, parallel, placement, micro_batch_size, recompute)

    def best(self, devices: int, memory: int) -> list[Plan]:
        """Return the fastest plan that fits for each choice of tp, cp and pp, fastest first."""
        found = [_fastest(plans, self._usable(memory)) for plans in self._candidates(devices)]
        if not any(found):
            raise InputError(self._advice(devices, memory))
        return sorted(filter(None, found), key=_sort_key)

    def _usable(self, memory: int) -> int:
        return int(memory * (1 - self.margin))

    def _grids(self, devices: int) -> Iterator[dict[str, int]]:
        """Yield each way to divide `devices` among tp, pp, dp and cp that suits the workload."""
        work, per_host = self.work, self.hardware.per_host
        layers = min(sum(block.is_layer for block in each.blocks) for each in work.models)
        most_cp = 1
        if not any(each.traits.against_cp for each in work.models):
            most_cp = min(work.length, max(4, work.length // CP_TOKENS))
        for tp in _divisors(devices, per_host):
            if min(devices, per_host) % tp:  # a group would straddle two hosts
                continue
            try:
                for each in work.models:
                    each.parameters(tp, 1)
                work.objective.check_models(replace(self.inputs, layout=Layout(tp=tp)))
            except InputError:  # more ranks than heads, or than a teacher's vocabulary reaches
                continue
            for pp in _divisors(devices // tp, layers):
                for cp in _divisors(devices // tp // pp, most_cp):
                    dp = devices // tp // pp // cp
                    if dp <= work.train.batch_size:
                        yield {"tp": tp, "pp": pp, "dp": dp, "cp": cp}

    def _candidates(self, devices: int, leanest: bool = False) -> Iterator[list[Plan]]:
        """Yield the plans to try for each grid, or with `leanest` those that save most memory."""
        work = self.work
        layers = sum(block.is_layer for block in work.blocks)
        experts = min((each.experts for each in work.models if each.experts), default=1)
        for grid in self._grids(devices):
            replicas = grid["dp"] * grid["cp"]
            schedules = ["1f1b"]
            if grid["pp"] > 1 and not leanest:
                schedules.append("zero-bubble")
                if grid["pp"] <= layers // 2:
                    schedules.append("interleaved")
            # Dividing the sequence saves memory, and sends no more activations.
            fixed = grid | {"sequence": work.divides_tokens(grid["tp"])}
            layouts = [
                ParallelConfig.parse(fixed | {"ep": ep, "schedule": schedule, "zero": zero})
                for ep in _divisors(replicas, experts)
                for schedule in schedules
                for zero in range(4 if replicas > 1 else 1)
            ]
            sizes = [1] if leanest else sorted({1, work.train.micro_batch_size}, reverse=True)
            recomputes = [True] if leanest else [False, True]
            choices = itertools.product(layouts, sizes, recomputes)
            yield [self.plan(*each) for each in choices]

    def _least_memory(self, devices: int) -> int | None:
        """Return the lowest peak of any plan, or None if no grid suits this many devices."""
        peaks = (
            plan.memory.peak for plans in self._candidates(devices, leanest=True) for plan in plans
        )
        return min(peaks, default=None)

    def _fits(self, devices: int, memory: int) -> bool:
        plans = itertools.chain.from_iterable(self._candidates(devices, leanest=True))
        return any(plan.fits(self._usable(memory)) for plan in plans)

    def _fits_in_four_bits(self, devices: int, memory: int) -> bool:
        """Return whether this is a LoRA run that would fit as QLoRA."""
        if self.adapter and not self.adapter.quantised:
            with suppress(InputError):  # it may have no matrix to quantise
                adapter = LoraConfig(quantize="nf4").continuing(self.adapter, self.work.spec, "")
                quantised = copy.copy(self)
                quantised.work = self._workload(adapter=adapter)
                return quantised._fits(devices, memory)
        return False

    def _advice(self, devices: int, memory: int) -> str:
        """Return a message that says why nothing fits, and what memory or devices would do."""
        least = self._least_memory(devices)
        fixes = []
        if least is not None:
            if self._fits_in_four_bits(devices, memory):
                fixes.append("lora.quantize=nf4")
            fixes.append(f"{in_units(least * 1.05 / (1 - self.margin))} a device")
        counts = [1 << n for n in range(17) if least is None or 1 << n > devices]
        for count in sorted(counts, key=lambda count: abs(count - devices)):
            if self._fits(count, memory):
                fixes.append(f"{count} devices")
                break
        if least:
            why = f"fits in {in_units(memory)} with a margin of {self.margin:.0%}"
        else:
            why = "divides this model and train.batch_size"
        needs = " or with ".join(fixes) or "more memory"
        return f"no layout of {devices} device(s) {why}; one would with {needs}"


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def _sort_key(plan: Plan) -> tuple[float, int]:
    """Order plans by their time to three digits, and then by their memory."""
    return float(f"{plan.seconds:.3g}"), plan.memory.peak


def _fastest(plans: list[Plan], memory: int) -> Plan | None:
    """Return the fastest plan that fits, or one within 1% of it that `_sort_key` puts first.

    A schedule is simulated only for a plan that fits, and that might be the fastest.
    """
    timed: list[Plan] = []
    to_beat = math.inf
    for plan in sorted(plans, key=lambda plan: plan.least_seconds):
        if plan.least_seconds > to_beat:
            break
        if plan.fits(memory) and plan.least_seconds + plan.update_seconds <= to_beat:
            timed.append(plan)
            to_beat = min(to_beat, plan.seconds * 1.01)  # a near tie may need less memory
    return min((plan for plan in timed if plan.seconds <= to_beat), key=_sort_key, default=None)


def in_units(size: float) -> str:
    """Format a number of bytes, as in "1.5GiB"."""
    return ByteSize(size).human_readable()

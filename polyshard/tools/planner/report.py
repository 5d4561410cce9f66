"""Showing a plan as a table, as flags, as a drawing of its schedule, and as JSON."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

from pydantic import ByteSize
from rich import box
from rich.console import Console
from rich.table import Table

from polyshard.core.pipeline.schedules import Kind, timeline
from polyshard.tools.planner.estimate import Plan
from polyshard.tools.planner.hardware import EFFICIENCY
from polyshard.tools.planner.pipelines import shortened
from polyshard.tools.planner.search import Planner, in_units
from polyshard.training.records.summary import describe

_WIDTH = 72  # characters in a row of the drawing
_ROWS = 16  # the most rows of the drawing, and of the table
_DEGREES = "tp", "pp", "dp", "cp", "ep"
_MARKS = {Kind.FORWARD: "0123456789", Kind.BACKWARD: "abcdefghij", Kind.WEIGHTS: "ABCDEFGHIJ"}


def settings(plan: Plan) -> dict[str, Any]:
    """Return the config's values that the plan chooses, with the degrees first."""
    parallel = plan.parallel.model_dump(include={*_DEGREES, "schedule", "sequence", "zero"})
    return parallel | {"micro_batch_size": plan.micro_batch_size, "recompute": plan.recompute}


def flags(plan: Plan, overridden: Sequence[str]) -> str:
    """Return the arguments of `polyshard train` that choose this plan.

    `overridden` has the degrees that the config sets, which must be given even if they are 1.
    """
    words = [f"--{axis} {degree}" for axis, degree in plan.parallel.layout.shown.items()]
    words += [f"--{axis} 1" for axis in overridden if axis not in plan.parallel.layout.shown]
    for key, value in list(settings(plan).items())[len(_DEGREES) :]:
        section = "parallel" if hasattr(plan.parallel, key) else "train"
        words.append(f"{section}.{key}={str(value).lower()}")
    return " ".join(words)


def stages(plan: Plan) -> list[str]:
    """Return a description of each stage's blocks."""
    return [describe(blocks, plan.work.spec.prefix) for blocks in plan.placement.stages]


def as_json(plan: Plan, overridden: Sequence[str]) -> dict[str, Any]:
    figures = {"memory": asdict(plan.memory), "traffic": asdict(plan.traffic)}
    rest = {"seconds": plan.seconds, "bubble": plan.bubble, "stages": stages(plan)}
    return settings(plan) | figures | rest | {"flags": flags(plan, overridden)}


def assumptions(planner: Planner, memory: int) -> dict[str, Any]:
    """Return the figures that the estimates rest on, for JSON."""
    figures = {"memory": memory, "margin": planner.margin, "efficiency": EFFICIENCY}
    return asdict(planner.hardware) | figures | {"seq_len": planner.work.length}


def in_words(planner: Planner, memory: int) -> str:
    """Return the assumptions that the estimates rest on, as a paragraph."""
    hardware, precision = planner.hardware, planner.work.train.precision
    tflops = hardware.tflops_fp32 if precision == "fp32" else hardware.tflops
    work = planner.work
    lengths = f"every sample has {work.length:,} tokens"
    if work.answers.per_sample:
        lengths = (
            f"a prompt has {work.prompt_length:,} tokens and an answer {work.answers.length:,}"
        )
    return (
        f"Assumed ({hardware.name}): {tflops:g} TFLOP/s in {precision}, a memory bandwidth of "
        f"{hardware.memory_bandwidth:g} GB/s, and links of {hardware.intra_host:g} GB/s within a "
        f"host of {hardware.per_host} and {hardware.inter_host:g} GB/s between hosts, all reached "
        f"to {EFFICIENCY:.0%}. No message overlaps any computing, and {lengths}. A margin of "
        f"{planner.margin:.0%} of {in_units(memory)} is left free."
    )


def table(plans: Sequence[Plan]) -> Table:
    """Return a table of the first plans, with one row for each."""
    shown = plans[:_ROWS]
    unit = re.sub(r"[\d.]", "", in_units(max(plan.memory.peak for plan in shown)))
    size = ByteSize.byte_sizes[unit.lower()]
    degrees = _DEGREES if any(x.experts for x in plans[0].work.models) else _DEGREES[:-1]
    does_sample = bool(plans[0].work.answers.per_sample)
    cache = "cache" if does_sample else ""
    names = f"zero mbs also weight grad optim activ {cache} peak sent bubble step"
    caption = f"{unit} on the fullest rank, and sent in a step. "
    caption += "mbs: micro-batch size, i: interleaved, z: zero-bubble, r: recomputed"
    if len(plans) > _ROWS:
        caption += f". --json has all {len(plans)} layouts"
    found = Table(caption=caption, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for name in [*degrees, *names.split()]:
        found.add_column(name, justify="right")
    for plan in shown:
        numbers = (settings(plan)[key] for key in (*degrees, "zero", "micro_batch_size"))
        also = ""
        if plan.pipeline.chunks > 1:
            also += "i"
        if plan.variant.split_backward:
            also += "z"
        if plan.recompute:
            also += "r"
        memory = asdict(plan.memory)
        sizes = [f"{n / size:.1f}" for key, n in memory.items() if does_sample or key != "cache"]
        sizes.append(f"{sum(astuple(plan.traffic)) / size:.0f}")
        found.add_row(
            *map(str, numbers), also, *sizes, f"{plan.bubble:.0%}", f"{plan.seconds:.3g}s"
        )
    found.width = Console(width=200).measure(found).maximum  # so that no figure is cut short
    return found


def drawing(plan: Plan) -> str:
    """Draw the plan's schedule. Time runs to the right, and each pass shows its micro-batch."""
    pipeline = shortened(plan.pipeline)
    rows = timeline(plan.schedule, pipeline, plan.passes)
    scale = min(_WIDTH, 6 * sum(map(len, rows))) / max(slots[-1][1] for slots in rows)
    legend = "0-9 forward, a-j backward"
    if plan.variant.split_backward:
        legend += ", A-J weight gradients"
    lines = [
        f"{plan.parallel.schedule} over {pipeline.micro_batches} of "
        f"{plan.pipeline.micro_batches} micro-batch(es): {legend}, . waiting"
    ]
    stride = math.ceil(len(rows) / _ROWS)
    for rank, slots in list(enumerate(rows))[::stride]:
        line = ""
        for start, end, (kind, i, _) in slots:
            mark = _MARKS[kind][i % 10]
            line = line.ljust(round(start * scale), ".").ljust(round(end * scale), mark)
        lines.append(f"pp {rank:<3} {line}")
    return "\n".join(lines)

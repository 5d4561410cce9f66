"""A plan as a table, as flags, as a drawing of its schedule, and as JSON."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

from pydantic import ByteSize
from rich import box
from rich.table import Table

from polyshard.core.parallel.layout import AXES
from polyshard.core.pipeline.schedules import Kind, timeline
from polyshard.tools.planner.estimate import Plan, shortened
from polyshard.tools.planner.search import in_units
from polyshard.training.summary import describe

_WIDTH, _ROWS = 72, 16  # of the drawing


def settings(plan: Plan) -> dict[str, Any]:
    parallel = plan.parallel.model_dump(include={*AXES, "ep", "schedule", "sequence", "zero"})
    return parallel | {"micro_batch_size": plan.micro_batch_size, "recompute": plan.recompute}


def flags(plan: Plan) -> str:
    words = [f"--{axis} {degree}" for axis, degree in plan.parallel.layout.degrees.items()]
    words += [f"--ep {plan.parallel.ep}"] * (plan.parallel.ep > 1)
    for key, value in list(settings(plan).items())[len(AXES) + 1 :]:
        section = "parallel" if hasattr(plan.parallel, key) else "train"
        words.append(f"{section}.{key}={str(value).lower()}")
    return " ".join(words)


def stages(plan: Plan) -> list[str]:
    return [describe(blocks, plan.work.spec.prefix) for blocks in plan.placement.stages]


def as_json(plan: Plan) -> dict[str, Any]:
    figures = {"memory": asdict(plan.memory), "traffic": asdict(plan.traffic)}
    rest = {"bubble": plan.bubble, "stages": stages(plan), "flags": flags(plan)}
    return settings(plan) | figures | rest


def table(plans: Sequence[Plan]) -> Table:
    unit = re.sub(r"[\d.]", "", in_units(max(plan.memory.peak for plan in plans)))
    size = ByteSize.byte_sizes[unit.lower()]
    has_ep = bool(plans[0].work.experts)
    names = f"tp pp dp {'ep' * has_ep} zero micro also weights grads optim activ peak sent bubble"
    caption = f"{unit} on the fullest rank, and sent in a step. i: interleaved, r: recomputed"
    found = Table(caption=caption, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for name in names.split():
        found.add_column(name, justify="right")
    for plan in plans:
        parallel = plan.parallel
        degrees = *parallel.layout.degrees.values(), *[parallel.ep] * has_ep
        numbers = *degrees, parallel.zero, plan.micro_batch_size
        also = "i" * (plan.pipeline.chunks > 1) + "r" * bool(plan.recompute)
        sizes = (f"{n / size:.1f}" for n in (*astuple(plan.memory), sum(astuple(plan.traffic))))
        found.add_row(*map(str, numbers), also, *sizes, f"{plan.bubble:.0%}")
    return found


def drawing(plan: Plan) -> str:
    """Time runs to the right, and a pass shows its micro-batch."""
    pipeline = shortened(plan.pipeline)
    rows = timeline(plan.schedule, pipeline, plan.stage_costs)
    scale = min(_WIDTH, 6 * sum(map(len, rows))) / max(slots[-1][1] for slots in rows)
    lines = [
        f"{plan.parallel.schedule} over {pipeline.micro_batches} of "
        f"{plan.pipeline.micro_batches} micro-batch(es): 0-9 forward, a-j backward, . waiting"
    ]
    for rank, slots in list(enumerate(rows))[:: -(-len(rows) // _ROWS)]:
        line = ""
        for start, end, (kind, i, _) in slots:
            mark = ("0123456789" if kind == Kind.FORWARD else "abcdefghij")[i % 10]
            line = line.ljust(round(start * scale), ".").ljust(round(end * scale), mark)
        lines.append(f"pp {rank:<3} {line}")
    return "\n".join(lines)

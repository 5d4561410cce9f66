"""A plan as a table, as flags, as a drawing of its schedule, and as JSON."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, astuple
from typing import Any

from rich import box
from rich.table import Table

from polyshard.core.pipeline.schedules import Kind, timeline
from polyshard.tools.planner.estimate import Layout, shortened
from polyshard.tools.planner.search import UNITS, in_units
from polyshard.training.summary import describe

_WIDTH, _ROWS = 72, 16  # of the drawing


def settings(layout: Layout) -> dict[str, Any]:
    parallel = layout.parallel.model_dump(
        include={"tp", "pp", "dp", "schedule", "sequence", "zero"}
    )
    return parallel | {"micro_batch_size": layout.micro_batch_size, "recompute": layout.recompute}


def flags(layout: Layout) -> str:
    words = [f"--{axis} {degree}" for axis, degree in layout.parallel.degrees.items()]
    for key, value in list(settings(layout).items())[3:]:
        section = "parallel" if hasattr(layout.parallel, key) else "train"
        words.append(f"{section}.{key}={str(value).lower()}")
    return " ".join(words)


def stages(layout: Layout) -> list[str]:
    return [describe(blocks, layout.work.spec.prefix) for blocks in layout.placement.stages]


def as_json(layout: Layout) -> dict[str, Any]:
    figures = {"memory": asdict(layout.memory), "traffic": asdict(layout.traffic)}
    rest = {"bubble": layout.bubble, "stages": stages(layout), "flags": flags(layout)}
    return settings(layout) | figures | rest


def table(layouts: Sequence[Layout]) -> Table:
    unit = re.sub(r"[\d.]", "", in_units(max(layout.memory.peak for layout in layouts)))
    size = 1024 ** UNITS.index(unit)
    names = "tp pp dp zero micro also weights grads optim activ peak sent bubble"
    caption = f"{unit} on the fullest rank, and sent in a step. i: interleaved, r: recomputed"
    found = Table(caption=caption, box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for name in names.split():
        found.add_column(name, justify="right")
    for layout in layouts:
        parallel = layout.parallel
        numbers = *parallel.degrees.values(), parallel.zero, layout.micro_batch_size
        also = "i" * (layout.pipeline.chunks > 1) + "r" * bool(layout.recompute)
        sizes = (f"{n / size:.1f}" for n in (*astuple(layout.memory), sum(astuple(layout.traffic))))
        found.add_row(*map(str, numbers), also, *sizes, f"{layout.bubble:.0%}")
    return found


def drawing(layout: Layout) -> str:
    """Time runs to the right, and a pass shows its micro-batch."""
    pipeline = shortened(layout.pipeline)
    rows = timeline(layout.schedule, pipeline, layout.stage_costs)
    scale = min(_WIDTH, 6 * sum(map(len, rows))) / max(slots[-1][1] for slots in rows)
    lines = [
        f"{layout.parallel.schedule} over {pipeline.micro_batches} of "
        f"{layout.pipeline.micro_batches} micro-batch(es): 0-9 forward, a-j backward, . waiting"
    ]
    for rank, slots in list(enumerate(rows))[:: -(-len(rows) // _ROWS)]:
        line = ""
        for start, end, (kind, i, _) in slots:
            mark = ("0123456789" if kind == Kind.FORWARD else "abcdefghij")[i % 10]
            line = line.ljust(round(start * scale), ".").ljust(round(end * scale), mark)
        lines.append(f"pp {rank:<3} {line}")
    return "\n".join(lines)

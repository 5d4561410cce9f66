"""What a schedule holds at once and how long it takes, from a short run of it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from polyshard.core.pipeline.schedules import (
    Kind,
    Passes,
    Pipeline,
    Schedule,
    gpipe,
    is_split,
    timeline,
)


def shortened(pipeline: Pipeline) -> Pipeline:
    """Without whole rounds of its steady state, which all take the same time and memory."""
    ranks, _, count = pipeline
    return pipeline._replace(micro_batches=min(count, 2 * ranks + count % ranks))


def most_held(schedule: Schedule, pipeline: Pipeline, rank: int, sizes: Sequence[int]) -> int:
    """`sizes` has what one micro-batch leaves in each of the rank's chunks, then what it leaves
    between the halves of a split backward pass, and last the size of the rank's gradients.
    """
    peaks = _in_flight(schedule, pipeline if schedule is gpipe else shortened(pipeline), rank)
    return max(sum(n * size for n, size in zip(counts, sizes, strict=True)) for counts in peaks)


@functools.cache
def _in_flight(schedule: Schedule, pipeline: Pipeline, rank: int) -> set[tuple[int, ...]]:
    """The micro-batches in each of those states, at the moments when they may be the most."""
    counts, last, has_gradients = [0] * (pipeline.chunks + 1), None, False
    peaks = {(*counts, 1)}
    passes = schedule(pipeline, rank)
    for kind, _, stage in passes:
        if (last, kind) in ((Kind.FORWARD, Kind.BACKWARD), (Kind.BACKWARD, Kind.WEIGHTS)):
            peaks.add((*counts, has_gradients))
        counts[stage // pipeline.ranks] += {Kind.FORWARD: 1, Kind.BACKWARD: -1}.get(kind, 0)
        counts[-1] += {Kind.BACKWARD: is_split(passes), Kind.WEIGHTS: -1}.get(kind, 0)
        last, has_gradients = kind, has_gradients or kind == passes[-1].kind
    return peaks


@functools.lru_cache(maxsize=64)
def duration(schedule: Schedule, pipeline: Pipeline, costs: tuple[Passes, ...]) -> float:
    short = shortened(pipeline)
    end = max(slots[-1][1] for slots in timeline(schedule, short, costs))
    slowest = max(sum(map(sum, costs[rank :: short.ranks])) for rank in range(short.ranks))
    return end + (pipeline.micro_batches - short.micro_batches) * slowest

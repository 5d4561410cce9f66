"""What a schedule holds at once and how long it takes, from a short run of it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from polyshard.core.pipeline.schedules import Kind, Passes, Pipeline, Schedule, gpipe, timeline


def shortened(pipeline: Pipeline) -> Pipeline:
    """Without whole rounds of its steady state, which all take the same time and memory."""
    ranks, _, count = pipeline
    return pipeline._replace(micro_batches=min(count, 2 * ranks + count % ranks))


def most_held(schedule: Schedule, pipeline: Pipeline, rank: int, sizes: Sequence[int]) -> int:
    """`sizes` has what one micro-batch leaves in each of the rank's chunks, and then what it leaves
    between the halves of a split backward pass.
    """
    peaks = _in_flight(schedule, pipeline if schedule is gpipe else shortened(pipeline), rank)
    return max(sum(n * size for n, size in zip(counts, sizes, strict=True)) for counts in peaks)


@functools.cache
def _in_flight(schedule: Schedule, pipeline: Pipeline, rank: int) -> set[tuple[int, ...]]:
    """The micro-batches in each of those states, at the moments when they may be the most."""
    counts, peaks, last = [0] * (pipeline.chunks + 1), set(), None
    passes = schedule(pipeline, rank)
    is_split = passes[-1].kind == Kind.WEIGHTS
    for kind, _, stage in passes:
        if (last, kind) in ((Kind.FORWARD, Kind.BACKWARD), (Kind.BACKWARD, Kind.WEIGHTS)):
            peaks.add(tuple(counts))
        counts[stage // pipeline.ranks] += {Kind.FORWARD: 1, Kind.BACKWARD: -1}.get(kind, 0)
        counts[-1] += {Kind.BACKWARD: is_split, Kind.WEIGHTS: -1}.get(kind, 0)
        last = kind
    return peaks


@functools.lru_cache(maxsize=64)
def duration(schedule: Schedule, pipeline: Pipeline, costs: tuple[Passes, ...]) -> float:
    short = shortened(pipeline)
    end = max(slots[-1][1] for slots in timeline(schedule, short, costs))
    slowest = max(sum(map(sum, costs[rank :: short.ranks])) for rank in range(short.ranks))
    return end + (pipeline.micro_batches - short.micro_batches) * slowest

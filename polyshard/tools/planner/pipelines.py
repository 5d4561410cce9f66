"""A pipeline schedule's peak memory and duration, found by simulating a short run of it."""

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
    """Drop whole rounds of the pipeline's steady state, which all take the same time and memory."""
    ranks, _, count = pipeline
    return pipeline._replace(micro_batches=min(count, 2 * ranks + count % ranks))


def most_held(
    schedule: Schedule,
    pipeline: Pipeline,
    rank: int,
    *,
    kept: Sequence[int],
    deferred: int,
    gradients: int,
) -> int:
    """Return the most bytes of activations and gradients that a rank holds at once.

    One micro-batch leaves `kept[i]` bytes in the rank's chunk i, and `deferred` between the halves
    of a split backward pass. `gradients` is the size of the rank's gradients, once it has any.
    """
    sizes = [*kept, deferred, gradients]
    peaks = _in_flight(schedule, pipeline if schedule is gpipe else shortened(pipeline), rank)
    return max(sum(n * size for n, size in zip(counts, sizes, strict=True)) for counts in peaks)


@functools.cache
def _in_flight(schedule: Schedule, pipeline: Pipeline, rank: int) -> set[tuple[int, ...]]:
    """Return how many of each of `most_held`'s sizes are held, at every possible peak."""
    passes = schedule(pipeline, rank)
    splits_backward = is_split(passes)
    kept = [0] * pipeline.chunks
    deferred = gradients = 0
    previous = None
    peaks = {(*kept, 0, 1)}
    for kind, _, stage in passes:
        if (previous, kind) in ((Kind.FORWARD, Kind.BACKWARD), (Kind.BACKWARD, Kind.WEIGHTS)):
            peaks.add((*kept, deferred, gradients))
        chunk = stage // pipeline.ranks
        if kind == Kind.FORWARD:
            kept[chunk] += 1
        elif kind == Kind.BACKWARD:
            kept[chunk] -= 1
            if splits_backward:
                deferred += 1
        elif kind == Kind.WEIGHTS:
            deferred -= 1
        if kind == passes[-1].kind:  # the kind of pass that computes the weights' gradients
            gradients = 1
        previous = kind
    return peaks


@functools.lru_cache(maxsize=64)
def duration(schedule: Schedule, pipeline: Pipeline, costs: tuple[Passes, ...]) -> float:
    """Return the seconds that a schedule takes, from the `costs` of each stage's passes."""
    short = shortened(pipeline)
    end = max(slots[-1][1] for slots in timeline(schedule, short, costs))
    slowest = max(sum(map(sum, costs[rank :: short.ranks])) for rank in range(short.ranks))
    return end + (pipeline.micro_batches - short.micro_batches) * slowest

"""Pipeline schedules: pure functions that order each rank's forward and backward passes.

GPipe and 1F1B leave a bubble of (pp - 1) / micro-batches, which interleaving divides by `chunks`.
Zero-bubble leaves a third of it, by putting off the weights' gradients.
Rank r of n holds stages r, r + n and so on, `chunks` of them. A schedule says nothing of messages:
`actions` derives those, in an order that cannot deadlock even if every send blocks.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from polyshard.core.parallel.sharding import divide


class Kind(enum.IntEnum):
    RECV_INPUT = enum.auto()
    FORWARD = enum.auto()
    SEND_OUTPUT = enum.auto()
    RECV_GRAD = enum.auto()
    BACKWARD = enum.auto()
    SEND_GRAD = enum.auto()
    WEIGHTS = enum.auto()  # their gradients, which BACKWARD leaves out in a schedule that has this


class Action(NamedTuple):
    kind: Kind
    micro_batch: int
    stage: int


class Pipeline(NamedTuple):
    ranks: int
    chunks: int
    micro_batches: int


class Passes(NamedTuple):
    """The time that one micro-batch takes in one stage."""

    forward: float = 1
    backward: float = 1
    weights: float = 1  # the rest of the backward pass, which a schedule may put off


Schedule: TypeAlias = Callable[[Pipeline, int], list[Action]]  # the passes of one rank
Timeline: TypeAlias = list[list[tuple[float, float, Action]]]  # each rank's, with start and end


def forward_only(pipeline: Pipeline, rank: int) -> list[Action]:
    return _passes(pipeline, rank, Kind.FORWARD)


def backward_only(pipeline: Pipeline, rank: int) -> list[Action]:
    return _passes(pipeline, rank, Kind.BACKWARD)


def gpipe(pipeline: Pipeline, rank: int) -> list[Action]:
    """Run every forward pass, then every backward pass."""
    return forward_only(pipeline, rank) + backward_only(pipeline, rank)


def one_f_one_b(pipeline: Pipeline, rank: int) -> list[Action]:
    """Fill the pipeline, then alternate. With several chunks this is the interleaved schedule."""
    forwards, backwards = forward_only(pipeline, rank), backward_only(pipeline, rank)
    ahead = pipeline.ranks - 1 - rank
    if pipeline.chunks > 1:
        ahead = 2 * ahead + (pipeline.chunks - 1) * len(_rounds(pipeline)[0])
    steady = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
    return forwards[:ahead] + steady + backwards[len(steady) // 2 :]


def zero_bubble(pipeline: Pipeline, rank: int) -> list[Action]:
    """Run 1F1B, but have rank r compute the weights' gradients r micro-batches late.

    This is ZB-H1 of Qi et al. (2024). Every rank holds as many micro-batches as 1F1B's first does.
    """
    passes, waiting = [], []
    for action in one_f_one_b(pipeline, rank):
        passes.append(action)
        if action.kind == Kind.BACKWARD:
            waiting.append(action._replace(kind=Kind.WEIGHTS))
            if len(waiting) > rank:
                passes.append(waiting.pop(0))
    return passes + waiting


SCHEDULES: dict[str, Schedule] = {
    "1f1b": one_f_one_b,
    "gpipe": gpipe,
    "interleaved": one_f_one_b,
    "zero-bubble": zero_bubble,
}


def is_split(passes: Sequence[Action]) -> bool:
    """Whether a rank's passes compute the weights' gradients apart."""
    return bool(passes) and passes[-1].kind == Kind.WEIGHTS


def _rounds(pipeline: Pipeline) -> list[range]:
    """Group the micro-batches that go through a chunk together: enough to keep all ranks busy."""
    return divide(pipeline.micro_batches, max(1, pipeline.micro_batches // pipeline.ranks))


def _passes(pipeline: Pipeline, rank: int, kind: Kind) -> list[Action]:
    stages = range(rank, pipeline.ranks * pipeline.chunks, pipeline.ranks)
    stages = stages if kind == Kind.FORWARD else stages[::-1]
    return [Action(kind, i, stage) for each in _rounds(pipeline) for stage in stages for i in each]


def timeline(schedule: Schedule, pipeline: Pipeline, costs: Sequence[Passes] = ()) -> Timeline:
    """Simulate when each pass runs, given each stage's `costs`, which by default are all alike."""
    costs = costs or [Passes()] * (pipeline.ranks * pipeline.chunks)
    queues = [schedule(pipeline, rank) for rank in range(pipeline.ranks)]
    slots: Timeline = [[] for _ in queues]
    ends: dict[tuple[Kind, int, int], float] = {}
    takes = [{Kind.FORWARD: f, Kind.BACKWARD: b + w} for f, b, w in costs]
    if is_split(queues[0]):
        takes = [{Kind.FORWARD: f, Kind.BACKWARD: b, Kind.WEIGHTS: w} for f, b, w in costs]
    waking = set(range(pipeline.ranks))
    while waking:
        rank = waking.pop()
        queue, done = queues[rank], slots[rank]
        while len(done) < len(queue):
            kind, i, stage = action = queue[len(done)]
            direction = 1 if kind == Kind.FORWARD else -1
            waits = kind != Kind.WEIGHTS and 0 <= stage - direction < len(costs)
            if (start := ends.get((kind, i, stage - direction)) if waits else 0) is None:
                break
            start = max(start, done[-1][1]) if done else start
            ends[action] = start + takes[stage][kind]
            done.append((start, ends[action], action))
            waking.add((rank + direction) % pipeline.ranks)
    assert len(ends) == sum(map(len, queues)), "the schedule waits for itself"
    return slots


@functools.lru_cache(maxsize=16)
def actions(schedule: Schedule, pipeline: Pipeline) -> list[list[Action]]:
    """Return each rank's passes and messages, in order.

    Both ends list a message at the moment of the timeline when it becomes ready. So all lists
    follow one order, and the earliest message not yet delivered always finds both ends waiting.
    """
    ranks, stages = pipeline.ranks, pipeline.ranks * pipeline.chunks
    keyed: list[list[tuple[tuple[float, ...], Action]]] = [[] for _ in range(ranks)]
    for rank, slots in enumerate(timeline(schedule, pipeline)):
        for start, end, action in slots:
            keyed[rank].append(((start, 2), action))
            kind, i, stage = action
            other = stage + (1 if kind == Kind.FORWARD else -1)
            if kind != Kind.WEIGHTS and 0 <= other < stages:
                moment = end, min(stage, other) % 2, rank  # even links at once, then odd ones
                keyed[rank].append((moment, Action(Kind(kind + 1), i, stage)))
                keyed[other % ranks].append((moment, Action(Kind(kind - 1), i, other)))
    return [[action for _, action in sorted(pairs)] for pairs in keyed]

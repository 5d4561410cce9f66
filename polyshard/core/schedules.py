"""Pipeline schedules: pure functions from (stage, stages, micro-batches) to a list of actions.

A send may block until its receiver is ready, so neighbours must list their exchanges in one
order.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeAlias


class Kind(enum.Enum):
    RECV_INPUT = enum.auto()
    FORWARD = enum.auto()
    SEND_OUTPUT = enum.auto()
    RECV_GRAD = enum.auto()
    BACKWARD = enum.auto()
    SEND_GRAD = enum.auto()


class Action(NamedTuple):
    kind: Kind
    micro_batch: int


Schedule: TypeAlias = Callable[[int, int, int], list[Action]]


def forward_only(stage: int, stages: int, count: int) -> list[Action]:
    kinds = (Kind.RECV_INPUT, Kind.FORWARD, Kind.SEND_OUTPUT)
    return _trim([Action(kind, i) for i in range(count) for kind in kinds], stage, stages)


def backward_only(stage: int, stages: int, count: int) -> list[Action]:
    kinds = (Kind.RECV_GRAD, Kind.BACKWARD, Kind.SEND_GRAD)
    return _trim([Action(kind, i) for i in range(count) for kind in kinds], stage, stages)


def gpipe(stage: int, stages: int, count: int) -> list[Action]:
    """Every forward pass, then every backward pass."""
    return forward_only(stage, stages, count) + backward_only(stage, stages, count)


def one_f_one_b(stage: int, stages: int, count: int) -> list[Action]:
    """Fill the pipeline, then alternate: a stage holds at most `stages - stage` micro-batches."""
    warmup = stages - stage - 1
    actions = forward_only(stage, stages, warmup)
    actions.append(Action(Kind.RECV_INPUT, warmup))
    for i in range(count):
        actions += [
            Action(Kind.FORWARD, warmup + i),
            Action(Kind.SEND_OUTPUT, warmup + i),
            Action(Kind.RECV_GRAD, i),
            Action(Kind.BACKWARD, i),
            # The previous stage sends its next output before it takes this gradient.
            Action(Kind.RECV_INPUT, warmup + i + 1),
            Action(Kind.SEND_GRAD, i),
        ]
    return _trim([action for action in actions if action.micro_batch < count], stage, stages)


SCHEDULES: dict[str, Schedule] = {"1f1b": one_f_one_b, "gpipe": gpipe}


def _trim(actions: list[Action], stage: int, stages: int) -> list[Action]:
    """Without the exchanges that would reach past either end of the pipeline."""
    absent: set[Kind] = set()
    if stage == 0:
        absent |= {Kind.RECV_INPUT, Kind.SEND_GRAD}
    if stage == stages - 1:
        absent |= {Kind.SEND_OUTPUT, Kind.RECV_GRAD}
    return [action for action in actions if action.kind not in absent]

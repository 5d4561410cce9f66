"""Schedules under the harshest transport: a send waits until its receiver asks for it."""

import itertools
from collections import deque

import pytest

from polyshard.core.pipeline.schedules import (
    Action,
    Kind,
    Pipeline,
    actions,
    gpipe,
    one_f_one_b,
    timeline,
    zero_bubble,
)

PARTNERS = {Kind.SEND_OUTPUT: (1, Kind.RECV_INPUT), Kind.SEND_GRAD: (-1, Kind.RECV_GRAD)}


def completes(lists):
    queues, moved = [deque(each) for each in lists], True
    while moved:
        moved = False
        for queue in filter(None, queues):
            kind, i, stage = queue[0]
            if kind in PARTNERS:
                offset, partner = PARTNERS[kind]
                other = queues[(stage + offset) % len(queues)]
                if not other or other[0] != (partner, i, stage + offset):
                    continue
                other.popleft()
            elif kind not in (Kind.FORWARD, Kind.BACKWARD, Kind.WEIGHTS):
                continue
            queue.popleft()
            moved = True
    return not any(queues)


@pytest.mark.parametrize(
    ("schedule", "chunks"), [(gpipe, 1), (zero_bubble, 1), *((one_f_one_b, n) for n in (1, 2, 3))]
)
def test_no_deadlock_and_every_action_once_in_order(schedule, chunks):
    small = itertools.product(range(min(chunks, 2), 8), range(1, 16))
    for ranks, count in [*small, *itertools.product((16, 33, 64), (1, 5, 64, 70))]:
        lists = actions(schedule, Pipeline(ranks, chunks, count))
        assert completes(lists), (ranks, count)
        seen = {}
        for rank, each in enumerate(lists):
            for kind, i, stage in each:
                assert stage % ranks == rank
                seen.setdefault((i, stage), []).append(kind)
        assert len(seen) == count * ranks * chunks
        for (_, stage), kinds in seen.items():
            absent = {Kind.RECV_INPUT, Kind.SEND_GRAD} if stage == 0 else set()
            absent |= {Kind.SEND_OUTPUT, Kind.RECV_GRAD} if stage == ranks * chunks - 1 else set()
            absent |= set() if schedule is zero_bubble else {Kind.WEIGHTS}
            assert kinds == [kind for kind in Kind if kind not in absent]


def test_the_simulator_finds_the_deadlock_of_sending_the_gradient_first():
    naive = [Action(kind, i, 1) for i in range(2) for kind in (Kind.RECV_INPUT, Kind.SEND_GRAD)]
    assert not completes([actions(one_f_one_b, Pipeline(2, 1, 2))[0], naive])


def test_1f1b_holds_few_micro_batches():
    for rank in range(4):
        passes = one_f_one_b(Pipeline(4, 1, 20), rank)
        held = itertools.accumulate(1 if kind == Kind.FORWARD else -1 for kind, _, _ in passes)
        assert max(held) == 4 - rank


@pytest.mark.parametrize("chunks", [1, 2, 4])
def test_interleaving_divides_the_bubble(chunks):
    end = timeline(one_f_one_b, Pipeline(4, chunks, 16))[0][-1][1]
    assert end / (3 * 16 * chunks) - 1 == pytest.approx((4 - 1) / 16 / chunks)


@pytest.mark.parametrize(("pp", "count"), [(2, 4), (4, 8), (16, 32)])
def test_zero_bubble_leaves_a_third_of_the_bubble(pp, count):
    def idle(schedule):
        return max(slots[-1][1] for slots in timeline(schedule, Pipeline(pp, 1, count))) - 3 * count

    assert idle(one_f_one_b) == 3 * idle(zero_bubble) == 3 * (pp - 1)


def test_zero_bubble_holds_as_many_micro_batches_as_there_are_ranks():
    change = {Kind.FORWARD: 1, Kind.BACKWARD: 0, Kind.WEIGHTS: -1}
    for rank in range(4):
        passes = zero_bubble(Pipeline(4, 1, 20), rank)
        assert max(itertools.accumulate(change[kind] for kind, _, _ in passes)) == 4

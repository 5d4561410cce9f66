"""Schedules under the harshest transport: a send waits until its receiver asks for it."""

import itertools

import pytest

from polyshard.core.schedules import SCHEDULES, Action, Kind, one_f_one_b

PARTNERS = {Kind.SEND_OUTPUT: (1, Kind.RECV_INPUT), Kind.SEND_GRAD: (-1, Kind.RECV_GRAD)}


def completes(lists):
    queues = [list(actions) for actions in lists]
    while any(queues):
        before = sum(map(len, queues))
        for stage, queue in enumerate(queues):
            if queue and queue[0].kind in (Kind.FORWARD, Kind.BACKWARD):
                queue.pop(0)
            elif queue and queue[0].kind in PARTNERS:
                offset, kind = PARTNERS[queue[0].kind]
                if queues[stage + offset][:1] == [Action(kind, queue[0].micro_batch)]:
                    queue.pop(0)
                    queues[stage + offset].pop(0)
        if sum(map(len, queues)) == before:
            return False
    return True


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_deadlock_and_every_action_once_in_order(name):
    for stages, count in itertools.product(range(1, 9), range(1, 13)):
        lists = [SCHEDULES[name](stage, stages, count) for stage in range(stages)]
        assert completes(lists), (stages, count)
        for stage, actions in enumerate(lists):
            absent = {Kind.RECV_INPUT, Kind.SEND_GRAD} if stage == 0 else set()
            absent |= {Kind.SEND_OUTPUT, Kind.RECV_GRAD} if stage == stages - 1 else set()
            for i in range(count):
                assert [k for k, at in actions if at == i] == [k for k in Kind if k not in absent]


def test_the_simulator_finds_the_deadlock_of_sending_the_gradient_first():
    naive = [Action(kind, i) for i in range(2) for kind in (Kind.RECV_INPUT, Kind.SEND_GRAD)]
    assert not completes([one_f_one_b(0, 2, 2), naive])


def test_1f1b_holds_few_micro_batches():
    for stage in range(4):
        change = {Kind.FORWARD: 1, Kind.BACKWARD: -1}
        held = itertools.accumulate(change.get(kind, 0) for kind, _ in one_f_one_b(stage, 4, 20))
        assert max(held) == 4 - stage

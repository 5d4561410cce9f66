"""Communication between real processes."""

import time

import numpy as np
import pytest

from polyshard_conformance.checks import assert_close, random

pytestmark = pytest.mark.slow


def _collectives(mesh):
    ops, results = mesh.backend, []
    for group in (mesh.tp, mesh.pp, mesh.tp):  # back to the first: no state may leak between them

        def strided():
            return ops.permute(ops.tensor(random(3, 4, seed=mesh.rank)), [1, 0])[1:]

        outputs = (
            group.all_reduce(strided()),
            group.all_gather(strided()),
            group.broadcast(strided(), 1),
        )
        results.append((group.ranks, [ops.numpy(x) for x in outputs]))
    return results


def test_collectives_stay_within_their_group(ranks):
    for rank, results in enumerate(ranks.run("tp=2,pp=2", _collectives)):
        assert results[0][0] == ((0, 1), (2, 3))[rank // 2]
        assert results[1][0] == ((0, 2), (1, 3))[rank % 2]
        for members, (total, gathered, broadcast) in results:
            each = np.stack([random(3, 4, seed=member).T[1:] for member in members])
            assert_close(total, each.sum(0))
            assert np.array_equal(gathered, each)
            assert np.array_equal(broadcast, each[1])


def _other_types(mesh):
    ops, tp = mesh.backend, mesh.tp
    half = ops.tensor(np.array([1.5, 100.0], np.float16))
    total = tp.all_reduce(half)
    assert total.dtype == half.dtype
    counts = tp.all_reduce(ops.tensor(np.array([[2**40 + tp.rank, 1]])))
    assert ops.numpy(counts).tolist() == [[2**41 + 1, 2]]
    return ops.numpy(total), ops.numpy(tp.all_gather(ops.tensor(np.array([2**40 + tp.rank]))))


def test_fp16_and_integers_travel_intact(ranks):
    for total, gathered in ranks.run("tp=2", _other_types):
        assert total.tolist() == [3, 200]
        assert gathered.tolist() == [[2**40], [2**40 + 1]]


BYTES = np.arange(256, dtype=np.uint8).reshape(2, 4, 32)  # each rank's


def _bytes(mesh):
    ops, tp = mesh.backend, mesh.tp
    mine, whole = ops.tensor(BYTES[tp.rank]), ops.byte_parameter((8, 32))
    tp.begin_all_gather(mine, whole)()
    return [ops.numpy(x) for x in (whole, tp.all_gather(mine))]


def test_bytes_are_gathered_intact(ranks):
    for whole, stacked in ranks.run("tp=2", _bytes):
        np.testing.assert_array_equal(whole, BYTES.reshape(8, 32), strict=True)
        np.testing.assert_array_equal(stacked, BYTES, strict=True)


# Row i has what rank i sends to each. In the first, rank 1 gets nothing and rank 2 sends nothing.
TABLES = np.array([[2, 0, 1, 700], [3, 0, 0, 1], [0] * 4, [1, 0, 5, 0]]), np.eye(4, dtype=int)[::-1]


def _all_to_all(mesh):
    ops, tp, results = mesh.backend, mesh.tp, []
    for table in (table[: tp.size, : tp.size] for table in TABLES):
        sent, received = table[tp.rank].tolist(), table[:, tp.rank].tolist()
        x = ops.tensor(random(sum(sent) + 1, 3, seed=tp.rank))
        rows = tp.all_to_all(x[1:] if any(sent) else ops.zeros([0, 3], x), sent, received)
        results.append(ops.numpy(rows) if any(received) else np.zeros(tuple(rows.shape)))
    return results, ops.numpy(tp.all_reduce(ops.tensor(np.ones(1, np.float32)))).item()


@pytest.mark.parametrize("size", [2, 4])
def test_all_to_all_takes_any_counts(ranks, size):
    for rank, (results, total) in enumerate(ranks.run(f"tp={size}", _all_to_all)):
        assert total == size  # and the group is still in step
        for rows, table in zip(results, (x[:size, :size] for x in TABLES), strict=True):
            each = [random(sent.sum() + 1, 3, seed=i)[1:] for i, sent in enumerate(table)]
            parts = [np.split(x, sent.cumsum())[rank] for x, sent in zip(each, table, strict=True)]
            assert_close(rows, np.concatenate(parts), 0)


def _chain(mesh):
    """Send tensors of changing shapes down the pipeline and back. Each receiver adds one."""
    ops, rank = mesh.backend, mesh.pp.rank
    links = [mesh.group("pp", positions=(i, i + 1)) for i in range(3)]
    results = []
    for rows in (3, 700, 1):
        x = ops.permute(ops.tensor(random(200, rows)), [1, 0])
        if rank > 0:
            x = links[rank - 1].recv([rows, 200], x, 0) + 1.0
        if rank < 3:
            links[rank].send(x, 1)
            x = links[rank].recv([rows, 200], x, 1) + 1.0
        if rank > 0:
            links[rank - 1].send(x, 0)
        results.append(ops.numpy(x))
    return results


def test_a_chain_of_sends(ranks):
    for rows, result in zip((3, 700, 1), ranks.run("pp=4", _chain)[0], strict=True):
        assert_close(result, random(200, rows).T + 6)


def _many_groups(mesh):
    ops, totals = mesh.backend, []
    for members in [(0, 1), (2, 3), (0, 3), (1, 2), (0, 1, 2), (1, 3)] * 3:
        group = ops.new_group(members)
        if mesh.rank in members:
            total = group.all_reduce(ops.tensor(np.array([2.0**mesh.rank], np.float32)))
            totals.append((members, ops.numpy(total).item()))
    return totals


def test_groups_made_in_quick_succession_connect_the_right_ranks(ranks):
    for totals in ranks.run("tp=4", _many_groups):
        assert len(totals) >= 9
        assert all(total == sum(2**rank for rank in members) for members, total in totals)


def _late(mesh):
    ops = mesh.backend
    if ops.name == "paddle" and mesh.rank == 0:
        time.sleep(31)  # its gloo gives up after 30 seconds; the others wait for half an hour
    return ops.numpy(mesh.tp.all_reduce(ops.tensor(np.ones(1, np.float32)))).item()


@pytest.mark.long
def test_a_rank_may_keep_another_waiting(ranks):
    assert ranks.run("tp=2", _late) == [2, 2]


def _meanwhile(mesh):
    ops, tp = mesh.backend, mesh.tp
    waits = [
        begin(ops.tensor(random(2, 5, seed=mesh.rank)))
        for begin in (tp.begin_all_reduce, tp.begin_reduce_scatter)
    ]
    told = tp.exchange({"é": "x" * 20 * mesh.rank})
    return [ops.numpy(wait()) for wait in waits], told


def _into_place(mesh):
    ops, tp = mesh.backend, mesh.tp
    whole, x = ops.parameter((4, 3)), ops.tensor(random(2, 3, seed=mesh.rank))
    waits = [tp.begin_all_gather(x, whole)]
    waits += [tp.begin_send(x, 1) if tp.rank == 0 else tp.begin_recv([2, 3], x, 0)]
    _, received = (wait() for wait in waits)
    return ops.numpy(whole), ops.numpy(received if tp.rank else x)


def test_gathering_into_a_parameter_while_a_message_travels(ranks):
    for whole, message in ranks.run("tp=2", _into_place):
        assert_close(whole, np.concatenate([random(2, 3, seed=0), random(2, 3, seed=1)]), 0)
        assert_close(message, random(2, 3, seed=0), 0)


def test_collectives_that_are_begun_and_awaited_later(ranks):
    total = random(2, 5, seed=0) + random(2, 5, seed=1)
    for rank, ((whole, mine), told) in enumerate(ranks.run("tp=2", _meanwhile)):
        assert_close(whole, total)
        assert_close(mine, total[rank])
        assert told == [{"é": ""}, {"é": "x" * 20}]

"""What a decoding step asks of a backend: attention over pages, and capture if it has that."""

import numpy as np
import pytest

from polyshard.core.errors import Uncapturable
from polyshard.tools.doctor.kernel_checks import TOLERANCES
from polyshard_conformance.checks import assert_close, random
from polyshard_conformance.paged_cases import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"width {case.dim}")
def test_paged_attention_equals_fp64(ops, case):
    for precision in ops.precisions():
        case.check(ops, precision, TOLERANCES[precision])


def captured(ops, function, inputs, held=()):
    """Capture `function`, or skip the test if the backend captures nothing on this device."""
    with ops.no_grad():
        try:
            ops.capture(lambda x: [x + x], [random(1, 1)], [])
        except Uncapturable as reason:
            pytest.skip(str(reason))
        return ops.capture(function, inputs, held)


def test_a_replay_reads_its_inputs_and_held_memory_anew_and_runs_no_python(ops):
    weight, pool, calls = ops.tensor(random(5, 8)), ops.tensor(random(4, 5)), []

    def step(x, rows, bias):
        calls.append(None)
        y = ops.linear(x, weight) + bias
        return y, ops.take_rows(ops.put_rows(pool, rows, y), rows * 0 + 1) * 2

    def inputs(seed):
        return random(2, 8, seed=seed), np.array([seed, 0]), random(1, 5, seed=seed)

    x, *arrays = inputs(1)
    replay = captured(ops, step, [ops.tensor(x), *arrays], [weight, pool])
    calls.clear()
    for seed in (1, 2, 3):
        ops.assign(weight, values := random(5, 8, seed=seed))
        x, rows, bias = inputs(seed)
        expected = ops.numpy(pool).copy()
        expected[rows] = x @ values.T + bias
        y, doubled = map(ops.numpy, replay(ops.tensor(x), rows, bias))
        assert_close(y, expected[rows])
        assert_close(doubled, 2 * expected[[1, 1]])
        assert_close(ops.numpy(pool), expected)
    assert not calls


def test_outputs_outlast_the_calls_of_other_replays(ops):
    x = random(64, 64)
    first = captured(ops, lambda x: [(x * 2 + 1) * 3], [x])
    second = captured(ops, lambda x: [x * 5], [x])
    (kept,) = second(x)
    assert_close(ops.numpy(first(-x)[0]), (1 - 2 * x) * 3)
    assert_close(ops.numpy(kept), 5 * x)


def test_an_input_may_change_as_soon_as_a_replay_has_returned(ops):
    pool = ops.tensor(np.zeros((50, 1), np.float32))
    rows, values = np.zeros(1, np.int64), np.zeros((1, 1), np.float32)

    def store(rows, values):
        return [ops.take_rows(ops.put_rows(pool, rows, values), rows)]

    replay = captured(ops, store, [rows, values], [pool])
    for i in range(50):
        rows[:], values[:] = i, i
        replay(rows, values)
    assert ops.numpy(pool)[:, 0].tolist() == list(range(50))


def test_host_work_is_refused_and_spoils_no_later_capture(ops):
    x = random(2, 3)
    for function in lambda y: [y * float(ops.numpy(y).sum())], lambda y: [y + ops.tensor(x)]:
        with pytest.raises(Uncapturable):
            ops.capture(function, [x], [])
    assert_close(ops.numpy(captured(ops, lambda y: [y * 2], [x])(-x)[0]), -2 * x)

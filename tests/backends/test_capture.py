"""On a CPU, the replay of a captured function gives what a direct call gives."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import polyshard
from polyshard.core import nf4
from polyshard.core.errors import Uncapturable
from polyshard.core.kernels.documents import Documents
from polyshard.core.kernels.grouped import Segments
from polyshard.core.kernels.paged import PAGE, Pages
from polyshard.core.kernels.recurrence import Operands
from polyshard.core.parallel import mappings
from polyshard.core.parallel.sharding import Split
from polyshard.generation.sampling import Sampler
from polyshard.generation.settings import Generation
from polyshard.models.spec import gated
from tests.backends.test_cpu_kernels import packed_rows
from tests.generation.test_sampling import Draw

ROWS, WIDTH, HEADS, DIM = 3, 48, 4, 16
TOLERANCES = {"fp32": 1e-5, "bf16": 3e-2, "fp16": 4e-3}  # of the largest value


def weights(ops, *shapes, precision="fp32"):
    rng, made = np.random.default_rng(0), [ops.parameter(shape, precision) for shape in shapes]
    for x in made:
        ops.assign(x, rng.normal(0, 0.3, tuple(x.shape)).astype(np.float32))
    return made


def floats(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_replays(ops, replay, function, inputs, tolerance=1e-5):
    found = replay(*inputs)
    with ops.no_grad():
        expected = function(*(ops.tensor(x) if isinstance(x, np.ndarray) else x for x in inputs))
    for x, y in zip(found, expected, strict=True):
        assert (x.dtype, tuple(x.shape)) == (y.dtype, tuple(y.shape))
        x, y = ops.numpy(x), ops.numpy(y)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max())


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_dense_decoder_is_one_call_into_c(mesh, ops, precision):
    if precision not in ops.precisions():
        pytest.skip(f"{ops.name} has no {precision} on a CPU")
    inner, pool = HEADS * DIM, (8 * PAGE, 2, DIM)
    shapes = (20, WIDTH), (WIDTH,), (2 * inner, WIDTH), (WIDTH, inner), (PAGE, DIM), pool, pool
    held = table, gain, w_in, w_out, angles, keys, values = weights(
        ops, *shapes, precision=precision
    )
    for x in held:
        ops.freeze(x)
    act = gated(mesh, "silu")  # bound before the capture, as a layer's is

    def step(ids, places, pages, counts):
        x = ops.take_rows(table, ids)
        turn = ops.take_rows(angles, ids).reshape([ROWS, 1, DIM])
        qkv = ops.linear(ops.rms_norm(x, gain, 1e-5), w_in).reshape([ROWS, -1, DIM])
        q, k, v = ops.split(qkv, [HEADS, 2, 2], 1)
        ops.put_rows(keys, places, ops.rope(k, turn, turn))
        ops.put_rows(values.reshape([8 * PAGE, -1]), places, v.reshape([ROWS, -1]))
        y = ops.paged_attention(q, keys, values, Pages(ops, pages, counts), 0.25)
        x = x + ops.linear(y.reshape([ROWS, -1]), w_out) * 0.5
        hidden = act(ops.linear(ops.layer_norm(x, gain, gain, 1e-5), w_in))
        return [ops.add_linear(x * 1, hidden, w_out), ops.widen(x)]

    def inputs(seed):
        rng = np.random.default_rng(seed)
        pages, counts = rng.permutation(8)[:6].reshape(ROWS, 2), rng.integers(1, 2 * PAGE, ROWS)
        places = pages[range(ROWS), (counts - 1) // PAGE] * PAGE + (counts - 1) % PAGE
        return rng.integers(0, PAGE, ROWS), places, pages.astype(np.int32), counts.astype(np.int32)

    replay = ops.capture(step, inputs(0), held)
    assert len(replay.calls) == 1
    for seed in (1, 2, 3):
        assert_replays(ops, replay, step, inputs(seed), TOLERANCES[precision])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_other_operation_replays(ops, precision):
    if precision not in ops.precisions():
        pytest.skip(f"{ops.name} has no {precision} on a CPU")
    (stack,) = held = weights(ops, (4 * 8, WIDTH), precision=precision)

    def step(x, ids):
        x, names = ops.cast(x, stack), "exp tanh sigmoid relu silu gelu gelu_tanh softmax"
        wide, segments = ops.widen(x), Segments(ops, ops.histogram(ids, 4))
        stacked = ops.permute(x.reshape([ROWS, 4, -1]), [1, 0, 2])
        return [
            *(getattr(ops, name)(x[:, 1:]) for name in names.split()),
            *(ops.log(x * x + 1), ops.rsqrt(x * x + 1), ops.sum(x, 0), ops.max(x, -1)),
            ops.softplus(wide),
            *(ops.sort(wide), ops.cumsum(wide), ops.argmax(wide), ops.argsort(ops.relu(wide))),
            *(1 - x, -x / 3, 2 / (x * x + 1), x[1] - x[..., :1], x * wide),
            *(ops.cast(x >= 0.5, x), ops.cast(ids < 2, ids), (ids * 7 + 1) // 2 % 3),
            ops.concat([stacked.reshape([ROWS, -1]), ops.zeros([ROWS, 2], x)], 1),
            ops.take_rows(x[:, ::2], ops.arange(2, ids)),
            ops.matmul(stacked, stacked, tb=True),
            ops.matmul(x, x, ta=True),
            ops.grouped_matmul(x, stack, segments, True),
            ops.grouped_matmul(x[:, :8], stack, segments, False),
        ]

    replay = ops.capture(step, [floats(0, ROWS, WIDTH), np.array([0, 1, 2])], held)
    for seed, ids in enumerate([[3, 3, 0], [1, 2, 1]], 1):
        inputs = [floats(seed, ROWS, WIDTH), np.array(ids)]
        assert_replays(ops, replay, step, inputs, TOLERANCES[precision])


def test_products_with_nf4_rows_are_one_call_into_c(ops):
    (stack,) = held = [ops.tensor(packed_rows(4 * 8, WIDTH))]

    def step(x, counts):
        grouped = ops.nf4_grouped_matmul(x, stack, WIDTH, Segments(ops, counts), True)
        return [grouped, ops.nf4_matmul(x, stack, WIDTH, True), ops.dequantise(stack, WIDTH, x)]

    replay = ops.capture(step, [floats(0, ROWS, WIDTH), np.array([1, 1, 1, 0])], held)
    assert len(replay.calls) == 1
    assert_replays(ops, replay, step, [floats(1, ROWS, WIDTH), np.array([0, 2, 0, 1])])


@pytest.mark.parametrize("tb", [True, False])
def test_a_stack_in_nf4_is_dequantised_in_parts_that_have_rows(ops, monkeypatch, tb):
    monkeypatch.setattr("polyshard.core.kernels.nf4._STACK_PART", 2 * 8 * WIDTH)
    packed, counts = packed_rows(7 * 8, WIDTH), np.array([0, 400, 0, 0, 3, 1, 5])
    x, heights, dequantise = floats(0, 409, WIDTH if tb else 8), [], ops.dequantise
    noting = lambda rows, *others: heights.append(rows.shape[0]) or dequantise(rows, *others)  # noqa: E731
    monkeypatch.setitem(vars(ops), "dequantise", noting)
    segments = Segments(ops, ops.tensor(counts))
    y = ops.nf4_grouped_matmul(ops.tensor(x), ops.tensor(packed), WIDTH, segments, tb)
    matrices = nf4.unpack(packed, WIDTH).reshape(7, 8, -1).repeat(counts, 0).astype(np.float64)
    expected = np.einsum("ri,roi->ro" if tb else "ro,roi->ri", x, matrices)
    np.testing.assert_allclose(ops.numpy(y), expected, rtol=0, atol=1e-5)
    assert heights == [16, 16, 8]


def test_a_recurrent_step_is_one_call_into_c(ops):
    held = weight, tails, states = weights(ops, (WIDTH, 4), (5, 3 * WIDTH), (5, 2 * 8 * 16))
    for x in held:
        ops.freeze(x)

    def step(x, gate, rows):
        x = ops.causal_conv_step(x, weight, None, tails, rows)
        q, k, v = ops.split(x, [8, 8, 32], 1)
        q, k, v = q.reshape([ROWS, 1, 8]), k.reshape([ROWS, 1, 8]), v.reshape([ROWS, 2, 16])
        decay, beta = -ops.exp(gate) * ops.softplus(gate), ops.sigmoid(gate)
        return [ops.silu(ops.recurrence_step(Operands(q, k, v, decay, beta), states, rows))]

    inputs = [floats(0, ROWS, WIDTH), floats(1, ROWS, 2), np.array([4, 0, 2])]
    replay, before = ops.capture(step, inputs, held), [ops.numpy(x).copy() for x in held]
    assert len(replay.calls) == 1
    found = [ops.numpy(x).copy() for x in (*replay(*inputs), *held)]
    for x, old in zip(held, before, strict=True):
        ops.assign(x, old)
    with ops.no_grad():
        for x, y in zip(found, (*step(*map(ops.tensor, inputs)), *held), strict=True):
            np.testing.assert_allclose(x, ops.numpy(y), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_recurrent_layer_trains_in_c_unless_it_is_in_fp64(ops, dtype):
    shapes = (9, 2, 3), (9, 2, 3), (9, 4, 5), (9, 4), (9, 6), (6, 2)
    arrays = [-abs(floats(i, *shape)).astype(dtype) for i, shape in enumerate(shapes)]
    *operands, x, weight = leaves = [ops.detach(ops.tensor(x), requires_grad=True) for x in arrays]
    documents = Documents(ops, [4, 5], x)
    ys = ops.recurrence(Operands(*operands), documents), ops.causal_conv(x, weight, None, documents)
    ops.backward(ys, [ops.detach(y) for y in ys])
    assert all(ops.numpy(ops.grad(leaf)).dtype == dtype for leaf in leaves)
    has_plain_indices = "chunks" in vars(documents), bool(documents._neighbours)
    assert has_plain_indices == (dtype == np.float64,) * 2


def test_memory_is_the_tensors_own_in_any_view(ops):
    (weight,) = weights(ops, (6, 8))
    ops.overwrite(weight, ops.tensor(floats(1, 6, 8)) * 1)
    for x in weight, weight[2:], weight[:, :5], weight[1:, 3:], ops.permute(weight, [1, 0]):
        np.testing.assert_array_equal(ops.memory(x), ops.numpy(x))
    ops.memory(weight)[2, 3] = 7
    assert ops.numpy(weight * 2)[2, 3] == 14


def test_memory_waits_for_a_write_through_a_view(ops):
    pool, x = ops.tensor(np.zeros((4, 2, 256), np.float32)), ops.tensor(floats(0, 512, 512))
    index = ops.tensor(np.array([2]))
    for i in range(1, 6):
        slow = ops.matmul(ops.matmul(x, x), x)[:1] * 0 + i
        ops.put_rows(pool.reshape([4, 512]), index, slow)
        assert (ops.memory(pool)[2] == i).all()


def test_a_replay_sees_weights_change_and_takes_tensors(ops):
    weight, gain = held = weights(ops, (WIDTH, WIDTH), (WIDTH,))

    def step(x):
        derived = ops.concat(ops.split(weight, [8, WIDTH - 8], 0)[::-1], 0) * 2
        x = ops.rms_norm(x, ops.widen(gain) + 1, 1e-5)
        return [ops.linear(x, derived), ops.linear(x[:, :16], weight.reshape([-1, 16]))]

    x = ops.tensor(floats(0, ROWS, WIDTH))
    replay, addresses = ops.capture(step, [x], held), list(map(ops.address, held))
    for seed in (1, 2):
        ops.overwrite(weight, ops.tensor(floats(seed, WIDTH, WIDTH)) * 2)
        ops.assign(gain, floats(seed, WIDTH))
        assert_replays(ops, replay, step, [x * seed])
    assert list(map(ops.address, held)) == addresses
    with pytest.raises(ValueError, match=r"captured for float32 of shape \(3, 48\)"):
        replay(floats(0, 1, WIDTH))


def test_a_weight_with_new_memory_has_a_new_address_and_the_old_memory_lasts(ops):
    (weight,) = weights(ops, (512, 512))
    x = floats(0, 1, 512)
    replay = ops.capture(lambda x: [ops.linear(x, weight)], [x], [weight])
    expected, address = np.array(ops.numpy(replay(x)[0])), ops.address(weight)
    weight.data = ops.tensor(floats(1, 512, 512))
    others = [ops.tensor(floats(2, 512, 512)) for _ in range(3)]  # which would take freed memory
    assert address not in map(ops.address, [weight, *others])
    np.testing.assert_array_equal(ops.numpy(replay(x)[0]), expected)


def test_deeper_steps_and_more_replays_need_no_more_memory_and_it_is_freed_at_once(ops):
    (weight,) = held = weights(ops, (WIDTH, WIDTH))

    def step(depth, x):
        for _ in range(depth):
            x = x + ops.tanh(ops.linear(x, weight)) * 0.1
        return [x]

    def size_of(buffers):
        return sum(size * len(free) for size, free in buffers.free.items())

    x = floats(0, ROWS, WIDTH)
    gc.collect()  # the replays of earlier tests
    gc.disable()
    try:
        shallow = ops.capture(partial(step, 2), [x], held)
        buffers, size = weakref.ref(shallow.buffers), size_of(shallow.buffers)
        deep = ops.capture(partial(step, 20), [x], held)
        assert (deep.buffers, size_of(deep.buffers)) == (buffers(), size)
        assert_replays(ops, deep, partial(step, 20), [x])
        assert_replays(ops, shallow, partial(step, 2), [x])
        del shallow, deep
        assert buffers() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "rule",
    [{}, {"temperature": 0.7, "top_k": 9, "min_p": 0.1}, {"top_p": 0.8, "repetition_penalty": 2.0}],
)
def test_the_sampler_replays(ops, rule):
    spec = SimpleNamespace(vocab_size=500, end_tokens=[])
    sampler = Sampler(ops, Generation(**rule, seed=0, logprobs=True), spec)

    def step(*inputs):
        return [sampler.pick(*inputs)]

    def inputs(seed):
        draws = [Draw(seed + row, list(range(7 * seed, 7 * seed + 9))) for row in range(ROWS)]
        return [floats(seed, ROWS, 500) * 3, *sampler.inputs(draws, ROWS)]

    replay = ops.capture(step, inputs(0), [])
    for seed in range(1, 9):
        assert_replays(ops, replay, step, inputs(seed), 1e-7)


def test_host_work_and_frozen_copies_are_refused(ops):
    weight, other = weights(ops, (WIDTH, WIDTH), (WIDTH, WIDTH))
    x, early = floats(0, ROWS, WIDTH), ops.relu
    refusals = [
        ("values on the host", lambda y: ops.tensor(x)),
        ("values on the host", lambda y: ops.numpy(y)),
        ("values on the host", lambda y: y if y[0, 0] > 0 else -y),
        ("values on the host", lambda y: y * float(y[0, 0])),
        ("neither an input nor held", lambda y: ops.linear(y, other)),
        ("neither an input nor held", lambda y: ops.linear(y, weight * 2)),
        ("by other means", lambda y: ops.overwrite(weight, y)),
        ("more than numbers and slices", lambda y: y[[0, 1]]),
        ("on tensors without values", lambda y: y.sum()),
        ("", early),
    ]
    before = dict(vars(ops))
    for reason, function in refusals:
        with pytest.raises(Uncapturable, match=reason or None):
            ops.capture(lambda y, function=function: [function(y)], [x], [weight])
    assert vars(ops) == before


def test_other_threads_compute_as_usual_while_one_records(ops):
    x, found = floats(0, ROWS, WIDTH), []

    def step(y):
        thread = threading.Thread(target=lambda: found.append(ops.numpy(ops.relu(ops.tensor(x)))))
        thread.start()
        thread.join()
        return [y * 2]

    np.testing.assert_array_equal(ops.numpy(ops.capture(step, [x], [])(x)[0]), x * 2)
    np.testing.assert_array_equal(found[0], x.clip(0))


def test_plain_kernels_and_autocast_capture_nothing(backend, ops):
    x = floats(0, ROWS, WIDTH)
    plain = polyshard.init(backend, device="cpu", kernels="plain").backend
    with pytest.raises(Uncapturable, match="plain"):
        plain.capture(lambda y: [y], [x], [])
    if backend == "torch":
        import torch

        with torch.autocast("cpu"), pytest.raises(Uncapturable, match="autocast"):
            ops.capture(lambda y: [y], [x], [])


@pytest.mark.slow
@pytest.mark.one_backend
def test_without_a_compiler_the_tokens_are_the_same_and_one_line_says_why(backend, mesh, saved):
    source, prompts = str(saved("llama")), [[3, 4, 5], [9]]
    program = (
        f"import polyshard; model = polyshard.load({source!r}, polyshard.init({backend!r}))\n"
        f"for _ in 1, 2: print(polyshard.generate(model, {prompts}, max_new_tokens=9))"
    )
    variables = os.environ | {"CC": "no-such-compiler", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", program], env=variables, capture_output=True, text=True
    )
    expected = polyshard.generate(polyshard.load(source, mesh), prompts, max_new_tokens=9)
    assert done.stdout.splitlines() == [str(expected)] * 2, done.stderr
    assert done.stderr.count("the C compiler no-such-compiler does not run") == 1


def _collectives(mesh):
    ops, tp, split = mesh.backend, mesh.tp, Split.even(5, 2, "features")

    def step(x):
        mine = x[:, : split.widths[tp.rank]]
        return [mappings.gather_from(tp, mine, split), mappings.reduce_from(tp, x * 2)]

    replay = ops.capture(step, [floats(9, ROWS, 3)], [])
    return [ops.numpy(x) for x in replay(floats(tp.rank, ROWS, 3))]


@pytest.mark.one_backend
@pytest.mark.layouts("tp=2")
def test_a_replay_makes_its_collectives(ranks, layout):
    a, b = floats(0, ROWS, 3), floats(1, ROWS, 3)
    for gathered, total in ranks.run(layout, _collectives):
        np.testing.assert_array_equal(gathered, np.concatenate([a, b[:, :2]], 1))
        np.testing.assert_allclose(total, 2 * (a + b), rtol=1e-6)

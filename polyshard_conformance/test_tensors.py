"""The contract's operations against fp64, forward and backward, on every backend."""

import gc
import sys

import numpy as np
import pytest

from polyshard.core.backend import Backend
from polyshard.core.kernels.updates import AdamStep
from polyshard_conformance.checks import assert_close, assert_differentiates_like, leaf, random

X, INDEX = random(5, 6), np.array([4, 0, 4, 2])

OPERATIONS = {  # ours, torch's, inputs
    "concat": (
        lambda ops, a, b: ops.concat([a, b, a], -1),
        lambda t, a, b: t.cat([a, b, a], -1),
        [X, random(5, 2)],
    ),
    "split": (
        lambda ops, x: ops.split(x, [1, 3, 2], -1)[1],
        lambda t, x: x[:, 1:4],
        [X],
    ),
    "permute": (
        lambda ops, x: ops.permute(x, [2, 0, 1]).reshape([4, -1]),
        lambda t, x: x.permute(2, 0, 1).reshape(4, -1),
        [random(2, 3, 4)],
    ),
    "take_rows": (
        lambda ops, x: ops.take_rows(x, ops.tensor(INDEX)),
        lambda t, x: x[INDEX],
        [X],
    ),
    "sum": (lambda ops, x: ops.sum(x, 0), lambda t, x: x.sum(0, keepdim=True), [X]),
    "many sums": (
        lambda ops, x: ops.concat([ops.sum(x, dim).reshape([-1]) for dim in (0, 1, -1)], 0),
        lambda t, x: t.cat([x.sum(dim).flatten() for dim in (0, 1, -1)]),
        [random(2, 200, 180) / 10],
    ),
    "exp": (lambda ops, x: ops.exp(x), lambda t, x: x.exp(), [X]),
    "log": (lambda ops, x: ops.log(x), lambda t, x: x.log(), [X * X + 1]),
    "tanh": (lambda ops, x: ops.tanh(x), lambda t, x: x.tanh(), [X * 9]),
    "default tanh": (Backend.tanh, lambda t, x: x.tanh(), [X * 9]),
    "rsqrt": (lambda ops, x: ops.rsqrt(x), lambda t, x: x.rsqrt(), [X * X + 1]),
    "softmax": (lambda ops, x: ops.softmax(x), lambda t, x: x.softmax(-1), [X * 30]),
    "matmul": (
        lambda ops, a, b: ops.matmul(a, b, ta=True, tb=True),
        lambda t, a, b: a.mT @ b.mT,
        [random(2, 3, 4), random(2, 5, 3)],
    ),
    "linear": (
        lambda ops, x, w, b: ops.linear(x, w, b),
        lambda t, x, w, b: x @ w.T + b,
        [random(2, 3, 6), X, random(5)],
    ),
    "large linear": (  # a backend may take another route above some size
        lambda ops, x, w, b: ops.linear(x, w[:, 1:], b),
        lambda t, x, w, b: x @ w[:, 1:].T + b,
        [random(2, 60, 100) / 10, random(110, 101) / 10, random(110)],
    ),
    "large matmul": (
        lambda ops, a, b: ops.matmul(a, b, ta=True),
        lambda t, a, b: a.T @ b,
        [random(100, 120) / 10, random(100, 110) / 10],
    ),
    "relu": (lambda ops, x: ops.relu(x), lambda t, x: x.relu(), [X]),
    "silu": (lambda ops, x: ops.silu(x), lambda t, x: x * x.sigmoid(), [X]),
    "gelu": (lambda ops, x: ops.gelu(x), lambda t, x: x * t.special.ndtr(x), [X]),
    "gelu_tanh": (
        lambda ops, x: ops.gelu_tanh(x),
        lambda t, x: x / 2 * (1 + t.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
        [X],
    ),
    "layer_norm": (
        lambda ops, x, w, b: ops.layer_norm(x, w, b, 0.1),
        lambda t, x, w, b: t.nn.functional.layer_norm(x, [6], w, b, 0.1),
        [X, random(6), random(6, seed=1)],
    ),
    "rms_norm": (
        lambda ops, x, w: ops.rms_norm(x, w, 0.1),
        lambda t, x, w: x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * w,
        [X, random(6)],
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_and_gradient(ops, name):
    ours, reference, arrays = OPERATIONS[name]
    assert_differentiates_like(ops, lambda *xs: ours(ops, *xs), reference, *arrays)


@pytest.mark.parametrize("tokens", [1, 5, 50])
def test_rope_is_a_complex_rotation(ops, tokens):
    angles = random(tokens, 1, 3)
    cos, sin = np.cos(angles), np.sin(angles)
    tables = ops.tensor(np.concatenate([cos, cos], -1)), ops.tensor(np.concatenate([-sin, sin], -1))

    def reference(torch, x):
        turned = torch.complex(x[..., :3], x[..., 3:]) * torch.tensor(cos + 1j * sin)
        return torch.cat([turned.real, turned.imag], -1)

    assert_differentiates_like(ops, lambda x: ops.rope(x, *tables), reference, random(tokens, 2, 6))


def test_operations_without_gradients(ops):
    assert_close(ops.numpy(ops.max(ops.tensor(X), -1)), X.max(-1, keepdims=True))
    for width in (7, 5000):
        total, a, b = random(width, 30), random(9, width), random(9, 30)
        assert_close(ops.numpy(ops.add_outer(*map(ops.tensor, (total, a, b)))), total + a.T @ b)
    expected = X.copy()
    expected[[3, 1]] = random(2, 6)
    x = ops.tensor(X.reshape(5, 2, 3))
    ops.put_rows(x, ops.tensor(np.array([3, 1])), ops.tensor(random(2, 6).reshape(2, 2, 3)))
    assert_close(ops.numpy(x).reshape(5, 6), expected)


def test_gelu_at_one(ops):
    one = ops.tensor(np.ones(1, np.float32))
    assert ops.numpy(ops.gelu(one)).item() == pytest.approx(0.84134, abs=1e-5)
    assert ops.numpy(ops.gelu_tanh(one)).item() == pytest.approx(0.84119, abs=1e-5)


def test_floats_take_the_type_of_their_neighbour(ops):
    for x in (ops.tensor(X), ops.tensor(X.astype(np.float16))):
        assert ops.tensor(np.ones(2), x).dtype == ops.zeros([2], x).dtype == x.dtype
    assert ops.numpy(ops.tensor(INDEX, x)).dtype == np.int64
    assert ops.numpy(ops.widen(ops.tensor(X.astype(np.float16))) * 1.0).dtype == np.float32


def test_a_tensor_does_not_see_later_changes_to_its_array(ops):
    array = np.ones((300, 300), np.float32)
    x = ops.tensor(array)
    product = ops.matmul(ops.matmul(x, x), x)
    array[:] = 0
    assert (ops.numpy(product) == 300 * 300).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_values_that_are_written_end_in_the_parameter(ops, precision):
    if precision not in ops.precisions():
        pytest.skip(f"it does not compute in {precision} here")
    x, expected = ops.parameter((3, 4), precision), np.arange(12).reshape(3, 4) - 0.5
    kind = x.dtype
    with ops.writing(x) as values:
        values[...] = expected
    assert x.dtype == kind
    assert np.array_equal(ops.numpy(x), expected)


def test_a_parameter_of_bytes_is_frozen_and_keeps_every_value(ops):
    x, expected = ops.byte_parameter((8, 32)), np.arange(256, dtype=np.uint8).reshape(8, 32)
    with ops.writing(x) as values:
        values[...] = expected
    assert not ops.requires_grad(x)
    earlier, zeros = ops.snapshot(x), ops.zeros([8, 32], x)
    left, right = ops.split(x, [12, 20], 1)
    ops.overwrite_all([x], [ops.concat([ops.concat([right, left], 1)[1:], zeros[:1]], 0)])
    moved = np.pad(np.roll(expected, 20, 1)[1:], ((0, 1), (0, 0)))
    np.testing.assert_array_equal(earlier(), expected, strict=True)
    np.testing.assert_array_equal(ops.numpy(x), moved, strict=True)
    np.testing.assert_array_equal(ops.numpy(ops.rows(x, 2, 5)), moved[2:5], strict=True)


def test_int32_products_wrap_and_compare_exactly(ops):
    a, b = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 64, 1), np.int32)
    threshold = (a * b.T)[:1, 0] + 1  # fp32 could not tell the two apart
    kept = ops.tensor(a) * ops.tensor(b.T) >= ops.tensor(threshold)
    assert np.array_equal(ops.numpy(kept), a * b.T >= threshold)


@pytest.mark.parametrize("shape", [(4096, 2048), (1 << 23,)])
def test_long_sums_of_squares_are_accurate(ops, shape):
    x = random(*shape)
    assert_close(ops.numpy(ops.sum_squares(ops.tensor(x))), [np.square(x, dtype=float).sum()], 1e-6)


def test_a_long_sum_keeps_terms_that_are_small_beside_the_first(ops):
    """Such are the probabilities of a model that is sure of its next token."""
    x = np.full((4, 50_000), 1e-8, np.float32)
    x[:, 0] = 1
    assert_close(ops.numpy(ops.sum(ops.tensor(x), -1))[:, 0], x.sum(-1, dtype=float), 1e-6)


def test_softmax_over_a_large_vocabulary_sums_to_one(ops):
    x = random(4, 100_000)
    x[:, 0] = 16  # beside this the other terms vanish from a running fp32 total
    # Vectorised fp32 kernels are off by up to 5e-5 here, and a single running total by 1e-3.
    assert_close(ops.numpy(ops.softmax(ops.tensor(x))).sum(-1, dtype=float), np.ones(4), 5e-5)


@pytest.mark.trains
def test_native_dropout_follows_its_seed(ops):
    x = ops.tensor(np.ones((100, 100), np.float32))
    first, other, again = (ops.numpy(y) for y in [ops.dropout(x, 0.2, s) for s in (1, 2, 1)])
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert_close(np.unique(first), [0, 1.25])
    assert first.mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("size", "scale"), [(1e-8, 1.0), (1.0, 1e-8), (1.0, 1.0)])
@pytest.mark.trains
def test_adamw_equals_numpy(ops, size, scale):
    """Gradients as small as eps show where it is added."""
    arrays = [random(3, 4).astype(float), random(4).astype(float)]
    params = [ops.parameter(a.shape) for a in arrays]
    for p, a in zip(params, arrays, strict=True):
        ops.assign(p, a.astype(np.float32))
    states = [([ops.zeros(p.shape, p)], [ops.zeros(p.shape, p)]) for p in params]
    moments = [[0, 0], [0, 0]]
    for step in (1, 2, 3):
        for p, a, m, state in zip(params, arrays, moments, states, strict=True):
            grad = random(*a.shape, seed=step) * np.float32(size)
            scalars = AdamStep(step, 0.1, (0.9, 0.95), 1e-8, 0.1 * (a.ndim > 1), scale)
            with ops.no_grad():
                ops.adamw([p], [ops.tensor(grad)], *state, scalars)
            g = grad.astype(float) * scale
            m[:] = 0.9 * m[0] + 0.1 * g, 0.95 * m[1] + 0.05 * g * g
            a *= 1 - 0.1 * 0.1 * (a.ndim > 1)
            a -= 0.1 * m[0] / (1 - 0.9**step) / (np.sqrt(m[1] / (1 - 0.95**step)) + 1e-8)
    for p, a in zip(params, arrays, strict=True):
        assert_close(ops.numpy(p), a, 1e-6)


@pytest.mark.trains
def test_gradients_accumulate_and_can_be_replaced_and_dropped(ops):
    x, ones = leaf(ops, X), ops.tensor(np.ones_like(X))
    ops.backward([x * 2.0], [ones])
    ops.set_grad(x, ops.split(ops.tensor(np.tile(X, (2, 1))), [5, 5], 0)[1])
    ops.backward([x * 3.0], [ones])
    assert_close(ops.numpy(ops.grad(x).reshape([-1])), X.ravel() + 3)
    taken = ops.take_grad(x)
    assert ops.grad(x) is None
    ops.backward([x * 5.0], [ones])
    assert_close(ops.numpy(taken), X + 3)
    ops.set_grad(x, None)
    assert ops.grad(x) is None


def test_swiglu(ops):
    def reference(torch, x):
        return torch.nn.functional.silu(x[:, :3]) * x[:, 3:]

    assert_differentiates_like(ops, ops.swiglu, reference, random(5, 6))


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
def test_activations_where_exp_overflows(ops, name):
    """Published models have activations this far from zero."""
    far = np.array([[-1e4, -200, -89, -88, 88, 89, 200, 1e4]], np.float32)
    assert_differentiates_like(ops, getattr(ops, name), lambda t, x: x.relu(), far)


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_matrices_large_enough_for_tuned_routines(ops, rows):
    arrays = random(rows, 67) / 8, random(1031, 67) / 32, random(1031)
    with ops.no_grad():
        actual = ops.numpy(ops.linear(*map(ops.tensor, arrays)))
    assert_close(actual, arrays[0].astype(float) @ arrays[1].T + arrays[2])
    assert_differentiates_like(ops, ops.linear, lambda t, *xs: t.nn.functional.linear(*xs), *arrays)


def test_rms_norm_of_one_token(ops):
    x, weight = random(1, 6), random(6)
    with ops.no_grad():
        actual = ops.numpy(ops.rms_norm(ops.tensor(x), ops.tensor(weight), 0.1))
    assert_close(actual, x / np.sqrt(np.square(x, dtype=float).mean() + 0.1) * weight)


def test_making_tensors_leaks_nothing(ops):
    def blocks_after(calls):
        for _ in range(calls):
            ops.numpy(ops.rows(ops.tensor(np.arange(3)), 1, 2))
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(100)
    assert blocks_after(2000) - before < 500

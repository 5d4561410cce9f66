"""Hand-written gradients, where the frameworks differ most."""

import gc
import weakref

import numpy as np
import pytest

from polyshard_conformance.checks import assert_close, leaf, random

pytestmark = pytest.mark.trains

X = random(2, 3)
ONES = np.ones_like(X)


class Relay:
    def __init__(self, there):
        self.there = there

    def forward(self, x):
        return self.there(x), ()

    def backward(self, grad):
        return (grad * 10.0,)


class Product:
    def forward(self, a, b):
        return a * b, (a, b)

    def backward(self, grad, a, b):
        return grad * b, grad * a


@pytest.mark.parametrize("there", [lambda x: x, lambda x: x.reshape([2, 3]), lambda x: x.detach()])
def test_a_function_may_return_its_input_beside_a_residual(ops, there):
    x = leaf(ops, X)
    hidden = x * 2.0
    ops.backward([ops.apply(Relay(there), hidden) * 3.0 + hidden], [ops.tensor(ONES)])
    assert_close(ops.numpy(ops.grad(x)), ONES * 2 * (3 * 10 + 1))


def test_slices_keep_their_place_across_every_boundary(ops):
    """Each tensor here starts partway into its storage, and is then viewed again."""

    def again(x):
        return x.reshape([-1]).reshape([2, 3])

    def offset(x):
        return ops.concat([x * 0.0, x], 0)[2:]

    class Square:
        def forward(self, x):
            return offset(again(x) * again(x)), (offset(x * 2.0),)

        def backward(self, grad, slope):
            return (offset(again(grad) * again(slope)),)

    assert_close(ops.numpy(again(ops.detach(offset(ops.tensor(X))))), X)
    for prepare in (offset, lambda x: x):
        x = ops.detach(offset(ops.tensor(X)), requires_grad=True)
        y = ops.apply(Square(), prepare(x))
        assert_close(ops.numpy(again(y)), X * X)
        ops.backward([y], [offset(ops.tensor(X + 1))])
        assert_close(ops.numpy(again(ops.grad(x))), 2 * X * (X + 1))


def test_gradients_of_frozen_inputs_are_dropped(ops):
    a, b = leaf(ops, X), ops.tensor(X + 1)
    ops.backward([ops.apply(Product(), a, b)], [ops.tensor(ONES)])
    assert_close(ops.numpy(ops.grad(a)), X + 1)
    assert ops.grad(b) is None


def test_a_backward_pass_may_run_inside_another(ops):
    inner_leaf = leaf(ops, X)
    inner = inner_leaf * 5.0

    class Nested(Relay):
        def backward(self, grad):
            ops.backward([inner], [grad])
            return (grad,)

    ops.backward([ops.apply(Nested(lambda x: x), leaf(ops, X)) * 2.0], [ops.tensor(ONES)])
    assert_close(ops.numpy(ops.grad(inner_leaf)), ONES * 10)


def test_a_function_lives_exactly_as_long_as_its_graph(ops):
    """Reference counts that run low crash in the end, and ones that run high leak."""
    x, shared = leaf(ops, X), Product()
    for _ in range(500):
        ops.backward([ops.apply(shared, x, x)], [ops.tensor(ONES)])
    assert_close(ops.numpy(ops.grad(x)), 1000 * X, 1e-4)
    alive = weakref.ref(shared)
    del shared
    gc.collect()
    assert alive() is None


def test_nothing_is_recorded_under_no_grad(ops):
    x = leaf(ops, X)
    assert ops.is_recording()
    with ops.no_grad():
        assert not ops.is_recording()
        assert not ops.requires_grad(ops.apply(Product(), x, x))
    assert ops.requires_grad(x * 1.0)
    assert not ops.requires_grad(ops.detach(x))


def test_a_graph_finds_the_values_written_over_a_parameter(ops):
    weight, x = ops.parameter((3, X.shape[-1])), leaf(ops, X)
    ops.assign(weight, np.ones((3, X.shape[-1]), np.float32))
    y = ops.linear(x, weight)
    ops.overwrite(weight, ops.tensor(np.full((3, X.shape[-1]), 2, np.float32)))
    ops.backward([y], [ops.tensor(np.ones(tuple(y.shape), np.float32))])
    assert_close(ops.numpy(ops.grad(x)), 6 * ONES)
    assert ops.grad(weight) is not None


def test_a_product_over_no_rows_gives_zeros(ops):
    """The result's memory has just held other values, which a skipped kernel would leave."""
    weight, x = leaf(ops, random(64, 48)), leaf(ops, random(0, 48))
    for _ in range(3):
        ops.numpy(weight * 7)
    y = ops.linear(x, weight)
    ops.backward([y], [ops.detach(y)])
    for product in ops.grad(weight), ops.matmul(y, x, ta=True):
        np.testing.assert_array_equal(ops.numpy(product), np.zeros((64, 48)))

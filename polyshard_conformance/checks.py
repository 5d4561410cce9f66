"""Comparing a backend with torch in fp64, which is imported late so that ranks start quickly."""

import numpy as np


def assert_close(actual, expected, tolerance=1e-5):
    """Compare two arrays value by value, or two dicts of arrays with the same keys."""
    if not isinstance(expected, dict):
        actual, expected = {"": actual}, {"": expected}
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert np.shape(actual[key]) == np.shape(value), key
        np.testing.assert_allclose(actual[key], value, tolerance, tolerance, False, err_msg=key)


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def leaf(ops, array):
    return ops.detach(ops.tensor(array), requires_grad=ops.trains)


def assert_differentiates_like(ops, function, reference, *arrays):
    expected, upstream, grads = differentiate(reference, *arrays)
    inputs = [leaf(ops, array) for array in arrays]
    output = function(*inputs)
    assert output.dtype == inputs[0].dtype
    assert_close(ops.numpy(output), expected)
    if ops.trains:
        ops.backward([output], [ops.tensor(upstream)])
        for x, grad in zip(inputs, grads, strict=True):
            assert_close(ops.numpy(ops.grad(x)), grad)


def differentiate(function, *arrays):
    """Run `function(torch, *tensors)` in fp64, and backpropagate a random gradient through it.

    Return its value, that gradient, and the gradients of its inputs.
    """
    import torch

    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    output = function(torch, *inputs)
    upstream = np.random.default_rng(1).normal(size=output.shape).astype(np.float32)
    output.backward(torch.tensor(upstream, dtype=torch.float64))
    return output.detach().numpy(), upstream, [x.grad.numpy() for x in inputs]

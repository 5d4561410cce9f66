import subprocess
import sys

import numpy as np

from polyshard.core.module import Parameter
from tests import oracle


def assert_close(actual, expected, tolerance=1e-5):
    """Arrays, or dicts of them with the same keys."""
    if not isinstance(expected, dict):
        actual, expected = {"": actual}, {"": expected}
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert np.shape(actual[key]) == np.shape(value), key
        np.testing.assert_allclose(actual[key], value, tolerance, tolerance, False, err_msg=key)


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def leaf(ops, array):
    return ops.detach(ops.tensor(array), requires_grad=True)


def assert_differentiates_like(ops, function, reference, *arrays):
    expected, upstream, grads = oracle.differentiate(reference, *arrays)
    inputs = [leaf(ops, array) for array in arrays]
    output = function(*inputs)
    assert output.dtype == inputs[0].dtype
    assert_close(ops.numpy(output), expected)
    ops.backward([output], [ops.tensor(upstream)])
    for x, grad in zip(inputs, grads, strict=True):
        assert_close(ops.numpy(ops.grad(x)), grad)


def parameters_of(layer):
    """For a layer outside a model, what `model.declared()` gives."""
    return [
        Parameter(layer.mesh, f"layer.{name}", getattr(layer, name), sharding)
        for name, sharding in layer.shardings.items()
    ]


def shards(parameters, gradients=False):
    """On a rank: its blocks of the logical tensors, for `merge`."""
    blocks = []
    for p in parameters:
        ops = p.mesh.backend
        values = ops.numpy(ops.grad(p.tensor) if gradients else p.tensor).copy()
        for piece in p.pieces:
            block = values[piece.local]
            blocks.append((piece, block.T if p.sharding.transposed else block))
    return blocks


def merge(ranks):
    """Whole tensors by name. Every value must be present, and its copies equal to the bit."""
    whole = {}
    for piece, block in (pair for blocks in ranks for pair in blocks):
        target = whole.setdefault(piece.name, np.full(piece.shape, np.nan, np.float32))[piece.index]
        assert np.isnan(target).all() or np.array_equal(target, block), (
            f"{piece.name}'s copies differ"
        )
        target[...] = block
    assert all(np.isfinite(values).all() for values in whole.values())
    return whole


def cli(*arguments, cwd=None, env=None):
    command = [sys.executable, "-m", "polyshard", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=cwd, env=env)

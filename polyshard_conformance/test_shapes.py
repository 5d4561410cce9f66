"""The shape-only backend, which plans and checks layouts, gives this backend's shapes and types."""

import itertools

import numpy as np
import pytest

from polyshard.core.backend import KERNELS
from polyshard.core.kernels.declaration import Inputs
from polyshard.core.parallel.layout import Layout
from polyshard.core.shapes.backend import shape_mesh
from polyshard_conformance.attention_cases import Case
from polyshard_conformance.checks import leaf, random
from polyshard_conformance.test_tensors import INDEX, OPERATIONS, X

WITHOUT_GRADIENTS = {
    "max": lambda ops, x: ops.max(x, 0),
    "argmax": lambda ops, x: ops.argmax(x),
    "sort": lambda ops, x: ops.sort(x),
    "argsort": lambda ops, x: ops.argsort(x),
    "histogram": lambda ops, x: ops.histogram(ops.tensor(INDEX), 9),
    "cumsum": lambda ops, x: ops.cumsum(x),
    "zeros": lambda ops, x: ops.zeros([2, 3], x),
    "arange": lambda ops, x: ops.arange(7, x),
    "cast": lambda ops, x: ops.cast(x, ops.tensor(INDEX)),
    "widen": lambda ops, x: ops.widen(ops.tensor(X.astype(np.float16))),
    "put_rows": lambda ops, x: ops.put_rows(x, ops.tensor(INDEX[:2]), ops.tensor(random(2, 6))),
    "tensors": lambda ops, x: ops.tensors([INDEX, INDEX[:, None].astype(np.int32)], x)[1],
    "comparison": lambda ops, x: x[:, :1] >= x,
    "arithmetic": lambda ops, x: (1 - x[1:3, :1] * x[:2]) / 2 + (-x[:1]) ** 2,
    "parameter": lambda ops, x: ops.parameter((2, 3)),
}


@pytest.fixture
def shapes():
    return shape_mesh().backend


def described(tensors):
    """Return the shape and the type's name of each tensor."""
    return [(tuple(x.shape), str(x.dtype).rpartition(".")[2]) for x in tensors]


def with_gradients(ops, output, inputs, wanted):
    """Describe `output`, and if they are `wanted`, the gradients of `inputs` too."""
    if not wanted:
        return described([output])
    ops.backward([output], [ops.zeros(output.shape, output)])
    return described([output, *map(ops.grad, inputs)])


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_and_their_gradients(ops, shapes, name):
    def run(each):
        inputs = [leaf(each, array) for array in OPERATIONS[name][2]]
        return with_gradients(each, OPERATIONS[name][0](each, *inputs), inputs, ops.trains)

    assert run(shapes) == run(ops)


@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_the_other_operations(ops, shapes, name):
    ours, theirs = (WITHOUT_GRADIENTS[name](each, each.tensor(X)) for each in (shapes, ops))
    assert described([ours]) == described([theirs])


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.trains
def test_kernels(ops, shapes, name):
    for precision, is_fused in itertools.product(ops.precisions(), [False, True]):
        shapes.is_fused = is_fused
        ours, theirs = (
            KERNELS[name].check(each, Inputs(each, precision)) for each in (shapes, ops)
        )
        assert described(ours) == described(theirs)


@pytest.mark.parametrize("seed", range(8))
def test_attention(mesh, seed):
    def run(each):
        call, inputs = case.call(each.backend)
        wanted = case.backward and mesh.backend.trains
        return with_gradients(each.backend, each.attend(call), inputs, wanted)

    case = Case.draw(seed, longest=20)
    assert run(shape_mesh()) == run(mesh)


def _collectives(mesh):
    ops, tp = mesh.backend, mesh.tp
    results = [
        tp.all_reduce(ops.tensor(X)),
        tp.all_gather(ops.tensor(X)),
        tp.begin_reduce_scatter(ops.tensor(random(2, 3, 4)))(),
        tp.broadcast(ops.tensor(X), 1),
        tp.all_to_all(ops.tensor(random(3, 4)), [1, 2], [tp.rank + 1] * 2),
    ]
    return described(results)


@pytest.mark.layouts("tp=2")
def test_collectives(ranks, layout):
    ours = [_collectives(shape_mesh(Layout(tp=2), rank)) for rank in range(2)]
    assert ours == ranks.run(layout, _collectives)

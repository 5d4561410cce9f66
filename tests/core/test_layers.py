"""The public layers, at sizes that no number of ranks divides."""

import numpy as np
import pytest

import polyshard
from polyshard_conformance.checks import assert_close, differentiate, leaf, random
from tests.helpers import merge, parameters_of, shards

X, WEIGHT, BIAS = random(2, 3, 7), random(11, 7), random(11)
IDS = np.array([[0, 10, 5], [5, 6, 2]])


def _through(layer, x, upstream):
    ops = layer.mesh.backend
    for p in parameters_of(layer):
        p.fill(lambda piece: (WEIGHT if piece.name.endswith("weight") else BIAS)[piece.index])
    y = layer(x)
    ops.backward([y], [ops.tensor(upstream)])
    dx = ops.numpy(ops.grad(x)) if ops.requires_grad(x) else None
    return ops.numpy(y), dx, shards(parameters_of(layer), gradients=True)


def _linear(mesh, kind, out_features, upstream):
    return _through(
        getattr(polyshard, kind)(mesh, 7, out_features), leaf(mesh.backend, X), upstream
    )


@pytest.mark.layouts("tp=1", "tp=2", "tp=4")
@pytest.mark.parametrize(
    ("kind", "out_features"),
    [("ColumnParallelLinear", 11), ("ColumnParallelLinear", [5, 6]), ("RowParallelLinear", 11)],
)
def test_linear_equals_a_plain_one(ranks, layout, kind, out_features):
    y, upstream, (dx, dw, db) = differentiate(lambda t, x, w, b: x @ w.T + b, X, WEIGHT, BIAS)
    results = ranks.run(layout, _linear, kind, out_features, upstream)
    for result in results:
        assert_close(result[0], y)
        assert_close(result[1], dx)
    assert_close(merge(r[2] for r in results), {"layer.weight": dw, "layer.bias": db})


def _embedding(mesh, upstream):
    layer = polyshard.VocabParallelEmbedding(mesh, 11, 7, padding_idx=6)
    return _through(layer, mesh.backend.tensor(IDS), upstream)


@pytest.mark.layouts("tp=1", "tp=2", "tp=4")
def test_embedding_equals_a_plain_one(ranks, layout):
    y, upstream, (dw,) = differentiate(
        lambda t, w: t.nn.functional.embedding(t.tensor(IDS), w, padding_idx=6), WEIGHT
    )
    results = ranks.run(layout, _embedding, upstream)
    for result in results:
        assert_close(result[0], y)
    assert_close(merge(r[2] for r in results), {"layer.weight": dw})


def _row_bias(mesh):
    ops, layer = (
        mesh.backend,
        polyshard.RowParallelLinear(mesh, 4, 2, input_is_parallel=True, std=0),
    )
    ops.assign(layer.bias, np.array([1, 2], np.float32))
    return ops.numpy(layer(ops.tensor(random(1, 4 // mesh.tp.size)))).tolist()


@pytest.mark.layouts("tp=1", "tp=2")
def test_row_bias_is_added_once(ranks, layout):
    assert all(result == [[1, 2]] for result in ranks.run(layout, _row_bias))


def _fresh_mlp(old_mesh):
    mesh = polyshard.init(old_mesh.backend.name, tp=old_mesh.tp.size, device="cpu")
    ops = mesh.backend
    up = polyshard.ColumnParallelLinear(mesh, 7, {"gate": 9, "up": 9}, gather_output=False, std=1)
    down = polyshard.RowParallelLinear(mesh, 9, 7, input_is_parallel=True)
    gate, value = up.split(up(ops.tensor(X)))
    return ops.numpy(down(ops.silu(gate) * value))


@pytest.mark.layouts("tp=2", "tp=4")
def test_layers_start_with_the_same_weights_under_any_layout(ranks, layout):
    (alone,) = ranks.run("tp=1", _fresh_mlp)
    assert np.abs(alone).max() > 0.1
    for result in ranks.run(layout, _fresh_mlp):
        assert_close(result, alone)


def test_no_two_layers_start_alike(mesh, ops):
    a, b = (ops.numpy(polyshard.ColumnParallelLinear(mesh, 4, 4).weight) for _ in range(2))
    assert not np.isin(a, b).any()


def test_the_padding_row_starts_at_zero(mesh, ops):
    weight = ops.numpy(polyshard.VocabParallelEmbedding(mesh, 5, 3, padding_idx=-2).weight)
    assert weight.any(1).tolist() == [True, True, True, False, True]


@pytest.mark.parametrize("bad", [11, -1])
def test_an_id_outside_the_vocabulary_is_refused(mesh, ops, bad):
    with pytest.raises(ValueError, match=f"token id {bad} is outside.*from 0 to 10"):
        polyshard.VocabParallelEmbedding(mesh, 11, 7)(ops.tensor(np.array([3, bad])))


def test_an_input_of_the_wrong_width_is_refused(mesh, ops):
    with pytest.raises(ValueError, match="expects 4 features here and got 7"):
        polyshard.RowParallelLinear(mesh, 4, 2)(ops.tensor(X))


def test_a_layer_without_a_mesh_is_refused():
    with pytest.raises(ValueError, match="takes the mesh"):
        polyshard.ColumnParallelLinear(4, 2)

"""Frozen parameters and added modules, under any layout."""

import re

import numpy as np
import pytest

import polyshard
from polyshard.core.parallel.layout import Layout
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.build import build_empty
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import merge, shards

IDS = np.arange(16).reshape(2, 8)


def _backward(model):
    ids = np.split(IDS, model.mesh.dp.size)[model.mesh.dp.rank]
    model(ids, labels=ids).loss.backward()


def _frozen(mesh, source, pattern):
    model = polyshard.load(source, mesh)
    for name, p in model.named_parameters():
        if re.search(pattern, name):
            setattr(
                p,
                *(
                    ("stop_gradient", True)
                    if mesh.backend.name == "paddle"
                    else ("requires_grad", False)
                ),
            )
    _backward(model)
    return shards([p for p in model.declared() if mesh.backend.grad(p.tensor) is not None], True)


@pytest.mark.layouts("tp=1", "tp=2", "pp=2,dp=2")
@pytest.mark.parametrize("pattern", [r"ln_.\.weight", "bias", "wte", r"wte|wpe|h\.0"])
@pytest.mark.one_backend
def test_the_rest_keep_their_gradients(ranks, layout, saved, pattern):
    reference = oracle.load(saved("gpt2"))
    oracle.call(reference, input_ids=IDS, labels=IDS).loss.backward()
    expected = {k: v for k, v in oracle.gradients(reference).items() if not re.search(pattern, k)}
    assert_close(merge(ranks.run(layout, _frozen, saved("gpt2"), pattern)), expected)


def _adapted(mesh, source, precision="fp32"):
    ops, model = mesh.backend, polyshard.load(source, mesh, precision=precision)

    class Adapter(ops.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.unused = inner, ops.parameter((2,))
            self.weight, self.scalar = ops.parameter((16,)), ops.parameter(())  # in fp32
            for p in (self.weight, self.scalar):
                ops.assign(p, np.ones(tuple(p.shape), np.float32))

        def forward(self, x):
            return ops.cast(self.inner(x) * self.weight * self.scalar, x)

    mlp = model.transformer.h[0].mlp
    mlp.c_proj = adapter = Adapter(mlp.c_proj)
    _backward(model)
    names = {"own": adapter.weight, "scalar": adapter.scalar, "wrapped": adapter.inner.bias}
    grads = {name: ops.numpy(ops.grad(p)) for name, p in names.items()}
    grads["wrapped weight"] = ops.grad(adapter.inner.weight) is not None
    return grads | {"norm": polyshard.clip_grad_norm(model, np.inf)}


@pytest.mark.layouts("dp=2", "tp=2")
def test_a_users_wrapper_is_reduced_too(ranks, layout, saved):
    (alone,) = ranks.run("tp=1", _adapted, saved("gpt2"))
    for grads in ranks.run(layout, _adapted, saved("gpt2")):
        assert_close(grads, alone)


@pytest.mark.layouts("dp=2")
def test_an_fp32_wrapper_trains_in_a_bf16_model(torch_ranks, layout, saved):
    (alone,) = torch_ranks.run("tp=1", _adapted, saved("gpt2"), "bf16")
    for grads in torch_ranks.run(layout, _adapted, saved("gpt2"), "bf16"):
        assert_close(grads, alone, 2**-7)  # the last bit of a bf16 number


def test_layers_are_indexed_over_the_whole_model():
    spec = polyshard.GPT2Spec(n_layer=5)
    layers = build_empty(spec, shape_mesh(Layout(pp=2), rank=1), layers=[2, 3]).transformer.h
    assert len(layers) == 3
    assert list(layers) == [layers[2], layers[3], layers[-1]]
    assert layers[:3] == [layers[2]]
    with pytest.raises(IndexError, match="layer 0 is on another stage"):
        layers[0]


def test_a_wrapped_layer_keeps_its_name(mesh, ops, saved, tmp_path):
    class Wrapper(ops.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x)

        def split(self, y):
            return self.inner.split(y)

    model = polyshard.load(saved("llama"), mesh)
    expected, attention = ops.numpy(model(IDS).logits), model.model.layers[0].self_attn
    attention.qkv_proj = Wrapper(attention.qkv_proj)
    assert_close(ops.numpy(model(IDS).logits), expected, 0)
    names = [p.name for p in model.declared()]
    model.model.layers[1].mlp = Wrapper(Wrapper(model.model.layers[1].mlp))
    model.model.norm = Wrapper(model.model.norm)
    assert sorted(p.name for p in model.declared()) == sorted(names)
    polyshard.save(model, tmp_path / "wrapped")
    assert_close(ops.numpy(polyshard.load(tmp_path / "wrapped", mesh)(IDS).logits), expected, 0)


def test_a_replaced_layer_is_saved_as_it_now_is_or_refused(mesh, ops, saved, tmp_path):
    model = polyshard.load(saved("llama"), mesh)
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp
    first.self_attn.o_proj = polyshard.RowParallelLinear(mesh, 16, 16, bias=False)
    polyshard.save(model, tmp_path / "changed")
    loaded = polyshard.load(tmp_path / "changed", mesh)
    assert_close(ops.numpy(loaded(IDS).logits), ops.numpy(model(IDS).logits), 0)

    for layer, message in [
        (polyshard.RowParallelLinear(mesh, 16, 16), "no place for the added parameter"),
        (polyshard.RowParallelLinear(mesh, 16, 8, bias=False), "o_proj.weight has been removed or"),
        (ops.Module(), "o_proj.weight has been removed or reshaped"),
    ]:
        first.self_attn.o_proj = layer
        with pytest.raises(ValueError, match=message):
            polyshard.save(model, tmp_path / "refused")

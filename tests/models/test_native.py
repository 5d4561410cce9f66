"""Models are their framework's own modules."""

import copy
import importlib

import numpy as np
import pytest

import polyshard
from polyshard.core.module import walk
from tests.helpers import assert_close, merge, read_spec, shards

IDS = np.arange(12).reshape(2, 6)


def test_every_layer_is_a_native_module(mesh, backend, saved):
    nn = importlib.import_module(backend).nn
    model = polyshard.load(saved("llama"), mesh)
    modules = [module for _, module in walk(mesh.backend, model, "")]
    assert len(modules) > 20
    assert all(isinstance(m, nn.Layer if backend == "paddle" else nn.Module) for m in modules)
    assert isinstance(model.model.layers[1].mlp.down_proj, polyshard.RowParallelLinear)
    assert "RowParallelLinear(24 -> 16" in repr(model)


def test_loaded_models_evaluate_and_built_ones_train(mesh, ops, saved):
    def repeats(model):
        return np.array_equal(ops.numpy(model(IDS).logits), ops.numpy(model(IDS).logits))

    assert repeats(polyshard.load(saved("gpt2-dropout"), mesh))
    assert not repeats(polyshard.build(read_spec(saved("gpt2-dropout")), mesh))


def test_a_tied_weight_is_one_parameter(mesh, saved):
    model = polyshard.load(saved("gpt2"), mesh)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert len(list(model.parameters())) == len(model.declared())


def test_state_dict_and_deep_copy(mesh, ops, backend, saved):
    model, other = (
        polyshard.load(saved("gpt2"), mesh),
        polyshard.build(read_spec(saved("gpt2")), mesh),
    )
    (other.set_state_dict if backend == "paddle" else other.load_state_dict)(model.state_dict())
    expected, twin = ops.numpy(model(IDS).logits), copy.deepcopy(model)
    model.declared()[0].initialise(seed=1)
    assert_close(ops.numpy(other(IDS).logits), expected)
    assert_close(ops.numpy(twin(IDS).logits), expected)


def test_a_native_optimizer_trains_it(mesh, ops, backend, saved):
    framework, model = importlib.import_module(backend), polyshard.load(saved("llama"), mesh)
    if backend == "paddle":
        optimizer = framework.optimizer.SGD(0.1, model.parameters())
    else:
        optimizer = framework.optim.SGD(model.parameters(), 0.1)
    before = merge([shards(model.declared())])
    model(IDS, labels=IDS).loss.backward()
    grads = merge([shards(model.declared(), gradients=True)])
    optimizer.step()
    assert_close(merge([shards(model.declared())]), {k: before[k] - 0.1 * grads[k] for k in before})


def test_initial_weights(mesh):
    spec = polyshard.GPT2Spec(vocab_size=99, n_embd=64, n_layer=2, n_head=4, n_positions=64)
    weights, other = (
        merge([shards(polyshard.build(spec, mesh, seed).declared())]) for seed in (0, 1)
    )
    matrices = {name: values for name, values in weights.items() if values.ndim == 2}
    assert len({values[0, 0] for values in matrices.values()}) == len(matrices)  # no two alike
    for name, values in weights.items():
        if name in matrices:
            assert values.std() == pytest.approx(0.01 if "c_proj" in name else 0.02, rel=0.05)
            assert values[0, 0] != other[name][0, 0]
        else:
            assert (values == name.endswith("weight")).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2-dropout", "llama-odd"])
def test_torch_compile_changes_nothing(saved, name):
    import torch

    results = []
    for prepare in (lambda model: model, lambda model: torch.compile(model, backend="aot_eager")):
        model = polyshard.load(saved(name), polyshard.init("torch", device="cpu")).train()
        prepare(model)(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
        results.append(merge([shards(model.declared(), gradients=True)]))
    assert_close(*results)


def test_torch_casts_it_to_bf16(saved):
    import torch

    model = polyshard.load(saved("llama"), polyshard.init("torch", device="cpu"))
    expected = model(IDS, labels=IDS).loss.item()
    loss = model.to(torch.bfloat16)(IDS, labels=IDS).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.02)
    assert model.lm_head.weight.grad.dtype == torch.bfloat16

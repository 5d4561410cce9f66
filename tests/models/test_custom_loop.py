"""Models are their framework's own modules."""

import copy
import importlib
from dataclasses import replace

import numpy as np
import pytest

import polyshard
from polyshard.core.nn.module import walk
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import long, merge, read_spec, shards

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
@pytest.mark.parametrize("name", ["gpt2-dropout", long("llama-odd")])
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


def test_hooks_see_a_layers_output_and_can_change_it(mesh, ops, backend, saved):
    model, seen = polyshard.load(saved("llama"), mesh), []
    expected, layer = ops.numpy(model(IDS).logits), model.model.layers[1].mlp
    register = (
        layer.register_forward_post_hook if backend == "paddle" else layer.register_forward_hook
    )
    register(lambda module, inputs, output: seen.append(tuple(output.shape)) or output * 0)
    assert not np.allclose(ops.numpy(model(IDS).logits), expected)
    polyshard.forward_backward(model, input_ids=IDS, labels=IDS)
    assert seen == [(12, 16), (6, 16), (6, 16)]


def test_train_and_eval_switch_dropout(mesh, ops, saved):
    model = polyshard.load(saved("gpt2-dropout"), mesh)
    expected = ops.numpy(model(IDS).logits)
    model.train()
    assert not np.allclose(ops.numpy(model(IDS).logits), expected)
    model.eval()
    assert np.array_equal(ops.numpy(model(IDS).logits), expected)


@pytest.mark.only("paddle", "oneflow")
def test_two_backends_take_turns_in_one_process(mesh, saved):
    models = [
        polyshard.load(saved("llama"), m) for m in (mesh, polyshard.init("torch", device="cpu"))
    ]
    for loss in [model(IDS, labels=IDS).loss for model in models]:
        loss.backward()
    assert_close(*(merge([shards(model.declared(), gradients=True)]) for model in models))


def _accumulate_and_clip(mesh, source):
    model, ids = polyshard.load(source, mesh), np.split(IDS, mesh.dp.size)[mesh.dp.rank]
    for schedule in ("1f1b", "gpipe"):
        loss = polyshard.forward_backward(model, input_ids=ids, labels=ids, schedule=schedule)
    return loss, polyshard.clip_grad_norm(model, 0.5), shards(model.declared(), gradients=True)


@pytest.mark.layouts("tp=1", "tp=2,pp=2", "pp=2,dp=2")
@pytest.mark.parametrize("name", ["llama-one-kv", "t5"])
@pytest.mark.one_backend
def test_pipelined_gradients_accumulate_and_are_clipped_as_one(ranks, layout, saved, name):
    import torch

    reference = oracle.load(saved(name))
    (2 * (loss := oracle.call(reference, input_ids=IDS, labels=IDS).loss)).backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5).item()
    losses, norms, grads = zip(*ranks.run(layout, _accumulate_and_clip, saved(name)), strict=True)
    assert_close([losses, norms], [[loss.item()] * len(losses), [norm] * len(losses)])
    assert_close(merge(grads), oracle.gradients(reference))


@pytest.mark.slow
def test_compiled_layers_have_no_graph_break_and_change_nothing(saved):
    import torch

    from tests.models.test_parity import CONFIG, STEPS, _train, assert_same_run, rows

    torch.compiler.reset()
    counters, mesh = torch._dynamo.utils.counters, polyshard.init("torch", device="cpu")
    config, source = CONFIG.model_copy(update={"compile": True}), saved("llama")
    for steps, has_breaks in (([rows([8] * 4)] * 2, False), (STEPS[2:], True)):
        counters.clear()
        with torch.compiler.set_stance("default", force_backend="aot_eager"):
            result = _train(mesh, source, steps, config)
        assert_same_run([result], oracle.train(source, steps, CONFIG))
        assert counters["stats"]["unique_graphs"] > 0
        assert bool(counters["graph_break"]) == has_breaks  # only ragged attention is left out


ROWS = np.arange(30).reshape(5, 6) % 29 + 3


def _one_step(mesh, source, classes, options):
    """Take two passes with unequal shares, and clip. Return the figures and the gradients."""
    mesh = replace(mesh, layout=replace(mesh.layout, **options))
    model = polyshard.load(source, mesh, **{"num_labels": classes} if classes else {})
    ids = np.array_split(ROWS, mesh.dp.size)[mesh.dp.rank]
    inputs = {"input_ids": ids, "labels": ids[:, 0] % classes if classes else ids}
    if mesh.layout.zero == 3:
        with pytest.raises(ValueError, match=r"make a polyshard\.Trainer"):
            polyshard.forward_backward(model, **inputs)
        model.sliced_gradients = {}
    embeds = model.ops.tensor(np.ones((*ids.shape, 18), np.float32))
    with pytest.raises(ValueError, match="inputs_embeds; call the model"):
        polyshard.forward_backward(model, inputs_embeds=embeds, labels=inputs["labels"])
    if mesh.size == 1:
        losses = [model(**inputs).loss for _ in range(2)]
        sum(losses).backward()
        losses = [model.ops.numpy(loss).item() for loss in losses]
    else:
        losses = [
            polyshard.forward_backward(model, schedule=schedule, **inputs)
            for schedule in ("1f1b", "zero-bubble")
        ]
    figures = [*losses, *(polyshard.clip_grad_norm(model, 0.1) for _ in range(2))]
    if model.sliced_gradients:
        return figures, shards(model.sliced_gradients.values())
    return figures, shards(model.declared(), gradients=True)


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp=2,dp=2", {"sequence": True, "zero": 3}),
        ("tp=2,pp=2", {"sequence": True}),
        ("cp=2,dp=2", {"zero": 2}),
        long("pp=2,dp=2", {"zero": 3}),
    ],
)
def test_a_loop_with_sequence_parallelism_and_zero(ranks, saved, layout, options, classes):
    source = saved("llama-odd")
    ((expected, grads),) = ranks.run("tp=1", _one_step, source, classes, {})
    figures, pieces = zip(*ranks.run(layout, _one_step, source, classes, options), strict=True)
    assert expected[2] > 0.2
    assert_close(figures, [[*expected[:3], 0.1]] * 4)
    assert_close(merge(pieces), merge([grads]))

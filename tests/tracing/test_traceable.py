"""The module from `polyshard.traceable` is its model, or the model is refused by a layer's name."""

from dataclasses import replace

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.core.parallel.layout import Layout
from polyshard.core.parallel.mesh import Mesh
from polyshard_conformance.checks import assert_close
from tests.helpers import long
from tests.tracing import cases


def assert_same(model, module, inputs):
    assert_close(cases.call(module, model.ops, inputs), cases.logits(model, inputs), 1e-4)


@pytest.mark.one_backend
@pytest.mark.parametrize("name", cases.NAMES)
def test_it_equals_the_model_on_padded_inputs(mesh, name):
    model = cases.build(mesh, cases.spec_of(name))
    module = polyshard.traceable(model)
    for shape in [(4, 9), (2, 5), (1, 1)]:
        assert_same(model, module, cases.padded(model, *shape, seed=1))


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["bert", "classifier", "mean-pooling", "every-operation", "t5"])
def test_optional_inputs_and_empty_rows(mesh, name):
    model = cases.build(mesh, cases.spec_of(name))
    module, inputs = polyshard.traceable(model), cases.padded(model, 3, 6, seed=0)
    assert_same(model, module, {k: x % 32 for k, x in inputs.items() if k.endswith("input_ids")})
    for key in (key for key in inputs if key.endswith("mask")):
        inputs[key][1] = 0
    assert_same(model, module, inputs)


def test_a_classifier_skips_the_pad_token_that_its_config_has_now(mesh):
    model = cases.build(mesh, cases.spec_of("classifier"))
    model.config.pad_token_id = 5
    ids = np.array([[7, 8, 5, 5], [5, 9, 5, 3], [5, 5, 5, 5]])
    assert_same(model, polyshard.traceable(model), {"input_ids": ids})


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["olmo2-one-kv", "t5"])
def test_far_positions(mesh, name):
    """RoPE's tables have 1,024 rows, and T5's ends at its largest distance."""
    fields = {} if name == "t5" else {"max_position_embeddings": 2000, "num_hidden_layers": 1}
    model = cases.build(mesh, cases.spec_of(name, **fields))
    inputs = cases.padded(model, 1, 40 if name == "t5" else 1100, seed=2)
    assert_same(model, polyshard.traceable(model), inputs)


def test_it_shares_the_weights_and_leaves_the_model_as_it_was(mesh):
    model = cases.build(mesh, cases.spec_of("gpt2-dropout"))
    model.train()
    model.transformer.drop.eval()
    module = polyshard.traceable(model)
    assert isinstance(module, mesh.backend.Module)
    assert (model.training, model.transformer.drop.training, model.calls) == (True, False, 0)
    assert set(model.state_dict()) <= set(module.state_dict())
    assert module.lm_head.weight is model.transformer.wte.weight
    model.eval()
    model.declared()[0].initialise(seed=5)
    assert_same(model, module, cases.padded(model, 3, 5, seed=0))


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "t5", "classifier"])
def test_an_adapter_is_traced_unless_it_is_disabled(mesh, name):
    model = cases.build(mesh, cases.spec_of(name))
    targets = ["embed_tokens", "lm_head", "k_proj"] if name == "llama" else "all-linear"
    cases.randomised(polyshard.add_lora(model, r=2, dropout=0.1, targets=targets))
    inputs = cases.padded(model, 3, 6, seed=0)
    assert_same(model, polyshard.traceable(model), inputs)
    if name != "classifier":  # whose head the adapter trains whole
        with model.disable_adapter():
            assert_same(model, polyshard.traceable(model), inputs)


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["gpt2-odd", "deepseek_v3", *map(long, ["gpt_oss", "t5", "bert"])])
def test_a_base_in_four_bits_is_traced_dequantised(mesh, name):
    model = cases.build(mesh, cases.spec_of(name))
    cases.randomised(polyshard.add_lora(model, r=2, quantize="nf4"))
    module = polyshard.traceable(model)
    assert all("float32" in str(x.dtype).lower() for x in module.parameters())
    assert_same(model, module, cases.padded(model, 3, 6, seed=0))


@pytest.mark.one_backend
@pytest.mark.parametrize("name", ["t5", "perceiver"])
def test_an_encoder_alone_gives_its_states(mesh, name):
    model = cases.build(mesh, cases.spec_of(name), half="encoder")
    inputs = dict(list(cases.padded(model, 3, 6, seed=0).items())[:2])
    states = cases.call(polyshard.traceable(model), model.ops, inputs)
    assert_close(states, model.ops.numpy(model.encode(**inputs)), 1e-4)
    with pytest.raises(InputError, match="load both halves"):
        polyshard.traceable(cases.build(mesh, model.spec, half="decoder"))


@pytest.mark.only("torch")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_model_in_16_bits(mesh, precision):
    model = cases.build(replace(mesh, precision=precision), cases.spec_of("gemma2"))
    inputs = {name: model.ops.tensor(x) for name, x in cases.padded(model, 4, 9, seed=0).items()}
    actual, expected = polyshard.traceable(model)(**inputs), model(**inputs).logits
    assert actual.dtype == expected.dtype
    exact = cases.logits(cases.build(mesh, model.spec), inputs)
    ours, theirs = (np.linalg.norm(model.ops.numpy(x) - exact) for x in (actual, expected))
    assert ours < 2 * theirs


def test_a_backend_needs_no_code_for_it():
    ops = cases.example("numpy_backend/polyshard_numpy.py")["NumPy"](Job(), "cpu")
    model = cases.build(Mesh.of(ops, Layout()), cases.spec_of("mixtral"))
    assert_same(model, polyshard.traceable(model), cases.padded(model, 3, 6, seed=0))


def traced_on_ranks(mesh, name, layout):
    mesh = replace(mesh, layout=replace(mesh.layout, **layout))
    model = cases.build(mesh, cases.spec_of(name))
    module = polyshard.traceable(model)
    # Each rank has its own inputs, which would hang or be refused if the module communicated.
    return cases.call(module, model.ops, cases.padded(model, 3, 5 + mesh.rank, seed=0))


@pytest.mark.slow
@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("name", "degrees", "layout"),
    [
        ("gpt2-odd", "tp=2,pp=2", {}),
        ("t5-odd", "tp=2", {"sequence": True}),
        ("deepseek_v3", "dp=2,ep=2", {}),
        ("gpt_oss", "tp=2", {}),
        ("llama-odd", "dp=2", {"zero": 3}),
        ("classifier", "cp=2", {}),
        ("bert-classifier", "pp=2", {}),
    ],
)
def test_every_rank_gets_the_whole_model(mesh, ranks, name, degrees, layout):
    model = cases.build(mesh, cases.spec_of(name))
    for rank, actual in enumerate(ranks.run(degrees, traced_on_ranks, name, layout)):
        assert_close(actual, cases.logits(model, cases.padded(model, 3, 5 + rank, seed=0)), 1e-4)


def by_positions(values):
    return lambda self, x, batch: x * self.ops.tensor(values(batch.position_ids)[:, None], x)


UNTRACEABLE = {
    "values on the host": [
        lambda self, x, batch: x * float(self.ops.numpy(x).max()),
        lambda self, x, batch: x * float(self.ops.numpy(self.weight).max()),
        by_positions(lambda positions: np.asarray(positions) * 1.0),
    ],
    "number of tokens": [
        lambda self, x, batch: x * (1 / x.shape[0]),
        lambda self, x, batch: x if x.shape[0] == 1 else -x,
        lambda self, x, batch: x if batch.tokens > 64 else -x,
        by_positions(lambda positions: np.ones(len(positions))),
    ],
    "batch.lengths": [lambda self, x, batch: x * max(batch.lengths)],
    "NumPy's sin": [by_positions(np.sin)],
    "AttributeError": [lambda self, x, batch: x.abs()],
    "other results": [lambda self, x, batch: x + self.ops.sum(x, 0)],
}


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("cause", "function"), [(cause, f) for cause, each in UNTRACEABLE.items() for f in each]
)
def test_a_layer_that_a_graph_cannot_follow_is_refused_by_name(mesh, cause, function):
    model = cases.build(mesh, cases.with_layer(function, "batch"))
    with pytest.raises(InputError, match=rf"^model\.own (\(Own\) )?cannot be traced: .*{cause}"):
        polyshard.traceable(model)


def test_a_model_that_was_changed_after_it_was_built_is_refused(mesh):
    model = cases.build(mesh, cases.spec_of("llama"))
    with pytest.raises(InputError, match="takes a model from polyshard"):
        polyshard.traceable(model.model)
    layer = model.model.layers[1]
    layer.self_attn.attend.scale *= 2
    with pytest.raises(InputError, match=r"^model\.layers\.1 cannot be traced: .*other results"):
        polyshard.traceable(model)
    layer.mlp.extra = mesh.backend.parameter((1,))
    with pytest.raises(InputError, match=r"^model\.layers\.1\.mlp\.extra .* or added"):
        polyshard.traceable(model)
    layer.mlp = layer.input_layernorm
    with pytest.raises(InputError, match=r"^model\.layers\.1\.mlp cannot .* replaced"):
        polyshard.traceable(model)


def test_bad_inputs_are_refused_or_give_nan(mesh):
    model = cases.build(mesh, cases.spec_of("bert"))
    module, inputs = polyshard.traceable(model), cases.padded(model, 3, 6, seed=3)
    for wrong, message in [
        ({"attention_mask": np.ones([3, 6, 6], np.int64)}, r"\[batch, length\]"),
        ({"attention_mask": np.ones([3, 5], np.int64)}, r"give \(3, 6\)"),
        ({"token_type_ids": np.ones([3, 6], np.float32)}, "read as integers"),
    ]:
        with pytest.raises(InputError, match=message):
            cases.call(module, model.ops, inputs | wrong)
    inputs["token_type_ids"][0, 0] = 2
    is_nan = np.isnan(cases.call(module, model.ops, inputs))
    assert is_nan[0].all()
    assert not is_nan[1:].any()
    too_long = {"input_ids": np.ones([1, 17], np.int64)}
    assert np.isnan(cases.call(module, model.ops, too_long)).all()

"""A model's graph equals its own call in each framework's runtime, on inputs it has not seen."""

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard_conformance.checks import assert_close
from tests.helpers import long
from tests.tracing import cases, runtimes

TOLERANCE = 1e-4
ONE_LAYER = {"num_hidden_layers": 1}  # ONNX takes seconds for each


def assert_runs_alike(model, runtime, folder):
    run = runtime(polyshard.traceable(model), cases.padded(model, 3, 7, seed=0), folder)
    # OneFlow compiles a graph for one shape.
    shapes = [(3, 7)] if runtime is runtimes.oneflow_graph else [(3, 7), (5, 9), (1, 1)]
    for shape in shapes:
        inputs = cases.padded(model, *shape, seed=1)
        assert_close(run(inputs), cases.logits(model, inputs), TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", ONE_LAYER),
        ("deepseek_v3", ONE_LAYER | {"first_k_dense_replace": 0}),
        ("t5", {"num_layers": 1}),
        ("bert", ONE_LAYER),
    ],
)
@pytest.mark.sampled
def test_the_serving_runtime_gives_the_models_logits(mesh, backend, name, fields, tmp_path):
    model = cases.build(mesh, cases.spec_of(name, **fields))
    assert_runs_alike(model, runtimes.RUNTIMES[backend], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name if name in ("phi3", "classifier", "convolution") else long(name) for name in cases.NAMES],
)
@pytest.mark.sampled
def test_every_model_runs_from_its_graph(mesh, backend, name, tmp_path):
    model = cases.build(mesh, cases.spec_of(name))
    assert_runs_alike(model, runtimes.RUNTIMES[backend], tmp_path)


@pytest.mark.slow
@pytest.mark.only("paddle")
def test_the_predictors_rewrites_change_nothing(mesh, tmp_path):
    model = cases.build(mesh, cases.spec_of("every-operation"))
    assert_runs_alike(model, runtimes.paddle_predictor, tmp_path)


@pytest.mark.slow
@pytest.mark.only("torch")
def test_an_exported_program_is_saved_and_loaded(mesh, tmp_path):
    model = cases.build(mesh, cases.spec_of("mixtral", **ONE_LAYER))
    assert_runs_alike(model, runtimes.torch_export, tmp_path)


@pytest.mark.slow
@pytest.mark.one_backend("paddle")
def test_a_graph_breaks_ties_alike_and_gives_nan_for_a_bad_id(mesh, backend, tmp_path):
    model = cases.build(mesh, cases.spec_of("mixtral", **ONE_LAYER))
    polyshard.add_lora(model, r=2, targets="all-linear")
    cases.randomised(model)
    router = model.model.layers[0].mlp.gate.weight
    mesh.backend.assign(router, np.zeros(tuple(router.shape), np.float32))
    inputs = cases.padded(model, 4, 7, seed=0)
    run = runtimes.RUNTIMES[backend](polyshard.traceable(model), inputs, tmp_path)
    expected = cases.logits(model, inputs)
    inputs["input_ids"][0, 3], inputs["input_ids"][1, 2], inputs["attention_mask"][2, 0] = -1, 37, 2
    actual = run(inputs)
    assert np.isnan(actual[[0, 1, 2], [3, 2, 0]]).all()
    assert_close(actual[3], expected[3], TOLERANCE)


@pytest.mark.slow
@pytest.mark.only("oneflow")
def test_oneflow_refuses_another_shape(mesh, tmp_path):
    model = cases.build(mesh, cases.spec_of("llama", **ONE_LAYER))
    run = runtimes.oneflow_graph(polyshard.traceable(model), cases.padded(model, 3, 7, 0), tmp_path)
    with pytest.raises(Exception, match="ONLY accepts static inputs"):
        run(cases.padded(model, 3, 8, seed=0))


def graph_on_ranks(mesh):
    model = cases.build(mesh, cases.spec_of("llama", **ONE_LAYER))
    with pytest.raises(InputError) as caught:
        runtimes.oneflow_graph(polyshard.traceable(model), cases.padded(model, 3, 7, 0), None)
    return str(caught.value)


@pytest.mark.slow
@pytest.mark.only("oneflow")
def test_oneflow_is_refused_a_graph_on_several_ranks(ranks):
    assert all("a process of its own" in message for message in ranks.run("tp=2", graph_on_ranks))


@pytest.mark.slow
@pytest.mark.only("paddle")
def test_the_predictor_multiplies_rightly_over_a_dimension_of_one(mesh, tmp_path):
    spec = polyshard.GPT2Spec(vocab_size=32, n_embd=4, n_head=4, n_layer=1, n_inner=1)
    assert_runs_alike(cases.build(mesh, spec), runtimes.paddle_predictor, tmp_path)

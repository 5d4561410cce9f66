"""What gpt-oss alone has: clamps, and stacks that are stored transposed and have biases."""

import json

import numpy as np
import pytest

import polyshard
from polyshard.core.experts.clamped_swiglu import ClampedSwiGLU
from polyshard.weights.export.folder import export
from polyshard_conformance.checks import assert_close
from tests import oracle, tuning
from tests.helpers import long, one_backend
from tests.models.test_families import logits_of
from tests.models.test_state_dict import _with_an_adapter
from tests.weights.test_expert_files import load, ours

FIELDS = oracle.MIXTURES["gpt_oss"][1]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def test_the_activation_has_transformers_digits_at_the_clamps_and_near_zero(mesh, ops):
    import torch

    values = np.array([-900, -7.5, -7, -1e-6, 1e-6, 0.3, 7, 7.000001, 900], np.float32)
    pairs = np.stack(np.meshgrid(values, values), -1).reshape(len(values), -1)
    experts = oracle.make("gpt_oss").model.layers[0].mlp.experts
    experts.limit = 7.0
    exact = torch.tensor(pairs, dtype=torch.float64, requires_grad=True)
    (expected := experts._apply_gate(exact)).sum().backward()

    x = ops.detach(ops.tensor(pairs), requires_grad=True)
    y = ClampedSwiGLU(ops, experts.alpha, experts.limit)(x)
    ops.backward([y], [ops.zeros(y.shape, y) + 1])
    np.testing.assert_allclose(ops.numpy(y), expected.detach(), rtol=1e-5, atol=1e-30)
    np.testing.assert_allclose(ops.numpy(ops.grad(x)), exact.grad, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("rope_scaling", [None, {"rope_type": "default"}])
def test_transformers_loads_a_new_model_whose_down_matrices_are_square(tmp_path, rope_scaling):
    """The published ones are square too, so no shape tells which way round they are."""
    fields = {key: value for key, value in FIELDS.items() if key != "rope_parameters"}
    fields |= {"intermediate_size": 19, "initializer_range": 0.2, "rope_scaling": rope_scaling}
    model = polyshard.build(polyshard.GptOssSpec(**fields), polyshard.init("torch", device="cpu"))
    polyshard.save(model, tmp_path / "saved")
    export(tmp_path / "saved", base := tmp_path / "base")
    assert_close(ours(model), logits_of(oracle.load(base)))

    adapter = tmp_path / "adapter"
    theirs = tuning.save_adapter(base, adapter, target_modules=[], target_parameters=STACKS[1:])
    config = json.loads((path := adapter / "adapter_config.json").read_text())
    for version in (config["peft_version"], "0.17.0"):  # which turned only other models' factors
        path.write_text(json.dumps(config | {"peft_version": version}))
        assert_close(ours(load(adapter)), logits_of(theirs))


@pytest.mark.layouts(long("tp=1"), one_backend("tp=2,dp=2,ep=2"))
@pytest.mark.parametrize("is_adapted", [False, True], ids=["whole", "lora"])
def test_muon_and_weight_decay_leave_the_experts_biases_to_adam(
    ranks, layout, saved, tmp_path, is_adapted
):
    source = saved("gpt_oss")
    if is_adapted:
        tuning.save_adapter(source, tmp_path, target_modules=["q_proj"], target_parameters=STACKS)
        source = tmp_path
    train = {"optimizer": "muon", "weight_decay": 0.5, "balance_loss": 0.5}
    results = ranks.run(layout, tuning.ours, source, {"sequence": True, "zero": 1}, None, train)
    tuning.assert_same_run(results, *tuning.theirs(source, train))


@pytest.mark.layouts(one_backend("tp=2,dp=2,ep=2"))
def test_the_whole_state_dict_is_alike_under_any_layout(ranks, layout, saved):
    (expected,) = ranks.run("tp=1", _with_an_adapter, saved("gpt_oss"))
    for logits, state in ranks.run(layout, _with_an_adapter, saved("gpt_oss"), expected[1]):
        assert_close(logits, expected[0])
        assert_close(state, expected[1], 0)

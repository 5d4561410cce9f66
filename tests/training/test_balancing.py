"""The balancing loss, the selection bias, LoRA, DPO and Muon on MoE models, against fp64."""

import functools
import json
import re

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.weights.checkpoints.reading import open_checkpoint
from polyshard_conformance.checks import assert_close
from tests import oracle, runs, tuning
from tests.helpers import QUICK, cli, column, refusal

BALANCED = {"balance_loss": 0.5}
MOVING = BALANCED | {"balance_bias_rate": 0.02}
ALL = BALANCED | {"objective": "dpo", "dpo_beta": 0.3, "optimizer": "muon"}
LAYOUTS = {  # the options of [parallel], and of [train]
    "tp=1": [({}, {"micro_batch_size": 1}), ({}, {"micro_batch_size": 5, "recompute": True})],
    "dp=2,ep=2": [({}, {}), ({"zero": 2}, {"micro_batch_size": 1})],
    "tp=2": [({"sequence": True}, {})],
    "pp=2,dp=2,ep=2": [({"schedule": "interleaved", "zero": 1}, {"recompute": 1})],
    "tp=2,dp=2,ep=2": [({}, {}), ({"sequence": True, "zero": 3}, {"recompute": True})],
}
EVERY = pytest.mark.layouts(*LAYOUTS)
ADAPTERS = {
    "deepseek_v3": {"target_modules": "all-linear"},  # the experts, the router and attention
    "granitemoe": {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]},
    "ernie4_5_moe": {
        "target_modules": ["lm_head"],
        "target_parameters": ["experts.down_proj"],
        "modules_to_save": ["gate"],
    },
}


@functools.cache
def expected(source, *train):
    return tuning.theirs(source, train)


def check(ranks, layout, source, train):
    figures, weights = expected(source, *train.items())
    for parallel, more in LAYOUTS[layout]:
        results = ranks.run(layout, tuning.ours, source, parallel, None, train | more)
        tuning.assert_same_run(results, figures, weights)


@EVERY
@pytest.mark.parametrize(
    ("name", "train"),
    [("mixtral", ALL), ("deepseek_v3", MOVING), ("ernie4_5_moe", MOVING | {"optimizer": "muon"})],
    ids=["dpo-muon", "bias", "bias-muon"],
)
@pytest.mark.sampled
def test_a_balanced_run_equals_fp64(ranks, layout, saved, name, train):
    check(ranks, layout, saved(name), train)


@pytest.fixture(scope="session")
def adapter(saved, tmp_path_factory):
    @functools.cache
    def folder(name):
        tuning.save_adapter(saved(name), path := tmp_path_factory.mktemp("lora"), **ADAPTERS[name])
        return path

    return folder


@EVERY
@pytest.mark.parametrize(
    ("name", "train"),
    [("deepseek_v3", ALL), ("granitemoe", {}), ("ernie4_5_moe", MOVING)],
    ids=["dpo-muon", "plain", "bias"],
)
@pytest.mark.sampled
def test_lora_on_experts_equals_peft(ranks, layout, adapter, name, train):
    check(ranks, layout, adapter(name), train)


def test_generation_sees_an_adapter_on_latent_attention(mesh, adapter):
    source, prompts = adapter("deepseek_v3"), [[5, 9, 2, 30], [8]]
    ours = polyshard.generate(polyshard.load(source, mesh), prompts, max_new_tokens=6)
    assert ours == oracle.greedy(oracle.load(source).base_model.model, prompts, 6)


def model_of(name, **more):
    kind, fields = oracle.MIXTURES[name]
    sizes = {"type": kind, "vocab_size": 257, "initializer_range": 0.1}
    fields = {k: x for k, x in (fields | sizes | more).items() if k != "rope_parameters"}
    return "model={" + ", ".join(f"{key}={json.dumps(x)}" for key, x in fields.items()) + "}"


@pytest.mark.usefixtures("project")
def test_the_loss_and_the_bias_each_even_the_load():
    def load(out, *settings):
        steps = "train.steps=40", "train.lr=0.01", "train.save_every=0", "train.batch_size=8"
        runs.train(model_of("ernie4_5_moe"), f"out={out}", *steps, *settings)
        return np.mean(column(out, "expert_load")[-10:]) - 1

    alone = load("alone")
    assert load("loss", "train.balance_loss=0.5") < alone / 2
    assert load("bias", "train.balance_bias_rate=0.02") < alone / 2


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_run_resumes_on_any_ep_with_its_biases():
    settings = model_of("deepseek_v3"), "train.balance_loss=0.1", "train.balance_bias_rate=0.02"
    settings += "train.steps=4", "train.eps=1e-5", f"backend={QUICK}"
    runs.train(*settings, "out=alone")
    for stop, layout in enumerate([["--dp=2", "--ep=2"], ["--dp=3", "--ep=3", "parallel.zero=3"]]):
        done = cli("train", "run.toml", *settings, *layout, f"train.stop_after={stop + 1}")
        assert done.returncode == 0, done.stderr
    runs.train(*settings)
    for key in ("loss", "balance_loss", "expert_load", "idle_experts"):
        assert_close(column("run", key), column("alone", key))
    name = "model.layers.2.mlp.gate.e_score_correction_bias"
    ours, alone = (open_checkpoint(out).read(name, (slice(0, 9),)) for out in ("run", "alone"))
    assert ours.tolist() == alone.tolist()
    assert np.abs(ours).max() > 0.02


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["--ep=2"], "ep is 2 and dp is 1, .* such as 2"),
        (["--ep=2", "--dp=2"], "has no experts; leave ep out"),
        (["train.balance_loss=0.1"], "has no experts; leave it out"),
        ([model_of("mixtral", num_local_experts=2), "--dp=3", "--ep=3"], "use ep <= 2"),
        ([model_of("mixtral", num_experts_per_tok=8)], "num_experts_per_tok is 8, .* use 7"),
        ([model_of("mixtral", router_aux_loss_coef=0.1)], "set train.balance_loss to it"),
        ([model_of("mixtral"), "train.balance_bias_rate=0.1"], "has no selection bias"),
        ([model_of("mixtral"), "lora.targets=['w1']"], "leaves out the experts' w3"),
        ([model_of("deepseek_v3", n_group=2)], "n_group is 2"),
        ([model_of("deepseek_v3"), "lora.r=2", "train.balance_bias_rate=0.1"], "also_train"),
        ([model_of("mixtral"), "train.freeze=['*.w1']"], "end in down_proj, .* gate_up_proj"),
        ([model_of("mixtral"), "train.freeze=['model']", "train.balance_loss=1"], "nothing trains"),
        (
            [model_of("deepseek_v3"), "train.freeze=['*.gate']", "train.balance_bias_rate=0.1"],
            "matches every selection bias",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(capsys, settings, message):
    assert re.search(message, refusal(capsys, "train", "run.toml", *settings))


@pytest.mark.usefixtures("project")
def test_a_frozen_layers_bias_stays():
    freeze = "train.freeze=['model.layers.1', '*.gate.weight']"
    runs.train(model_of("deepseek_v3"), freeze, "train.balance_bias_rate=0.02", "train.steps=1")
    name, checkpoint = "model.layers.{}.mlp.gate.e_score_correction_bias", open_checkpoint("run")
    moved = [np.abs(checkpoint.read(name.format(i), (slice(0, 9),))).max() for i in (1, 2)]
    assert moved == pytest.approx([0, 0.02])


@pytest.mark.parametrize(
    ("name", "weight"), [("llama", 0.1), ("mixtral", -1), ("mixtral", np.inf), ("mixtral", "a")]
)
def test_a_users_loop_needs_experts_and_a_number(saved, name, weight):
    model = polyshard.load(saved(name), polyshard.init("torch"))
    with pytest.raises(InputError, match=r"a finite number above 0, .* a model with experts"):
        model([[1, 2]], labels=[[1, 2]], balance_loss=weight)


def test_a_router_stays_in_fp32_under_autocast(saved):
    import torch

    model, calls = polyshard.load(saved("mixtral"), polyshard.init("torch", device="cpu")), []
    router = model.model.layers[0].mlp.gate
    hook = router.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output)))
    with torch.autocast("cpu", torch.bfloat16):
        model([[1, 2, 3]])
    hook.remove()
    ((inputs, (weights, _)),) = calls
    assert torch.equal(weights, router(*inputs)[0])

"""LoRA, DPO and Muon, alone and together, equal their references under every layout."""

import functools

import numpy as np
import pytest

import polyshard
from polyshard.core.optim.master_weights import MasterWeights
from polyshard.core.optim.optimizer import Update
from polyshard.training.config import TrainConfig
from polyshard_conformance.checks import random
from tests import oracle, tuning
from tests.helpers import long, merge, shards
from tests.tuning import ADAPTERS

DPO, MUON = {"objective": "dpo", "dpo_beta": 0.3}, {"optimizer": "muon"}
LAYOUTS = {
    "tp=1": [{}],
    "tp=2": [{}, {"sequence": True}],
    "pp=2": [{"schedule": "interleaved"}],
    "dp=2": [{"zero": zero} for zero in range(4)],
    "tp=2,pp=2": [{"sequence": True}],
    "tp=2,dp=2": [{"zero": 3}],
}
EVERY = pytest.mark.layouts(*LAYOUTS)


@pytest.fixture(scope="session")
def adapter(saved, tmp_path_factory):
    @functools.cache
    def folder(name):
        base, fields = ADAPTERS.get(name, (name, {"target_modules": "all-linear"}))
        tuning.save_adapter(saved(base), path := tmp_path_factory.mktemp("adapter"), **fields)
        return path

    return folder


@functools.cache
def expected(source, *train):
    return tuning.theirs(source, train)


def check(ranks, layout, source, train, lora=None, reference=None):
    figures, weights = reference or expected(source, *train.items())
    for options in LAYOUTS[layout]:
        more = {"recompute": True} if options.get("sequence") or options.get("zero") == 3 else {}
        results = ranks.run(layout, tuning.ours, source, options, lora, train | more)
        tuning.assert_same_run(results, figures, weights)


@EVERY
@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.sampled
def test_lora_equals_peft(ranks, layout, adapter, name):
    check(ranks, layout, adapter(name), {})


@EVERY
@pytest.mark.parametrize("name", ["llama-odd", "gpt2-odd", "t5-odd"])
@pytest.mark.parametrize("train", [DPO, MUON], ids=["dpo", "muon"])
@pytest.mark.sampled
def test_dpo_and_muon_equal_fp64(ranks, layout, saved, name, train):
    # One gradient of this T5's embedding cancels to below the usual eps. AdamW then magnifies its
    # rounding so much that transformers' own fp32 run ends 7e-6 from fp64.
    check(
        ranks,
        layout,
        saved(name),
        train | {"eps": 1e-4} if name == "t5-odd" and train is MUON else train,
    )


@pytest.mark.layouts("tp=1", "tp=2,dp=2", *map(long, ["tp=2", "pp=2", "dp=2", "tp=2,pp=2"]))
@pytest.mark.parametrize("name", ["llama", "tables"])
@pytest.mark.sampled
def test_all_three_together_train_a_stored_adapter_on(ranks, layout, adapter, name):
    check(ranks, layout, adapter(name), DPO | MUON)


# These add no kind of matrix, norm or head to those of the other families.
ALIKE = "qwen2", "mistral", "ministral", "gemma3_text", "olmo2", "smollm3", "ernie4_5"


@pytest.mark.layouts("tp=2")
@pytest.mark.parametrize("name", [long(x) if x in ALIKE else x for x in oracle.FAMILIES])
@pytest.mark.one_backend
def test_every_family_has_all_three(ranks, layout, adapter, name):
    check(ranks, layout, adapter(name), DPO | MUON)


@functools.cache
def _from_a_new_adapter(source):
    import peft

    from polyshard.tools.parity.oracle.weights import weights_of

    start = merge([tuning.ours(polyshard.init("torch"), source, lora={"r": 3}, steps=0)[1]])
    config = peft.LoraConfig(r=3, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(oracle.load(source), config, autocast_adapter_dtype=False)
    for name, weight in weights_of(model).items():
        if weight.parameter.requires_grad:
            weight.fill(start[name])
    return tuning.theirs(source, DPO, model=model.eval())


@pytest.mark.layouts("tp=1", "tp=2,pp=2", "tp=2,dp=2", *map(long, ["tp=2", "pp=2", "dp=2"]))
@pytest.mark.one_backend
def test_a_new_adapters_reference_is_its_base(ranks, layout, saved):
    reference = _from_a_new_adapter(saved("llama-odd"))
    assert reference[0][0]["loss"] == pytest.approx(np.log(2))
    check(ranks, layout, saved("llama-odd"), DPO, {"r": 3}, reference)


def test_muon_is_within_about_a_percent_of_torchs(backend):
    """The gradients have full rank, since in a null space torch's bf16 amplifies rounding."""
    import torch

    from polyshard.tools.parity.oracle.optimizers import is_layer_matrix

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    model = polyshard.build(
        polyshard.LlamaSpec(**oracle.MODELS["llama"][1] | sizes), polyshard.init(backend)
    )
    held = [p for p in model.declared() if is_layer_matrix(p.name, p.tensor)]
    masters = MasterWeights(model, TrainConfig(**MUON).make_optimizer())
    before = merge([shards(held)])
    peers = {name: torch.tensor(x, requires_grad=True) for name, x in before.items()}
    muon = torch.optim.Muon(peers.values(), 0.01, adjust_lr_fn="match_rms_adamw")
    for step in (1, 2, 3):
        grads = [p.as_state(model.ops.tensor(random(*p.shape, seed=step))) for p in held]
        for name, grad in merge([shards(grads)]).items():
            peers[name].grad = torch.tensor(grad)
        masters.update(grads, Update(step, 0.01, 1.0))
        muon.step()
    for name, ours in merge([shards(held)]).items():
        theirs = peers[name].detach().numpy()
        assert np.linalg.norm(ours - theirs) < 0.015 * np.linalg.norm(theirs - before[name]), name

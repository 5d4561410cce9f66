"""LoRA, DPO and Muon, alone and together, equal their references under every layout."""

import functools

import numpy as np
import pytest

import polyshard
from polyshard_conformance.checks import assert_close
from tests import oracle, tuning
from tests.helpers import dealt, merge

DPO, MUON = {"objective": "dpo", "dpo_beta": 0.3}, {"optimizer": "muon"}
ADAPTERS = {  # a base, and the fields of PEFT's config
    "llama": (
        "llama-odd",
        {
            "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"],
            "rank_pattern": {"v_proj": 5, r"layers\.1\..*[qp]_proj": 1},
            "alpha_pattern": {"down_proj": 3},
            "modules_to_save": ["norm"],
        },
    ),
    "tables": (
        "llama-one-kv",
        {"target_modules": r".*(embed_tokens|lm_head|0.*[kv]_proj)", "use_rslora": True},
    ),
    "gpt2": (
        "gpt2",
        {"target_modules": "all-linear", "fan_in_fan_out": True, "modules_to_save": ["lm_head"]},
    ),
    "t5": ("t5-odd", {"target_modules": ["q", "k", "o", "wi_1", "wo"], "r": 5}),
}
LAYOUTS = {
    "tp=1": [{}],
    "tp=2": [{}, {"sequence": True}],
    "pp=2": [{"schedule": "interleaved"}],
    "dp=2": [{"zero": zero} for zero in range(4)],
    "tp=2,pp=2": [{"sequence": True}],
    "tp=2,dp=2": [{"zero": 3}],
}
EVERY = pytest.mark.layouts(*list(LAYOUTS)[:4], *map(dealt, list(LAYOUTS)[4:]))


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
        found, shards = zip(*results, strict=True)
        assert all(each == found[0] for each in found)
        for ours, theirs in zip(found[0], figures, strict=True):
            assert_close(ours, theirs)
        assert_close(merge(shards), weights)


@EVERY
@pytest.mark.parametrize("name", ["llama", *map(dealt, list(ADAPTERS)[1:])])
def test_lora_equals_peft(ranks, layout, adapter, name):
    check(ranks, layout, adapter(name), {})


@EVERY
@pytest.mark.parametrize("name", ["llama-odd", dealt("gpt2-odd"), dealt("t5-odd")])
@pytest.mark.parametrize("train", [DPO, MUON], ids=["dpo", "muon"])
def test_dpo_and_muon_equal_fp64(ranks, layout, saved, name, train):
    check(ranks, layout, saved(name), train)


@EVERY
@pytest.mark.parametrize("name", [dealt("llama"), dealt("tables")])
def test_all_three_together_train_a_stored_adapter_on(ranks, layout, adapter, name):
    check(ranks, layout, adapter(name), DPO | MUON)


@pytest.mark.layouts("tp=2")
@pytest.mark.parametrize("name", [dealt(name) for name in oracle.FAMILIES])
def test_every_family_has_all_three(ranks, layout, adapter, name):
    check(ranks, layout, adapter(name), DPO | MUON)


@functools.cache
def _from_a_new_adapter(source):
    import peft
    import torch

    start = merge([tuning.ours(polyshard.init("torch"), source, lora={"r": 3}, steps=0)[1]])
    config = peft.LoraConfig(r=3, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(oracle.load(source), config, autocast_adapter_dtype=False)
    for name, p in model.named_parameters():
        if p.requires_grad:
            p.data = torch.tensor(start[tuning.our_name(name)], dtype=torch.float64)
    return tuning.theirs(source, DPO, model=model.eval())


@EVERY
def test_a_new_adapters_reference_is_its_base(ranks, layout, saved):
    reference = _from_a_new_adapter(saved("llama-odd"))
    assert reference[0][0]["loss"] == pytest.approx(np.log(2))
    check(ranks, layout, saved("llama-odd"), DPO, {"r": 3}, reference)


def test_muon_is_within_a_percent_or_so_of_torchs(backend, saved):
    import torch

    source, model = saved("llama-odd"), oracle.load(saved("llama-odd"), "float32")
    named = {name: p for name, p in model.named_parameters() if tuning.is_muons(name, p)}
    before = {name: p.detach().numpy().copy() for name, p in named.items()}
    muon = torch.optim.Muon(named.values(), tuning.TRAIN["lr"], adjust_lr_fn="match_rms_adamw")
    (-tuning._log_probabilities(model, tuning.examples(1, False, False)).sum()).backward()
    muon.step()
    after = merge([tuning.ours(polyshard.init(backend), source, train=MUON, steps=1)[1]])
    ours, theirs = (
        np.concatenate([(weights[name] - before[name]).ravel() for name in named])
        for weights in (after, {name: p.detach().numpy() for name, p in named.items()})
    )
    assert np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < 0.02

"""Adapters as trainers and older releases of PEFT save them."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import polyshard
from polyshard.core.errors import InputError
from polyshard.weights.loading import open_store
from polyshard_conformance.checks import assert_close
from tests import oracle, runs, tuning
from tests.helpers import long
from tests.weights.test_adapters import logits_of, their_logits

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.filterwarnings("ignore::UserWarning")]

TABLES = "embed_tokens", "lm_head"
TIED = {"ensure_weight_tying": True}


def load(source, **options):
    return polyshard.load(source, polyshard.init("torch", device="cpu"), **options)


def config_of(folder):
    return json.loads(Path(folder, "adapter_config.json").read_text())


def change_config(folder="adapter", drop=(), **keys):
    values = {key: x for key, x in (config_of(folder) | keys).items() if key not in drop}
    Path(folder, "adapter_config.json").write_text(json.dumps(values))


def on_base(base, folder, resize=None):
    import peft

    model = oracle.load(base, "float32")
    if resize:
        model.resize_token_embeddings(resize)
    return peft.PeftModel.from_pretrained(model, folder)


def assert_read_and_exported_rightly(base, expected, resize=None):
    """The folder "adapter" must give those logits, and so must a checkpoint and every export."""
    model = load("adapter")
    assert_close(logits_of(model), expected)
    polyshard.save(model, "saved")
    polyshard.export("adapter", "merged")
    assert_close(their_logits(oracle.load("merged")), expected)
    for source in ("adapter", "saved"):
        polyshard.export(source, folder := f"from-{source}", adapter=True)
        assert_close(their_logits(on_base(base, folder, resize)), expected)
        assert_close(logits_of(load(folder)), expected)


def train_on(source):
    return tuning.ours(polyshard.init("torch", device="cpu"), source, steps=2)


def test_a_note_is_ignored_and_carried_and_a_secret_is_not(saved):
    expected = their_logits(tuning.save_adapter(saved("llama"), "adapter"))
    digest, before = open_store("adapter").digest, config_of("adapter")
    notes = {"unsloth_training_method": "lora", "use_packing": True, "run": {"epochs": 3}}
    private = {"token": "hf_1", "hub_token": "hf_2", "output_dir": "/home/someone/out"}
    change_config(**notes | private | {"run": {"epochs": 3, "wandb_api_key": "3"}})
    assert open_store("adapter").digest == digest
    assert_read_and_exported_rightly(saved("llama"), expected)
    exported = config_of("from-adapter")
    assert exported.keys() == before.keys() | notes.keys()
    assert {key: exported[key] for key in notes} == notes
    change_config(peft_version="0.30.1.dev0@abc", drop=["use_packing", "run", *private])
    assert_close(logits_of(load("adapter")), expected)


def test_every_setting_of_the_installed_peft_is_known(saved):
    """A later release's keys are refused if they are set, so a forgotten one would be too."""
    import peft

    from polyshard.weights.peft import config

    known = {*config.PeftConfig.model_fields, *config._HARMLESS, *config._VARIANTS}
    is_later = config._version(peft.__version__) > config._NEWEST_KNOWN
    assert is_later or peft.LoraConfig().to_dict().keys() <= known | config._ALLOWED.keys()


def tokens(indices, **fields):
    return {"trainable_token_indices": indices} | fields


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama-odd", TIED | {"modules_to_save": [*TABLES]}),
        long("llama-odd", TIED | {"modules_to_save": ["lm_head"], "resize": 40}),
        long("llama-odd", TIED | {"modules_to_save": ["norm"]}),
        long("llama", TIED | {"modules_to_save": [*TABLES]}),
        long("gpt2", TIED | {"modules_to_save": ["lm_head"]}),
        ("gpt2", TIED | {"modules_to_save": ["wte"]}),  # a name for which PEFT does not tie
        ("llama-odd", TIED | {"target_modules": ["embed_tokens", "q_proj"]}),
        long("gemma2", TIED | {"target_modules": ["lm_head"]}),
        long("gpt2", TIED | {"target_modules": ["lm_head"]}),
        long("llama-odd", TIED | {"target_modules": r".*\.embed_tokens"}),
        ("llama-odd", tokens([9, 5, 20])),
        long("llama", tokens([9, 5, 20])),
        long("gpt2", tokens([9, 5, 20])),
        long("gemma2", tokens({"embed_tokens": [9, 5], "lm_head": [9, 5]})),
        ("llama-odd", tokens({"embed_tokens": [9, 5], "lm_head": [6]})),
        long("llama-odd", tokens({"lm_head": [6]})),
        long("llama-odd", tokens([9, 5, 20], target_modules=["lm_head"])),
        long("llama-odd", tokens([9, 38, 39], resize=40)),
        ("llama", tokens([9, 33], resize=35)),
    ],
)
def test_tied_tables_and_trainable_tokens_give_pefts_logits(saved, name, fields):
    expected = their_logits(tuning.save_adapter(saved(name), "adapter", **fields))
    assert_read_and_exported_rightly(saved(name), expected, fields.get("resize"))


def test_new_tokens_may_come_without_their_tables(saved):
    new = tokens({table: [33, 32] for table in TABLES}, resize=34)
    model = tuning.save_adapter(saved("llama"), "whole", **new)
    model.save_pretrained("adapter", save_embedding_layers=False)
    assert_read_and_exported_rightly(saved("llama"), their_logits(model), 34)
    change_config(**tokens({table: [33, 10**9] for table in TABLES}))
    with pytest.raises(InputError, match="has the token 1000000000"):
        load("adapter")


def test_a_tied_table_trains_on_as_in_peft(saved):
    tuning.save_adapter(saved("llama-odd"), "adapter", modules_to_save=[*TABLES], **TIED)
    tuning.assert_same_run([train_on("adapter")], *tuning.theirs("adapter", steps=2))


@pytest.mark.usefixtures("tuning_project")
def test_a_tied_table_stays_tied_through_a_resumed_run():
    from tests import chats

    chats.write_model(hidden_size=8, intermediate_size=8, tie_word_embeddings=True)
    tuning.save_adapter("base", "adapter", modules_to_save=[*TABLES], **TIED)
    settings = "model.from=./adapter", f"lora.also_train={json.dumps(TABLES)}"
    expected = runs.train(*settings, "out=unbroken")
    runs.train(*settings, "train.stop_after=2")
    assert runs.train(*settings) == expected
    assert load("run").spec.tie_word_embeddings
    polyshard.export("run", "again", adapter=True)
    assert config_of("again")["ensure_weight_tying"]
    assert_close(their_logits(on_base("base", "again")), logits_of(load("run")))


@pytest.mark.parametrize("fields", [tokens([5]), TIED | {"target_modules": ["embed_tokens"]}])
def test_what_a_run_would_train_differently_is_refused_with_a_fix(saved, fields):
    tuning.save_adapter(saved("llama-odd"), "adapter", **fields)
    polyshard.export("adapter", "again", adapter=True)
    for source in ("adapter", "again"):
        with pytest.raises(InputError, match=f"{next(iter(fields))}.*polyshard export {source}"):
            train_on(source)
    polyshard.export("adapter", "merged")
    assert tuning.ours(polyshard.init("torch", device="cpu"), "merged", lora={"r": 2}, steps=1)


def test_a_parameters_name_does_not_select_a_dense_layer_of_that_name(saved):
    model = tuning.save_adapter(saved("qwen3_moe"), "adapter", target_modules="all-linear")
    assert "down_proj" in config_of("adapter")["target_parameters"]
    assert_close(logits_of(load("adapter")), their_logits(model))


def write_adapter(base, tensors, **keys):
    """Write a PEFT folder of rank 2 and scale 3."""
    Path("adapter").mkdir()
    named = {f"base_model.model.{k}.weight": np.ascontiguousarray(x) for k, x in tensors.items()}
    save_file(named, "adapter/adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "bias": "none"}
    config = usual | {"base_model_name_or_path": str(base)} | keys
    Path("adapter/adapter_config.json").write_text(json.dumps(config))


def with_weights(base, weights):
    """Return the logits of a model whose files hold `weights`."""
    Path("changed").mkdir()
    Path("changed/config.json").write_bytes((base / "config.json").read_bytes())
    save_file(weights, "changed/model.safetensors", {"format": "pt"})
    return their_logits(oracle.load("changed"))


def write_older_adapter(base, targets, scale=lambda path: 3, whole=(), **keys):
    """Adapt the tensors of the model's files, which are the modules of transformers 4."""
    weights, tensors, rng = load_file(base / "model.safetensors"), {}, np.random.default_rng(0)
    for name, weight in weights.items():
        path = name.removesuffix(".weight")
        if any(f".{x}." in name for x in whole):
            weight += 0.1 * rng.standard_normal(weight.shape, np.float32)
            tensors[path] = weight
        elif path.endswith(tuple(f".{x}" for x in targets)):
            shapes = (2, weight.shape[1]), (len(weight), 2)
            a, b = (0.2 * rng.standard_normal(shape, np.float32) for shape in shapes)
            weight += scale(path) * b @ a
            tensors |= {f"{path}.lora_A": a, f"{path}.lora_B": b}
    write_adapter(base, tensors, target_modules=targets, modules_to_save=list(whole), **keys)
    return with_weights(base, weights)


PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]


@pytest.mark.parametrize(
    ("name", "targets", "keys"),
    [
        ("mixtral", ["q_proj", "gate", "w1", "w2", "w3"], {}),
        long("mixtral", ["block_sparse_moe.gate"], {}),
        long("mixtral", ["q_proj"], {"whole": ["block_sparse_moe.gate"]}),
        ("mixtral", ["q_proj"], {"whole": ["w1", "w2", "w3", "gate"]}),
        long("mixtral", ["w3", "experts.2.w2"], {}),
        long("mixtral", ["w1", "w3"], {"use_rslora": True, "scale": lambda path: 6 / 2**0.5}),
        (
            "qwen3_moe",
            ["gate", *PROJECTIONS],
            {"alpha_pattern": {"up_proj": 2}, "scale": lambda x: 1 if "up_proj" in x else 3},
        ),
        ("granitemoe", ["router.layer"], {}),
        long("ernie4_5_moe", ["gate", *PROJECTIONS], {}),
        long("deepseek_v3", ["o_proj", *PROJECTIONS], {}),
    ],
)
def test_routers_and_experts_load_under_the_names_of_transformers_4(saved, name, targets, keys):
    assert_read_and_exported_rightly(saved(name), write_older_adapter(saved(name), targets, **keys))


def test_single_experts_factors_train_on_as_the_stacks_that_peft_makes_of_them(saved):
    write_older_adapter(saved("mixtral"), ["w1", "w2", "w3"], task_type="CAUSAL_LM")
    tuning.assert_same_run([train_on("adapter")], *tuning.theirs("adapter", steps=2))


def test_half_of_a_stack_does_not_train_on_and_a_lost_expert_is_noticed(saved):
    write_older_adapter(saved("mixtral"), ["w1"])
    with pytest.raises(InputError, match="only one of the experts' gate and up"):
        train_on("adapter")
    tensors = load_file(file := "adapter/adapter_model.safetensors")
    save_file({key: x for key, x in tensors.items() if ".experts.3." not in key}, file)
    with pytest.raises(InputError, match=r"disagree on whether .*experts\.3\.w1"):
        load("adapter")


def write_stacked_adapter(inner, is_transposed, **keys):
    """Adapt each `gate_up_proj`, which is square if `inner` is 8, and return the logits."""
    import torch

    sizes = oracle.MODELS["llama"][1] | {"intermediate_size": inner, "num_hidden_layers": 1}
    polyshard.save(polyshard.build(polyshard.MixtralSpec(**sizes), polyshard.init("torch")), "new")
    polyshard.export("new", "base")
    model = oracle.load("base", "float32")
    stack = model.model.layers[0].mlp.experts.gate_up_proj.data
    matrices = stack.mT if is_transposed else stack
    count, outputs, inputs = matrices.shape
    a, b = torch.randn(count * 2, inputs), torch.randn(outputs, 2 * count)
    matrices += 3 * torch.einsum("ore,eri->eoi", b.view(-1, 2, count), a.view(count, 2, -1))
    factors = {"lora_A": a.numpy(), "lora_B": b.numpy()}
    tensors = {f"model.layers.0.mlp.experts.{key}": x for key, x in factors.items()}
    write_adapter("base", tensors, target_modules=[], target_parameters=["gate_up_proj"], **keys)
    return their_logits(model)


def test_factors_from_before_peft_0_19_1_are_turned_round():
    expected = write_stacked_adapter(8, is_transposed=True, peft_version="0.18.1")
    assert_read_and_exported_rightly("base", expected)
    assert config_of("from-adapter")["peft_version"] == "0.19.1"
    for version in ("0.18.2.dev0@UNKNOWN", "0.19.0"):
        change_config(peft_version=version)
        assert_close(logits_of(load("adapter")), expected)
    change_config(drop=["peft_version"], qalora_group_size=16)  # as 0.17 wrote it
    assert_close(logits_of(load("adapter")), expected)
    for version in (None, "0.19.1.dev0@abc", "unknown"):
        change_config(peft_version=version, drop=["qalora_group_size"])
        with pytest.raises(InputError, match="set peft_version"):
            load("adapter")


def test_later_factors_and_those_of_earlier_exports_are_read_as_they_are():
    expected = write_stacked_adapter(8, is_transposed=False)
    for version in ("0.19.1", "0.19.2.dev0@abc", "0.21.0"):
        change_config(peft_version=version)
        assert_close(logits_of(load("adapter")), expected)
    change_config(drop=["peft_version", "bias"], inference_mode=True)
    assert_close(logits_of(load("adapter")), expected)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_shapes_that_tell_the_layout_overrule_the_version(is_transposed):
    expected = write_stacked_adapter(5, is_transposed)
    for version in (None, "0.18.1", "0.21.0"):
        change_config(peft_version=version)
        assert_close(logits_of(load("adapter")), expected)

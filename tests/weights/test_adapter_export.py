"""The folder that `export --adapter` writes, and the cases that it refuses."""

import getpass
import shutil
import subprocess
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import polyshard
from polyshard_conformance.checks import assert_close
from tests import chats, oracle, runs, tuning
from tests.helpers import cli_here, long, read_spec, refusal
from tests.weights.test_adapters import logits_of, their_logits
from tests.weights.test_peft_folders import config_of, load, on_base

pytestmark = [
    pytest.mark.usefixtures("tuning_project"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
LORA = "lora.r=2", "train.steps=1"


def auto_peft(folder):
    import peft

    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


def test_an_override_that_changes_the_logits_needs_a_base_that_has_it(capsys):
    runs.train(*LORA, "model.rope_theta=100")
    message = refusal(capsys, "export", "run", "adapter", "--adapter")
    assert "rope_theta=100.0, where its base has 10000.0" in message
    assert not Path("adapter").exists()
    config = shutil.copytree("base", Path("copy")) / "config.json"
    config.write_text(config.read_text().replace("10000.0", "100.0"))
    cli_here("export", "run", "adapter", "--adapter", "--base=copy")
    assert_close(their_logits(auto_peft("adapter")), logits_of(load("run")))


def test_overrides_that_cannot_change_the_logits_are_no_obstacle():
    chats.write_model(hidden_size=8, intermediate_size=8, tie_word_embeddings=True)
    free = "max_position_embeddings=64", "initializer_range=0.1", "attention_dropout=0.1"
    free += "hidden_act=swish", "pad_token_id=3", "tie_word_embeddings=false"
    runs.train(*LORA, *(f"model.{x}" for x in free))
    polyshard.export("run", "adapter", adapter=True)
    assert_close(their_logits(auto_peft("adapter")), logits_of(load("run")))


@pytest.mark.parametrize(
    ("name", "fields", "changed"),
    [
        ("llama", {"rms_norm_eps": 0.1, "hidden_act": "relu"}, ["hidden_act", "rms_norm_eps"]),
        ("llama", {"head_dim": None}, []),
        ("llama", {"rope_scaling": None}, []),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, ["rope_scaling"]),
        ("mixtral", {"sliding_window": 2}, ["sliding_window"]),
        (
            "mixtral",
            {"router_jitter_noise": 0.0, "num_experts_per_tok": 1},
            ["num_experts_per_tok"],
        ),
        ("gpt2", {"activation_function": "gelu_pytorch_tanh", "n_inner": 64}, []),
        ("t5", {"initializer_factor": 2.0, "dropout_rate": 0.2}, []),
        ("t5", {"dense_act_fn": None, "is_gated_act": None}, []),
    ],
)
def test_fields_are_compared_by_their_effect(saved, name, fields, changed):
    from polyshard.weights.export.overrides import changed_fields

    assert changed_fields(read_spec(saved(name), fields), read_spec(saved(name))) == changed


def test_autopeft_loads_an_adapter_whose_tokenizer_grew_the_vocabulary():
    chats.write_model(vocab_size=258, hidden_size=8, intermediate_size=8)
    runs.train(*LORA, "model.vocab_size=260", 'lora.also_train=["embed_tokens", "lm_head"]')
    polyshard.export("run", "adapter", adapter=True)
    assert_close(their_logits(auto_peft("adapter")), logits_of(load("run")))


@pytest.mark.parametrize("inside", [True, False])
def test_a_local_base_is_found_after_both_folders_have_moved(project, monkeypatch, inside):
    runs.train(*LORA)
    expected = logits_of(load("run"))
    if not inside:
        monkeypatch.chdir(project.anchor)
    polyshard.export(project / "run", project / "out/adapter", adapter=True)
    monkeypatch.chdir(project)
    for file in Path("out/adapter").iterdir():
        assert project.name.encode() not in file.read_bytes()
    Path("there").mkdir()
    for name in ("base", "out"):
        Path(name).rename(Path("there", name))
    chats.write_model()  # another model, under the name that the base had
    assert_close(logits_of(load("there/out/adapter")), expected)
    monkeypatch.chdir("there" if inside else "there/out/adapter")
    assert_close(their_logits(auto_peft("out/adapter" if inside else ".")), expected)


def test_the_users_name_stays_out_of_the_folder(project, monkeypatch):
    home = project / "home" / "somebody"
    shutil.copytree("base", home / "models/tiny")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setattr(getpass, "getuser", lambda: "somebody")
    runs.train(*LORA, "model.from=~/models/tiny")
    polyshard.export("run", "adapter", adapter=True)
    assert not any(b"somebody" in file.read_bytes() for file in Path("adapter").iterdir())
    assert_close(logits_of(load("adapter")), expected := logits_of(load("run")))
    (home / "models/tiny").rename("tiny")
    assert_close(logits_of(load("adapter")), expected)


def test_a_snapshot_in_the_hubs_cache_is_named_as_on_the_hub():
    shutil.copytree("base", snapshot := f"cache/models--some-one--tiny/snapshots/{'a' * 40}")
    runs.train(*LORA, f"model.from={snapshot}")
    polyshard.export("run", "adapter", adapter=True)
    config = config_of("adapter")
    assert (config["base_model_name_or_path"], config["revision"]) == ("some-one/tiny", "a" * 40)


def follow_advice(capsys):
    """Export or copy the base as the refusal says, and then the adapter."""
    command = refusal(capsys, "export", "run", "adapter", "--adapter").split("`")[1]
    program, *words = command.replace("DIR", "published").split()
    if program == "polyshard":
        cli_here(*words)
    else:
        subprocess.run([program, *words], check=True)
    cli_here("export", "run", "adapter", "--adapter", "--base=published")
    assert config_of("adapter")["base_model_name_or_path"] == "./published"
    assert_close(their_logits(auto_peft("adapter")), logits_of(load("run")))


def test_a_base_that_only_the_run_has_kept_is_copied_first(capsys):
    runs.train(*LORA)
    shutil.rmtree("base")
    follow_advice(capsys)


def test_a_base_that_is_a_checkpoint_is_exported_first(capsys):
    runs.train("train.steps=1", "out=parent")
    runs.train(*LORA, "model.from=parent")
    follow_advice(capsys)


def test_only_the_same_values_stand_for_a_base_that_is_a_checkpoint():
    from polyshard.weights.checkpoints.bases import Address
    from polyshard.weights.checkpoints.reading import open_base

    runs.train("train.steps=1", "out=parent")
    polyshard.export("parent", "same")
    polyshard.export("parent", "rounded", dtype="bf16")
    address = Address.of(open_base("parent"), Path())
    found = [address.accepts(open_base(x), Path(), open_base) for x in ("same", "rounded", "base")]
    assert found == [True, False, False]


@pytest.mark.parametrize(
    "fields",
    [
        {"use_rslora": True, "lora_alpha": 5},
        long({"rank_pattern": {"v_proj": 5}}),
        {"use_rslora": True, "rank_pattern": {"v_proj": 1}, "alpha_pattern": {r"1\..*q_proj": 3}},
    ],
)
def test_readers_that_know_only_lora_alpha_get_the_right_update(saved, fields):
    model = tuning.save_adapter(saved("llama"), "adapter", **fields)
    polyshard.export("adapter", "again", adapter=True)
    assert_close(their_logits(oracle.load("again")), their_logits(model))
    config, tensors = config_of("again"), load_file("again/adapter_model.safetensors")
    assert not config["use_rslora"]
    for name in (name for name in tensors if "lora_A" in name):
        a, b = tensors[name], tensors[name.replace("lora_A", "lora_B")]
        update = model.get_submodule(name.partition(".lora_A")[0]).get_delta_weight("default")
        assert len(a) == config["r"]  # llama.cpp divides by the one, and vLLM by the other
        assert_close(config["lora_alpha"] / len(a) * b @ a, update.detach().numpy())


def test_a_changed_embedding_does_not_change_the_head_that_the_base_ties_to_it(saved):
    model = polyshard.add_lora(load(saved("llama-odd")), targets=["lm_head"])
    model.model.embed_tokens.weight.data *= 2
    polyshard.save(model, "saved")
    polyshard.export("saved", "adapter", adapter=True)
    expected = logits_of(model)
    assert_close(their_logits(on_base(saved("llama-odd"), "adapter")), expected)

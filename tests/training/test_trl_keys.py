"""A key of TRL's or of transformers' Trainer is answered with ours."""

import dataclasses
import re
from types import SimpleNamespace

import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.data.config import DataConfig
from polyshard.lora.config import LoraConfig
from polyshard.training import trl_keys
from polyshard.training.config import ParallelConfig, RunConfig, TrainConfig
from polyshard.training.config_file import read_config
from tests.helpers import refusal

MINIMAL = {"model": {"type": "llama"}, "data": {"path": "text.txt"}}
SECTIONS = {"train": TrainConfig, "data": DataConfig, "lora": LoraConfig}
SECTIONS |= {"parallel": ParallelConfig, "model": polyshard.LlamaSpec}


def error_of(*overrides):
    with pytest.raises(InputError) as caught:
        read_config(MINIMAL, overrides)
    return str(caught.value)


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("learning_rate", "use train.lr$"),
        ("gradient_accumulation_steps", "train.batch_size to micro batch x accumulation steps x"),
        ("bf16", 'train.precision="bf16"'),
        ("beta", "train.dpo_beta for DPO, train.kl_coef for GRPO"),
        ("epsilon_high", "train.clip_range"),
        ("lmbda", "train.on_policy"),
        ("use_vllm", "no key is needed: the model that trains also samples"),
        ("max_length", "data.seq_len"),
        ("output_dir", "key out$"),
        ("lora_r", "lora.r$"),
        ("target_modules", "lora.targets"),
        ("resume_from_checkpoint", "no key is needed: running the same command again"),
        ("load_best_model_at_end", "no key is needed: RUN_FOLDER/best"),
        ("load_in_4bit", 'use lora.quantize="nf4"'),
        ("bnb_4bit_quant_type", 'use lora.quantize="nf4"'),
        ("quantization_config", 'use lora.quantize="nf4"'),
        ("bnb_4bit_compute_dtype", "use train.precision"),
        ("load_in_8bit", "is not supported"),
    ],
)
def test_our_key_is_named_in_whichever_section_theirs_was_typed(key, advice):
    assert re.search(f"^unknown key '{key}'; .*{advice}", error_of(f"{key}=1"))
    for section in SECTIONS:
        message = error_of(f"{section}.{key}=1")
        assert re.search(f"^{section}: unknown key '{key}'; .*{advice}", message)


@pytest.mark.usefixtures("project")
def test_the_command_answers_all_of_their_keys_in_one_line(capsys):
    assert refusal(
        capsys, "train", "run.toml", "train.learning_rate=1e-4", "train.max_steps=3"
    ) == (
        "train: unknown key 'learning_rate'; use train.lr. "
        "Also, train: unknown key 'max_steps'; use train.steps"
    )


def test_a_key_that_both_have_is_refused_only_in_another_section():
    config = read_config(MINIMAL, ["seed=1", "train.weight_decay=0.5", "train.warmup_steps=2"])
    assert (config.seed, config.train.weight_decay, config.train.warmup_steps) == (1, 0.5, 2)
    assert "top-level key seed" in error_of("train.seed=1")
    assert "use train.weight_decay" in error_of("data.weight_decay=0")


def test_a_model_may_have_a_field_with_the_name_of_one_of_their_keys(monkeypatch):
    class Spec(polyshard.LlamaSpec):
        max_length: int = 1

    monkeypatch.setattr(trl_keys, "find_plugins", lambda: SimpleNamespace(models={"own": Spec}))
    assert read_config(MINIMAL, ["model.max_length=9"]).model["max_length"] == 9


def test_every_key_that_the_advice_names_exists():
    advice = " ".join(trl_keys.ADVICE.values())
    named = set(re.findall(rf"\b({'|'.join(SECTIONS)})\.(\w+)", advice))
    named -= {("model", "from"), ("model", "revision")}
    named -= {("train", key) for key in TrainConfig.built_in_settings()}
    assert len(named) > 30
    assert not [(name, key) for name, key in named if key not in SECTIONS[name].model_fields]
    assert set(re.findall(r"top-level key (\w+)", advice)) <= RunConfig.model_fields.keys()


@pytest.mark.long
def test_every_key_of_the_installed_trl_has_advice():
    import transformers
    import trl
    from trl.experimental.gkd import GKDConfig

    classes = [trl.SFTConfig, trl.DPOConfig, trl.ModelConfig, trl.ScriptArguments]
    classes += [trl.GRPOConfig, trl.DistillationConfig, GKDConfig]
    classes.append(transformers.Seq2SeqTrainingArguments)
    theirs = {field.name for each in classes for field in dataclasses.fields(each) if field.init}
    assert not theirs - trl_keys.ADVICE.keys()

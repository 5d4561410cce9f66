"""MoE models in Hugging Face's and PEFT's files."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import polyshard
from polyshard.core.errors import InputError
from polyshard.weights.export.folder import export
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import read_spec
from tests.models.test_families import IDS, MASK, logits_of


def ours(model):
    return model(IDS, MASK).logits.detach().numpy()[MASK == 1]


def load(source, **options):
    return polyshard.load(source, polyshard.init("torch", device="cpu"), **options)


def tensors(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}


@pytest.mark.parametrize("name", oracle.MIXTURES)
def test_an_export_has_the_tensors_that_transformers_writes(saved, tmp_path, name):
    polyshard.save(load(saved(name)), tmp_path / "saved")
    export(tmp_path / "saved", exported := tmp_path / "exported", max_shard_size=20000)
    assert_close(tensors(exported), tensors(saved(name)), 0)
    assert np.array_equal(logits_of(oracle.load(exported)), logits_of(oracle.load(saved(name))))
    assert read_spec(exported).huggingface_config() == read_spec(saved(name)).huggingface_config()


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "ernie4_5_moe"])
def test_files_with_stacked_experts_load_too(saved, tmp_path, name):
    oracle.make(name).save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("experts.down_proj") for key in tensors(tmp_path))
    assert np.array_equal(ours(load(tmp_path)), ours(load(saved(name))))


def test_a_selection_bias_stays_in_fp32(saved, tmp_path):
    key = "model.layers.1.mlp.gate.e_score_correction_bias"
    polyshard.save(load(saved("deepseek_v3"), precision="bf16"), tmp_path / "saved")
    export(tmp_path / "saved", tmp_path / "exported", dtype="bf16")
    assert (
        tensors(tmp_path / "exported")[key].tobytes()
        == tensors(saved("deepseek_v3"))[key].tobytes()
    )


def changed(source, folder, change):
    shutil.copytree(source, folder)
    change(held := tensors(folder))
    save_file(held, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("deepseek_v3", "model.layers.3.mlp.experts.5.up_proj.weight"),
        ("ernie4_5_moe", "model.mtp_block.0.input_layernorm.weight"),
    ],
)
def test_the_layer_that_predicts_a_second_token_is_passed_over(saved, tmp_path, name, key):
    folder = changed(saved(name), tmp_path / "model", lambda held: held.update({key: np.ones(3)}))
    assert np.array_equal(ours(load(folder)), ours(load(saved(name))))


def test_a_missing_expert_is_named(saved, tmp_path):
    key = "model.layers.2.block_sparse_moe.experts.4.w3.weight"
    with pytest.raises(InputError, match=f"lacks {key}"):
        load(changed(saved("mixtral"), tmp_path / "model", lambda held: held.pop(key)))


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        *((name, {}) for name in oracle.MIXTURES),
        ("mixtral", {"targets": ["w1", "w3", "gate"], "rslora": True}),
        ("granitemoe", {"targets": ["router", "output_linear"]}),
        ("qwen3_moe", {"targets": ["q_proj", "gate_proj", "up_proj"], "dropout": 0.1}),
        ("mixtral", {"targets": ["q_proj"], "also_train": ["experts", "gate"]}),
        ("gpt_oss", {"targets": ["router"], "also_train": ["experts", "self_attn"]}),
        ("deepseek_v3", {"targets": ["o_proj"], "also_train": ["gate", "shared_experts"]}),
        ("ernie4_5_moe", {"targets": ["o_proj"], "also_train": ["gate"]}),  # which has a child
    ],
)
def test_peft_and_a_merged_model_give_an_adapters_logits(saved, tmp_path, name, lora):
    import torch

    model = polyshard.add_lora(load(saved(name)), r=3, **lora)
    torch.manual_seed(0)
    for p in (p for p in model.parameters() if p.requires_grad):
        p.data += 0.05 * torch.randn_like(p)
    polyshard.save(model, tmp_path / "saved")
    for folder, is_adapter in (("adapter", True), ("merged", False)):
        export(tmp_path / "saved", tmp_path / folder, adapter=is_adapter)
        assert_close(logits_of(oracle.load(tmp_path / folder)), ours(model))
        assert_close(ours(load(tmp_path / folder)), ours(model))

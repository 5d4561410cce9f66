"""A model's files are refused past their limits, and are read in time linear in their tensors."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import polyshard
from polyshard.core.errors import InputError
from polyshard.core.shapes.backend import shape_mesh
from polyshard.storage.hub import without_secrets
from polyshard.weights.sources import tensor_files
from tests import chats
from tests.helpers import QUICK
from tests.weights.test_huggingface import edited


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("llama", "num_hidden_layers"),
        ("llama", "head_dim"),
        ("llama", "hidden_size"),
        ("llama", "num_attention_heads"),
        ("gpt2", "n_layer"),
        ("t5", "num_decoder_layers"),
        ("t5", "relative_attention_num_buckets"),
        ("mixtral", "num_local_experts"),
        ("ernie4_5_moe", "moe_num_experts"),
        ("deepseek_v3", "n_routed_experts"),
        ("deepseek_v3", "qk_rope_head_dim"),
    ],
)
def test_a_size_that_no_model_has(saved, tmp_path, name, key):
    with pytest.raises(InputError, match=f"{key} is 1,000,000,000, and the limit is"):
        polyshard.load(edited(saved, tmp_path, name, {key: 10**9}), shape_mesh())


def test_layers_and_experts_that_are_too_many_together(saved, tmp_path):
    folder = edited(
        saved, tmp_path, "mixtral", {"num_hidden_layers": 100, "num_local_experts": 9000}
    )
    with pytest.raises(InputError, match="9,000 in each of 100 layers, and the limit is 262,144"):
        polyshard.load(folder, shape_mesh())


def test_too_many_layers_in_a_list(saved, tmp_path):
    folder = edited(saved, tmp_path, "nemotron_h", {"layers_block_type": ["mlp"] * 20_000})
    with pytest.raises(InputError, match="num_hidden_layers is 20,000, and the limit is"):
        polyshard.load(folder, shape_mesh())


JSON_FILES = ["config.json", "generation_config.json", "tokenizer_config.json"]
JSON_FILES += ["adapter_config.json", "model.safetensors.index.json"]


@pytest.mark.parametrize("name", JSON_FILES)
def test_json_that_is_too_deep_or_too_large(saved, tmp_path, name):
    folder = edited(saved, tmp_path, "llama")
    chats.write_tokenizer(folder)
    if name.startswith(("model.", "adapter")):
        (folder / "model.safetensors").unlink()
    for depth in (101, 100_000):
        (folder / name).write_text('{"a": ' + "[" * depth + "]" * depth + "}")
        with pytest.raises(InputError, match=f"{name} nests deeper than the limit of 100"):
            polyshard.export(folder, tmp_path / "out")
    (folder / name).write_text('{"a": [' + "[]," * 2_000_001 + "[]]}")
    with pytest.raises(InputError, match=f"{name} has over 2,000,000 values"):
        polyshard.export(folder, tmp_path / "out")
    os.truncate(folder / name, 1 << 33)
    with pytest.raises(InputError, match=f"{name} has 8,589,934,592 bytes, and the limit is"):
        polyshard.export(folder, tmp_path / "out")


@pytest.mark.parametrize("name", ["tokenizer.json", "special_tokens_map.json", "added_tokens.json"])
def test_a_tokenizers_file_that_is_too_deep_or_too_large(tmp_path, name):
    folder = tmp_path / chats.write_tokenizer(tmp_path / "tokenizer")
    (folder / name).write_text('{"token": ' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(InputError, match=r"is not a tokenizer|nests deeper"):
        polyshard.load_tokenizer(folder)
    os.truncate(folder / name, 1 << 33)
    with pytest.raises(InputError, match="and the limit is"):
        polyshard.load_tokenizer(folder)


@pytest.mark.parametrize("shard", ["../other.safetensors", "a/../../other.safetensors", "{}"])
def test_an_index_cannot_lead_out_of_its_folder(saved, tmp_path, shard):
    folder = edited(saved, tmp_path, "llama")
    outside = (folder / "model.safetensors").rename(tmp_path / "other.safetensors")
    index = {"weight_map": {"lm_head.weight": shard.format(outside)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="which is outside its folder"):
        polyshard.export(folder, tmp_path / "out")


def test_a_side_file_of_millions_of_values_is_not_parsed(monkeypatch):
    text = b'{"token": [' + b"[]," * 3_000_000 + b"[]]}"
    monkeypatch.setattr(json, "loads", lambda text: pytest.fail("it was parsed"))
    assert without_secrets(text) == text


def test_a_header_is_not_parsed_again_for_each_tensor(tmp_path, monkeypatch):
    fields = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 2, "num_hidden_layers": 1}
    fields |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_local_experts": 320}
    mesh, opened, real = polyshard.init(QUICK, device="cpu"), [], tensor_files.safe_open
    polyshard.save(polyshard.build(polyshard.MixtralSpec(**fields), mesh), tmp_path / "saved")
    monkeypatch.setattr(
        tensor_files, "safe_open", lambda path, **more: opened.append(path) or real(path, **more)
    )
    polyshard.export(tmp_path / "saved", tmp_path / "first")
    polyshard.export(tmp_path / "first", tmp_path / "second")
    polyshard.load(tmp_path / "second", mesh)
    assert len(opened) == 5  # a checkpoint once, and a folder for its header and its values


def test_files_are_closed_once_some_megabytes_have_been_read(tmp_path):
    save_file({"a": np.ones((1024, 256), np.float32)}, path := tmp_path / "a.safetensors")
    reader, column = tensor_files.TensorReader(), (slice(0, 1024), slice(0, 1))
    is_mapped = []
    for _ in range(3):
        assert reader.read(path, "a", column).sum() == 1024
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            is_mapped.append(str(path) in maps.read())
    assert is_mapped == [True, True, False]

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import polyshard
from polyshard.core.parallel.layout import Layout
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models.build import build_empty
from polyshard.weights.loading import open_store
from polyshard.weights.sources.store import Weights
from tests import oracle
from tests.helpers import merge, read_spec, shards


def weights_of(source, mesh):
    return merge([shards(polyshard.load(source, mesh).declared())])


def edited(saved, tmp_path, name, config=None, tensors=None):
    folder = shutil.copytree(saved(name), tmp_path / "a model")
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | (config or {})))
    if tensors:
        save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
def test_every_type_single_or_sharded_loads_exactly(mesh, saved, tmp_path, dtype, shard_size):
    reference = oracle.load(saved("gpt2-odd"), dtype)
    reference.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "2KB")
    loaded = weights_of(tmp_path, mesh)
    for name, parameter in reference.named_parameters():
        assert np.array_equal(loaded[name], parameter.detach().float().numpy())


@pytest.mark.parametrize(
    "tensors",
    [
        lambda t: {name.removeprefix("transformer."): value for name, value in t.items()},
        lambda t: t | {"transformer.h.0.attn.bias": np.ones((1, 1, 4, 4), bool)},
        lambda t: t | {"lm_head.weight": t["transformer.wte.weight"]},
        lambda t: {name.replace("transformer.wte", "lm_head"): value for name, value in t.items()},
    ],
)
def test_the_ways_that_published_checkpoints_differ(mesh, saved, tmp_path, tensors):
    loaded = weights_of(edited(saved, tmp_path, "gpt2", tensors=tensors), mesh)
    for name, values in load_file(saved("gpt2") / "model.safetensors").items():
        assert np.array_equal(loaded[name], values)


def test_a_rank_reads_only_its_slices(saved, tmp_path):
    table = np.ones((1 << 16, 16), np.float32)
    tensors = {"transformer.wte.weight": table}
    folder = edited(saved, tmp_path, "gpt2", {"vocab_size": len(table)}, lambda t: t | tensors)
    spec = read_spec(folder)
    (piece,) = build_empty(spec, shape_mesh(Layout(tp=4), rank=2)).declared()[0].pieces
    weights = Weights(open_store(folder), spec)
    tracemalloc.start()
    block = weights.read(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert block.nbytes == table.nbytes / 4
    assert peak < table.nbytes / 3


HEAD = "lm_head.weight"


def _head_differs_in_its_last_row(tensors):
    return tensors | {
        HEAD: np.vstack([tensors["model.embed_tokens.weight"][:-1], tensors[HEAD][-1]])
    }


def test_a_head_that_differs_is_kept_though_the_config_ties_it(mesh, saved, tmp_path):
    tied = {"tie_word_embeddings": True}
    folder = edited(saved, tmp_path, "llama", tied, _head_differs_in_its_last_row)
    loaded, theirs = weights_of(folder, mesh), oracle.load(folder, "float32").state_dict()
    assert not np.array_equal(loaded[HEAD], loaded["model.embed_tokens.weight"])
    assert all(np.array_equal(loaded[name], values) for name, values in theirs.items())
    polyshard.export(folder, out := tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    with pytest.raises(ValueError, match="set tie_word_embeddings to false"):
        Weights(open_store(folder), read_spec(folder, tied))


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "jamba"}, None, "type 'jamba'; choose from .*gemma2.*qwen3"),
        ({"model_type": "llava", "vision_config": {"a": 1}}, None, "multimodal.*'llava'.*gemma3"),
        ({"model_type": "gemma3"}, None, "multimodal 'gemma3' has no text_config"),
        ({"audio_config": {"a": 1}}, None, "multimodal checkpoint: this 'llama' has audio_config"),
        ({"quantization": {"bits": 4}}, None, "quantised checkpoint: its quantization is"),
        ({"quantization_config": {"quant_method": "awq"}}, None, "quantization_config is 'awq'"),
        ({"per_layer_config": {"1": {"hidden_act": "relu"}}}, None, "has a per_layer_config"),
        ({"partial_rotary_factor": 0.5}, None, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"bits": 4}}, None, "quantization_config is"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, None, "'dynamic' is not supp"),
        ({"rope_interleaved": True}, None, "rope_interleaved is True"),
        ({"intermediate_size": 30}, None, r"of shape \(24, 16\) where \(30, 16\) is needed"),
        ({"num_hidden_layers": 1}, None, "model.layers.1.* that the model has no place for"),
        ({"attention_bias": True}, None, "has no tensor model.layers.0.self_attn.q_proj.bias"),
        (None, lambda t: t | {HEAD: t[HEAD].astype(np.int8)}, "stores lm_head.weight as I8"),
    ],
)
def test_what_would_change_the_result_is_refused(saved, tmp_path, config, tensors, message):
    with pytest.raises(ValueError, match=message):
        polyshard.load(edited(saved, tmp_path, "llama", config, tensors), shape_mesh())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "cannot be read as JSON"),
        ("model.safetensors", None, "pickled weights are never loaded"),
        ("model.safetensors", b"cut short", "is damaged"),
    ],
)
def test_missing_and_damaged_files_are_named(saved, tmp_path, name, content, message):
    file = edited(saved, tmp_path, "llama") / name
    file.unlink()
    if content:
        file.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        polyshard.load(file.parent, shape_mesh())


def test_a_path_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(ValueError, match="absent is not a folder"):
        polyshard.load(tmp_path / "absent", shape_mesh())


def test_an_override_beats_the_config_in_either_spelling(saved):
    assert read_spec(saved("llama-odd"), {"rope_theta": 7.0}).rope_theta == 7
    spec = read_spec(saved("llama-odd"), {"rope_parameters": {"rope_theta": 9.0}})
    assert (spec.rope_theta, spec.rope_scaling.rope_type) == (9, "default")

"""Checkpoints that bitsandbytes has quantised, which load dequantised or stay in 4 bits."""

import functools
import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest

import polyshard
from polyshard.core.errors import InputError
from polyshard.lora.adapter import adapter_of
from polyshard.weights.huggingface.store import HuggingFaceModel
from polyshard_conformance.checks import assert_close
from tests import four_bits, oracle, tuning
from tests.helpers import merge, shards
from tests.models.test_families import logits_of
from tests.weights import wrappers
from tests.weights.test_expert_files import load, ours, tensors
from tests.weights.test_quantised import RANDOM, check_slices

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SETTINGS = {"quant_method": "bitsandbytes", "load_in_4bit": True}
DOUBLE = {"bnb_4bit_use_double_quant": True}
SKIPPED = ["lm_head", "model.layers.0.mlp", "model.layers.1.self_attn.o_proj"]
Q = "model.layers.0.self_attn.q_proj.weight"
STATE = f"{Q}.quant_state.bitsandbytes__nf4"


@pytest.fixture(autouse=True, scope="module")
def _without_compiling():
    """bitsandbytes would compile a kernel for each odd shape."""
    import torch

    with torch.compiler.set_stance("force_eager"):
        yield


def write(folder, held, is_quantised, config=None, dtype="float32", **options):
    """Save tensors as bitsandbytes serialises them. Return the values that it gives in fp32."""
    import bitsandbytes.functional as bnb
    import torch
    from safetensors.torch import save_file

    stored, values = {key: torch.tensor(x) for key, x in held.items()}, dict(held)
    for key in filter(is_quantised, held):
        matrix = stored[key].to(getattr(torch, dtype))
        stored[key], state = bnb.quantize_4bit(matrix, **{"quant_type": "nf4"} | options)
        stored |= {f"{key}.{name}": x.clone() for name, x in state.as_dict(packed=True).items()}
        state.dtype = torch.float32
        values[key] = bnb.dequantize_4bit(stored[key], state).numpy()
    folder.mkdir(exist_ok=True)
    config = (config or {"model_type": "llama", "num_hidden_layers": 1}) | {
        "quantization_config": SETTINGS
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return values


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture(scope="module")
def quantised(saved, tmp_path_factory):
    """From a model's name to a folder that transformers saved it in with double quantisation."""

    @functools.cache
    def folder(name):
        skipped = {"llm_int8_skip_modules": SKIPPED} if name == "llama-odd" else {}
        model = four_bits.load(saved(name), **DOUBLE, **skipped)
        model.save_pretrained(path := tmp_path_factory.mktemp(name))
        return path

    return folder


@pytest.mark.parametrize(
    ("shape", "dtype", "storage", "options"),
    [
        ((37, 13), "float32", "uint8", {}),
        ((150, 192), "bfloat16", "uint8", {"compress_statistics": True}),
        ((150, 130), "float16", "bfloat16", {"compress_statistics": True}),
        ((12, 50), "float32", "float32", {"quant_type": "fp4", "blocksize": 128}),
        ((9, 96), "bfloat16", "int8", {"quant_type": "fp4", "blocksize": 32}),
        ((3, 7), "float32", "uint8", {"blocksize": 4096, "compress_statistics": True}),
    ],
)
def test_any_slice_is_what_bitsandbytes_gives(
    tmp_path, monkeypatch, shape, dtype, storage, options
):
    import torch

    monkeypatch.setattr("polyshard.weights.sources.formats.bitsandbytes._SLAB", 1000)
    held = {"x": RANDOM.normal(size=shape).astype(np.float32)}
    values = write(
        tmp_path, held, bool, None, dtype, quant_storage=getattr(torch, storage), **options
    )
    stated = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}[dtype]
    check_slices(HuggingFaceModel(tmp_path), "x", values["x"], stated)


def test_a_slice_takes_no_more_memory_than_its_rows(tmp_path):
    write(tmp_path, {"x": RANDOM.random((2048, 1024), np.float32)}, bool)
    store = HuggingFaceModel(tmp_path)
    assert store.in_four_bits == {"x": "nf4"}
    tracemalloc.start()
    store.read("x", (slice(1000, 1004), slice(0, 1024)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 17  # the codes alone are eight times that


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2-odd", DOUBLE),
        ("llama", {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"}),
        ("qwen3_moe", {}),
    ],
)
def test_a_model_loads_and_exports_with_the_logits_of_transformers(saved, tmp_path, name, settings):
    model = four_bits.load(saved(name), **settings)
    model.save_pretrained(source := tmp_path / "source", max_shard_size=9000)
    config = config_of(source)
    del config["quantization_config"]["quant_method"]  # as in older releases
    (source / "config.json").write_text(json.dumps(config))
    assert_close(ours(load(source)), logits_of(model))
    polyshard.export(source, exported := tmp_path / "exported")
    assert "quantization_config" not in config_of(exported)
    assert_close(logits_of(oracle.load(exported)), logits_of(model))


def test_a_multimodal_models_export_has_its_tower_dequantised(tmp_path):
    import bitsandbytes.functional as bnb

    wrappers.make("qwen3_vl").save_pretrained(tmp_path / "plain")
    model = four_bits.load(tmp_path / "plain", "AutoModelForImageTextToText")
    model.save_pretrained(tmp_path / "source")
    polyshard.save(load(tmp_path / "source", lora=four_bits.NF4), tmp_path / "saved")
    polyshard.export(tmp_path / "saved", exported := tmp_path / "exported")
    assert_close(logits_of(wrappers.load(exported)), logits_of(model))
    weight = model.get_parameter(key := "model.visual.blocks.0.attn.qkv.weight")
    expected = bnb.dequantize_4bit(weight.data, weight.quant_state).numpy()
    assert np.array_equal(tensors(exported)[key], expected)


def apart_as_unsloth(held):
    """Give gpt-oss a linear layer for each expert, and one inside its router."""
    found = {}
    for key, x in held.items():
        if match := re.fullmatch(r"(.*\.experts\.\w+_proj)(_bias)?", key):
            kind = "bias" if match[2] else "weight"
            found |= {f"{match[1]}s.{i}.{kind}": each.T.copy() for i, each in enumerate(x)}
        else:
            found[key.replace(".router.", ".router.linear.")] = x
    return found


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_experts_that_were_quantised_one_by_one_keep_their_values(saved, tmp_path, name):
    def is_quantised(key):
        is_matrix = re.search(r"(self_attn|experts)\..*weight$", key)
        return is_matrix and not re.match(r"model\.layers\.1\..*experts", key)

    held = apart_as_unsloth(tensors(saved(name)))
    source, config = tmp_path / "source", config_of(saved(name))
    values = write(source, held, is_quantised, config, compress_statistics=True)
    model = load(source, lora=four_bits.NF4)
    stacks = [path for path in adapter_of(model).quantised if ".experts." in path]
    assert len(stacks) == 2 * (config["num_hidden_layers"] - 1)
    polyshard.save(model, tmp_path / "saved")
    polyshard.export(tmp_path / "saved", merged := tmp_path / "merged")
    assert_close(apart_as_unsloth(tensors(merged)), values, 0)
    assert_close(logits_of(oracle.load(merged)), ours(model))

    with pytest.raises(InputError, match=r"experts\.gate_up_proj in a way that PEFT cannot"):
        polyshard.export(tmp_path / "saved", tmp_path / "adapter", adapter=True)
    polyshard.export(source, wide := tmp_path / "wide", dtype="fp32")
    polyshard.export(tmp_path / "saved", tmp_path / "adapter", adapter=True, base=wide)
    assert np.array_equal(ours(load(tmp_path / "adapter")), ours(model))


@pytest.fixture(scope="module")
def with_negative_scales(saved, tmp_path_factory):
    """A folder whose blocks differ so widely that double quantisation turns scales negative."""
    held = tensors(saved("llama-odd"))
    for x in (x for key, x in held.items() if "proj.weight" in key):
        x.reshape(-1)[:64] *= 30
        x.reshape(-1)[64:128] *= 1e-4
    folder, config = tmp_path_factory.mktemp("negative"), config_of(saved("llama-odd"))
    values = write(folder, held, lambda key: "proj.weight" in key, config, compress_statistics=True)
    # The largest value of a block has the sign that it had, unless the scale is negative.
    assert any(
        (values[key].ravel() * x.ravel())[64:128].min() < 0
        for key, x in held.items()
        if "proj.weight" in key
    )
    return folder, values


def _held(mesh, source):
    model = polyshard.load(source, mesh, lora=four_bits.NF4)
    return shards(p for p in model.weights() if p.sharding.in_nf4)


@pytest.mark.layouts("tp=1", "tp=2")
@pytest.mark.one_backend
def test_the_values_that_are_held_in_four_bits_are_the_files(ranks, layout, with_negative_scales):
    source, values = with_negative_scales
    expected = {key: x for key, x in values.items() if "proj.weight" in key}
    assert_close(merge(ranks.run(layout, _held, source)), expected, 0)


@pytest.fixture(scope="module")
def reference(quantised, tmp_path_factory):
    """From a model's name to PEFT's adapter on its quantised folder, and PEFT's run from that."""

    @functools.cache
    def run(name):
        folder = tmp_path_factory.mktemp("adapter")
        fields = {"target_modules": "all-linear", "fan_in_fan_out": name.startswith("gpt2")}
        tuning.save_adapter(quantised(name), folder, **fields)
        return folder, tuning.theirs(folder, model=four_bits.with_adapter(folder))

    return run


@pytest.mark.layouts("tp=1", "tp=2")
@pytest.mark.parametrize("lora", [None, four_bits.NF4], ids=["dequantised", "nf4"])
@pytest.mark.parametrize("name", ["llama-odd", "gpt2-odd"])
@pytest.mark.sampled
def test_training_equals_peft_on_that_checkpoint(ranks, layout, reference, name, lora):
    folder, expected = reference(name)
    tuning.assert_same_run(ranks.run(layout, tuning.ours, folder, {}, lora), *expected)


def test_matrices_that_were_skipped_stay_whole(quantised):
    model = load(quantised("llama-odd"), lora=four_bits.NF4)
    held = adapter_of(model).quantised
    assert len(held) == 3 * 7 - 4
    assert not any(path.startswith(tuple(SKIPPED)) for path in held)
    frozen = merge([shards(p for p in model.weights() if not p.trainable)])
    assert_close(frozen, merge([shards(load(quantised("llama-odd")).weights())]), 0)


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"quant_type": "fp4"}, "fp4"), ({"blocksize": 128}, "nf4 in blocks of 128")],
)
def test_another_format_is_not_quantised_a_second_time(saved, tmp_path, options, kind):
    write(
        tmp_path,
        tensors(saved("llama")),
        lambda key: "proj.weight" in key,
        config_of(saved("llama")),
        **options,
    )
    with pytest.raises(InputError, match=f"second time.* {kind};"):
        load(tmp_path, lora=four_bits.NF4)
    with pytest.raises(InputError, match=f"second time.* {kind};"):
        polyshard.add_lora(load(tmp_path), **four_bits.NF4)


def without(*keys):
    return lambda held: {key: x for key, x in held.items() if key not in keys}


def with_state(**changes):
    def change(held):
        state = json.dumps(json.loads(held[STATE].tobytes()) | changes)
        return held | {STATE: np.frombuffer(state.encode(), np.uint8)}

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(Q), f"lacks {Q}, or that is not"),
        (without(f"{Q}.absmax"), f"lacks {Q}.absmax"),
        (without(f"{Q}.nested_absmax"), f"lacks {Q}.nested_absmax"),
        (without(STATE), f"but no {Q}.quant_state"),
        (lambda held: held | {Q: held[Q][1:]}, "values of 4 bits"),
        (lambda held: held | {STATE: held[STATE][:-1]}, "cannot be read .Invalid JSON"),
        (with_state(blocksize=0), "cannot be read .blocksize"),
        (with_state(blocksize=128), "absmax, or that does not fit its quant_state"),
        (with_state(nested_blocksize=None), "absmax, or that does not fit its quant_state"),
        (with_state(quant_type="af4"), "cannot be read .quant_type"),
        (with_state(shape=[2, 8, 16]), "only matrices are read"),
    ],
)
def test_a_damaged_tensor_is_refused(quantised, tmp_path, change, message):
    wrappers.rewrite(folder := shutil.copytree(quantised("llama"), tmp_path / "x"), tensors=change)
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (SETTINGS | {"load_in_4bit": False, "load_in_8bit": True}, "is 'bitsandbytes in 8 bits'"),
        ({"load_in_8bit": True}, "is 'bitsandbytes in 8 bits'"),
        (None, "bitsandbytes has quantised, and its config.json has no quantization_config"),
    ],
)
def test_a_config_that_does_not_say_four_bits_is_refused(quantised, tmp_path, settings, message):
    folder = shutil.copytree(quantised("llama"), tmp_path / "x")
    wrappers.rewrite(folder, lambda config: config | {"quantization_config": settings})
    with pytest.raises(InputError, match=message):
        load(folder)

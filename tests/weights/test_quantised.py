"""Checkpoints in FP8 and MXFP4, which are dequantised as they are read."""

import copy
import json
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import polyshard
from polyshard.core.errors import InputError
from polyshard.weights.checkpoints.bases import keep
from polyshard.weights.huggingface.store import HuggingFaceModel
from polyshard.weights.loading import open_store
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.models.test_families import logits_of
from tests.weights import wrappers
from tests.weights.test_expert_files import load, ours, tensors

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 8]}
MXFP4 = {"quant_method": "mxfp4"}
RANDOM = np.random.default_rng(0)


def e4m3(codes):
    """Decode FP8 from its definition, in fp64."""
    codes = codes.view(np.uint8).astype(int)
    exponent, mantissa = codes >> 3 & 15, (codes & 7) / 8
    size = np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa * 2.0**-6)
    return np.where(codes >> 7, -size, size)


def scaled(codes, scales, block):
    rows, columns = np.indices(codes.shape[-2:])
    return (e4m3(codes) * scales[..., rows // block[0], columns // block[1]]).astype(np.float32)


def write(folder, held, settings, config=None):
    folder.mkdir(exist_ok=True)
    config = (config or {"model_type": "llama"}) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(held, folder / "model.safetensors", {"format": "pt"})
    return folder


def in_fp8(source, folder, block, extra=None):
    """Write a model with its projections in FP8. Return the tensors that the files stand for."""
    plain, held = load_file(source / "model.safetensors") | (extra or {}), {}
    for key, x in plain.items():
        held[key] = x
        if key.endswith("proj.weight"):
            size = block or x.shape
            grid = [-(-a // b) for a, b in zip(x.shape, size, strict=True)]
            scales = RANDOM.uniform(1e-3, 2e-3, grid).astype(np.float32)
            held[key] = (x * 300).clip(-448, 448).astype(E4M3)
            held[f"{key}_scale_inv"] = scales if block else scales.reshape(())
            plain[key] = scaled(held[key], scales, size)
            if not block:
                held[key.replace("weight", "activation_scale")] = np.ones((), BF16)
    settings = FP8 | {
        "weight_block_size": block,
        "activation_scheme": "dynamic" if block else "static",
    }
    write(folder, held, settings, json.loads((source / "config.json").read_text()))
    return plain


def check_slices(store, key, expected, dtype="BF16"):
    assert store.headers == {key: (expected.shape, dtype)}
    indices = [tuple(slice(0, size) for size in expected.shape)]
    for _ in range(20):
        ends = [
            sorted(RANDOM.choice(size + 1, 2, replace=False).tolist()) for size in expected.shape
        ]
        indices.append(tuple(slice(*pair) for pair in ends))
    for index in indices:
        np.testing.assert_array_equal(store.read(key, index).astype(np.float32), expected[index])


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, BF16, np.uint8, ml_dtypes.float8_e8m0fnu]
)
@pytest.mark.parametrize(
    ("shape", "grid", "block"),
    [
        ((9, 21), (3, 3), (4, 8)),  # the shapes alone would suggest blocks of 3 by 7
        ((3, 9, 21), (3, 3, 3), (4, 8)),
        ((9, 21), (), (9, 21)),
        ((3, 9, 21), (3,), (9, 21)),
        ((3, 9, 21), (3, 1, 1), (9, 21)),
    ],
)
def test_any_slice_of_fp8_is_its_codes_times_their_blocks_scales(
    tmp_path, shape, grid, block, dtype
):
    codes = (RANDOM.integers(0, 127, shape) + 128 * RANDOM.integers(0, 2, shape)).astype(np.uint8)
    if np.dtype(dtype).itemsize == 1:
        exponents = np.array(RANDOM.integers(115, 130, grid), np.uint8)
        stored, scales = exponents.view(dtype), 2.0 ** (exponents.astype(int) - 127)
    else:
        stored = np.array(RANDOM.uniform(0.1, 2, grid)).astype(dtype)
        scales = stored.astype(np.float64)
    scales = scales if len(grid) > 1 else np.reshape(scales, (*grid, 1, 1))
    held = {"x": codes.view(E4M3), "x_scale_inv": stored}
    check_slices(HuggingFaceModel(write(tmp_path, held, FP8)), "x", scaled(codes, scales, block))


def test_any_slice_of_mxfp4_is_what_transformers_and_the_definition_give(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = RANDOM.integers(0, 256, (3, 96, 3, 16)).astype(np.uint8)  # square, as down_proj is
    scales = RANDOM.integers(110, 135, (3, 96, 3)).astype(np.uint8)
    nibbles = np.stack([blocks & 15, blocks >> 4], -1).reshape(3, 96, 3, 32)
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * np.where(nibbles > 7, -1, 1)
    expected = (values * 2.0 ** (scales[..., None] - 127.0)).reshape(3, 96, 96).swapaxes(1, 2)
    theirs = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
    np.testing.assert_array_equal(theirs.float().numpy(), expected)
    folder = write(tmp_path, {"x_blocks": blocks, "x_scales": scales}, MXFP4)
    check_slices(HuggingFaceModel(folder), "x", expected)


# transformers takes only blocks that divide every matrix.
@pytest.mark.parametrize(
    ("name", "block"), [("llama", [4, 8]), ("qwen3_moe", [1, 1]), ("mistral", None)]
)
def test_an_fp8_model_has_the_logits_that_transformers_gives_it(saved, tmp_path, name, block):
    import torch
    import transformers

    in_fp8(saved(name), tmp_path, block)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path,
        dtype=torch.float32,
        experts_implementation="eager",
        quantization_config=transformers.FineGrainedFP8Config(dequantize=True),
    )
    assert_close(ours(load(tmp_path)), logits_of(theirs))


def test_gpt_oss_in_mxfp4_loads_and_exports_as_transformers_dequantises_it(tmp_path):
    import torch
    import transformers

    _, fields = oracle.MODELS["gpt_oss"]
    sizes = {"hidden_size": 64, "intermediate_size": 64}  # down_proj is square, as published
    config = transformers.GptOssConfig(**copy.deepcopy(fields) | sizes)
    torch.manual_seed(0)
    transformers.GptOssForCausalLM(config).save_pretrained(source := tmp_path / "mxfp4")
    held = tensors(source)
    for key in [key for key in held if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = held.pop(key).shape
        grid = experts, outputs, inputs // 32
        held[f"{key}_blocks"] = RANDOM.integers(0, 256, (*grid, 16), np.uint8)
        held[f"{key}_scales"] = RANDOM.integers(120, 124, grid, np.uint8)
    write(source, held, MXFP4, json.loads((source / "config.json").read_text()))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        source,
        dtype=torch.float32,
        experts_implementation="eager",
        quantization_config=transformers.Mxfp4Config(dequantize=True),
    ).float()
    assert_close(ours(load(source)), logits_of(theirs))
    polyshard.export(source, tmp_path / "exported")
    assert tensors(tmp_path / "exported")["model.layers.0.mlp.experts.down_proj"].dtype == BF16
    assert_close(logits_of(oracle.load(tmp_path / "exported")), logits_of(theirs))
    # The two have one digest, and yet a run cannot share its neighbour's copy of the other.
    digests = {
        keep(open_store(tmp_path / name), tmp_path / f"from-{name}", open_store).digest
        for name in ("mxfp4", "exported")
    }
    assert len(digests) == 1


@pytest.mark.parametrize("is_inner", [False, True])
def test_a_multimodal_models_export_has_its_vision_tower_dequantised_too(tmp_path, is_inner):
    def into_text_config(config):
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
        return config

    wrappers.make("ministral3").save_pretrained(tmp_path / "plain")
    plain = in_fp8(tmp_path / "plain", source := tmp_path / "fp8", None)
    wrappers.rewrite(source, config=into_text_config if is_inner else None)
    polyshard.save(model := load(source), tmp_path / "saved")
    polyshard.export(tmp_path / "saved", exported := tmp_path / "exported")
    assert_close(logits_of(wrappers.load(exported)), ours(model))
    key = next(key for key in plain if "vision_tower" in key and key.endswith("proj.weight"))
    assert tensors(exported)[key].tobytes() == plain[key].astype(BF16).tobytes()


@pytest.fixture
def deepseek(saved, tmp_path):
    """A folder in FP8 with a layer that the model does not use, and the tensors it stands for."""
    unused = {"model.layers.3.eh_proj.weight": RANDOM.normal(size=(9, 21)).astype(np.float32)}
    return tmp_path / "fp8", in_fp8(saved("deepseek_v3"), tmp_path / "fp8", [4, 8], unused)


def test_an_export_is_an_ordinary_checkpoint_with_bf16_in_place_of_fp8(deepseek, tmp_path):
    source, plain = deepseek
    polyshard.export(source, tmp_path / "direct")
    polyshard.save(load(source), tmp_path / "saved")
    shutil.rmtree(source)
    polyshard.export(tmp_path / "saved", tmp_path / "later")
    for folder, rounded in (("direct", "proj.weight"), ("later", "eh_proj.weight")):
        expected = {key: x.astype(BF16) if key.endswith(rounded) else x for key, x in plain.items()}
        found = tensors(tmp_path / folder)
        assert {k: x.tobytes() for k, x in found.items()} == {
            k: x.tobytes() for k, x in expected.items()
        }
        assert "quantization_config" not in (tmp_path / folder / "config.json").read_text()


def test_an_adapter_knows_its_quantised_base_and_merges_into_it(deepseek, tmp_path):
    import torch

    source, _ = deepseek
    model = polyshard.add_lora(load(source), r=3)
    torch.manual_seed(0)
    for p in (p for p in model.parameters() if p.requires_grad):
        p.data += 0.05 * torch.randn_like(p)
    polyshard.save(model, tmp_path / "saved")
    assert_close(ours(load(tmp_path / "saved")), ours(model))
    polyshard.export(tmp_path / "saved", tmp_path / "merged")
    assert_close(logits_of(oracle.load(tmp_path / "merged")), ours(model))


def test_an_adapter_is_exported_as_advised_once_its_quantised_base_is_gone(deepseek, monkeypatch):
    source, _ = deepseek
    monkeypatch.chdir(source.parent)
    data, train = {"path": [{"input_ids": [5, 9, 2]}]}, {"steps": 1, "batch_size": 1}
    config = {"out": "run", "device": "cpu", "model": {"from": str(source)}, "lora": {"r": 2}}
    polyshard.train(config | {"data": data, "train": train})
    shutil.rmtree(source)
    with pytest.raises(InputError, match="only in a run's folder") as refused:
        polyshard.export("run", "adapter", adapter=True)
    subprocess.run(str(refused.value).split("`")[1].split(), check=True)
    polyshard.export("run", "adapter", adapter=True, base="DIR")
    assert_close(ours(load("adapter")), ours(load("run")))


def test_the_digest_follows_the_scales_and_the_block_size(tmp_path):
    def digest(scales, block):
        held = {"x": np.ones((8, 8), E4M3), "x_scale_inv": np.array([scales], np.float32)}
        if not (folder := tmp_path / str(scales[1])).exists():
            write(folder, held, FP8)
        config = {"model_type": "llama", "quantization_config": FP8 | {"weight_block_size": block}}
        (folder / "config.json").write_text(json.dumps(config))
        return HuggingFaceModel(folder).digest

    assert len({digest([1, 2], [8, 4]), digest([1, 3], [8, 4]), digest([1, 2], [8, 5])}) == 3


CODES, BYTES = np.ones((9, 21), E4M3), np.ones((2, 4, 1, 16), np.uint8)
GRID = np.ones((3, 3), np.float32)


@pytest.mark.parametrize(
    ("held", "settings", "message"),
    [
        ({"x": CODES}, FP8, "stores x in FP8, without scales in x_scale_inv"),
        ({"x": CODES, "x_scale_inv": GRID[:2]}, FP8, r"do not fit the weight_block_size \[4, 8\]"),
        ({"x": CODES, "x_scale_inv": GRID}, FP8 | {"weight_block_size": None}, "do not fit"),
        ({"x": CODES, "x_scale_inv": GRID}, FP8 | {"weight_block_size": [0, "8"]}, "do not fit"),
        ({"x": CODES.astype(BF16), "x_scale_inv": GRID}, FP8, "no FP8 tensor that it scales"),
        ({"x_blocks": BYTES}, MXFP4, "lacks x_blocks or x_scales"),
        ({"x_blocks": BYTES, "x_scales": BYTES[0]}, MXFP4, "they are not MXFP4's"),
        ({"x": GRID}, {"quant_method": ["fp8"]}, "describes a quantised checkpoint"),
    ],
)
def test_tensors_that_cannot_be_dequantised_are_refused(tmp_path, held, settings, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, held, settings))


def test_fp8_is_refused_if_the_config_does_not_mention_it(saved, deepseek):
    shutil.copy(saved("deepseek_v3") / "config.json", deepseek[0])
    with pytest.raises(
        InputError, match=r"in FP8, and its config\.json has no quantization_config"
    ):
        load(deepseek[0])

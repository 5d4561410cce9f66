"""An export's config.json is its source's, and gives our logits in transformers 4 and 5."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import polyshard
from polyshard.models import SPECS
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
from polyshard.weights.export.config import exported_config
from polyshard.weights.huggingface.config_json import spec_in
from polyshard.weights.loading import open_store
from polyshard.weights.sources.original import Original
from polyshard.weights.sources.store import Weights
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import install, read_spec
from tests.weights.test_config_json import PUBLISHED, assert_same_meaning, config, write

IDS = np.arange(3, 27)[None]
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1, 2], "long_factor": [2.0, 5], ORIGINAL: 8}
LONGROPE |= {"factor": 3.0}
MORE = {
    "Llama-3.2-1B": config(
        "llama", 128256, 2048, 8192, 16, 32, 8, 131072, rope_theta=5e5, pretraining_tp=1,
        rope_scaling=LLAMA3 | {ORIGINAL: 8192}, tie_word_embeddings=True,
    ),
    "Mixtral-8x7B": config(
        "mixtral", 32000, 4096, 14336, 32, 32, 8, 32768, rope_theta=1e6, num_local_experts=8,
        num_experts_per_tok=2, router_aux_loss_coef=0.02, sliding_window=None,
    ),
    "granite-3.1-1b-a400m": config(
        "granitemoe", 49155, 1024, 512, 24, 16, 8, 131072, rope_theta=1.5e6, rope_scaling=None,
        num_local_experts=32, num_experts_per_tok=8, logits_scaling=6.0, tie_word_embeddings=True,
    ),
    "ERNIE-4.5-21B-A3B-PT": config(
        "ernie4_5_moe", 103424, 2560, 12288, 28, 20, 4, 131072, rope_theta=5e5, moe_k=6,
        moe_num_experts=64, moe_capacity=[64, 64, 64], moe_gate="topk", moe_use_aux_free=True,
        num_nextn_predict_layers=1,
    ),
    "gpt2": {"model_type": "gpt2", "n_ctx": 64, "n_positions": 64, "n_embd": 16, "n_head": 2,
             "n_layer": 2, "summary_type": "cls_index", "task_specific_params": {"a": {"b": 1}}},
    "t5-small": {"model_type": "t5", "d_model": 16, "d_kv": 8, "d_ff": 8, "num_heads": 2,
                 "num_layers": 2, "n_positions": 512, "decoder_start_token_id": 0},
}  # fmt: skip
MORE["flan-t5"] = MORE["t5-small"] | {"feed_forward_proj": "gated-gelu"}
MORE["flan-t5"] |= {"tie_word_embeddings": False}
CONFIGS = PUBLISHED | MORE
SMALL = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 6, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "sliding_window": 5}
SMALL |= {"pad_token_id": 0, "eos_token_id": 1, "moe_k": 2}
SMALL |= dict.fromkeys(["num_experts", "num_local_experts", "moe_num_experts"], 8)
SMALL_OF = {
    "qwen3_moe": {"moe_intermediate_size": 8},
    "ernie4_5_moe": {"moe_intermediate_size": 8},
    "deepseek_v3": {"moe_intermediate_size": 8, "n_routed_experts": 16, "q_lora_rank": 8}
    | {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8},
    "phi3": {"hidden_size": 192},  # for the 48 factors of its RoPE
    "glm4_moe": {"moe_intermediate_size": 8, "n_routed_experts": 16},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 3}
    | {"num_kv_shared_layers": 2},
}
SMALL_OF["glm4_moe_lite"] = SMALL_OF["deepseek_v3"]


def small(name):
    """Return a tiny model's config, with the published one's keys in the same spelling."""
    values = copy.deepcopy(CONFIGS[name])
    values |= {key: size for key, size in SMALL.items() if values.get(key)}
    values |= {key: values[key][:6] for key in ("layer_types", "no_rope_layers") if key in values}
    values |= SMALL_OF.get(values["model_type"], {}) | {"torch_dtype": "float32"}
    if values.get("partial_rotary_factor"):
        values["hidden_size"] = 256
    tokens = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
    return values | tokens | {"architectures": [SPECS[values["model_type"]].architecture]}


def published(name, folder):
    import torch
    import transformers

    theirs = transformers.AutoConfig.from_pretrained(write(folder, small(name)))
    model = oracle.auto_class(theirs).from_config(theirs)
    if name == "flan-t5":  # transformers 5 ties every new one
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.detach().clone())
    torch.manual_seed(0)
    for key, parameter in model.named_parameters():
        is_norm = parameter.ndim == 1 and key.endswith("weight")
        mean = float(is_norm and "gemma" not in name)
        parameter.data.normal_(mean, 0.8 / parameter.shape[-1] ** 0.5)
    model.save_pretrained(folder)
    return write(folder, small(name))


def export_of(folder, overrides=None):
    """Return the exported config of the model in `folder`, with those [model] overrides."""
    files = {"config.json": (folder / "config.json").read_bytes()}
    original = Original(files, {}, {}, None, {}.__getitem__)
    spec = read_spec(folder, overrides)
    return spec, exported_config(spec, original, "float32")


@pytest.mark.parametrize("name", CONFIGS)
def test_an_unchanged_model_keeps_its_config(tmp_path, name):
    source = small(name) | {"a_servers_key": {"a": [1]}}
    spec, written = export_of(write(tmp_path, source))
    assert written == spec.spelling.published_keys(spec) | source


@pytest.mark.sampled
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("spelling", [4, 5])
def test_a_change_reaches_every_spelling_of_its_key(tmp_path, name, spelling):
    import transformers

    folder = write(tmp_path / "source", small(name))
    if spelling == 5 and name != "flan-t5":  # whose tensors would say that it is untied
        transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    source, fields = (
        json.loads((folder / "config.json").read_text()),
        read_spec(folder).model_dump(),
    )
    changes = [{"vocab_size": 50, "tie_word_embeddings": False}, {"rope_theta": 77.0}]
    changes += [{"rope_scaling": None}, {"max_position_embeddings": 1 << 18}]
    changes += [{"sliding_window_pattern": 2}, {"no_rope_layer_interval": 2}, {"moe_k": 1}]
    changes += [{"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}]
    if fields.get("rope_theta") and source["model_type"] != "phi3":
        changes += [{"rope_scaling": {"rope_type": "linear", "factor": 2.0}}]
    changes += [{"rope_local_scaling": {"rope_type": "linear", "factor": 3.0}}]
    if source["model_type"] == "ministral3":  # which takes only YaRN
        changes = [each for each in changes if "rope_scaling" not in each]
        changes += [{"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}]
    for change in (each for each in changes if each.keys() <= fields.keys()):
        spec, written = export_of(folder, change)
        assert written.keys() >= source.keys()
        again = read_spec(out := write(tmp_path / "out", written))
        older = spec_in({k: x for k, x in written.items() if k != "rope_parameters"}, type(spec))
        if "rope_theta" not in fields:
            assert again.huggingface_config() == spec.huggingface_config()
            continue
        spelling = spec.spelling
        has_no_older = "rope_local_scaling" in change or source["model_type"] == "gemma4_text"
        for each in (again,) if has_no_older else (again, older):
            assert spelling.rope_parameters(each) == spelling.rope_parameters(spec), change
            assert spelling.layer_types(each) == spelling.layer_types(spec), change
        if change.keys() & {"rope_theta", "rope_scaling", "sliding_window", "rope_local_scaling"}:
            assert_same_meaning(spec, transformers.AutoConfig.from_pretrained(out))


def test_a_value_that_only_an_override_made_valid_is_replaced(tmp_path):
    source = small("Llama-3.2-1B") | {"hidden_act": "gelu_fast", "a_servers_key": 1}
    spec, written = export_of(write(tmp_path, source), {"hidden_act": "gelu_new"})
    assert written.keys() >= source.keys()
    assert read_spec(write(tmp_path, written)).huggingface_config() == spec.huggingface_config()


def test_a_new_model_has_the_keys_that_servers_read():
    deepseek = exported_config(polyshard.DeepseekV3Spec(), None, "bfloat16")
    assert (deepseek["scoring_func"], deepseek["topk_method"]) == ("sigmoid", "noaux_tc")
    assert deepseek["torch_dtype"] == deepseek["dtype"] == "bfloat16"
    assert exported_config(polyshard.GPT2Spec(n_positions=77), None, "float32")["n_ctx"] == 77
    scaling = {"rope_type": "linear", "factor": 8.0}
    gemma = exported_config(polyshard.Gemma3TextSpec(rope_scaling=scaling), None, "float32")
    assert (gemma["rope_scaling"], gemma["rope_local_base_freq"]) == (scaling, 1e4)
    assert "rope_parameters" not in gemma


LOGITS = """
import json, sys, numpy, torch, transformers
from pathlib import Path
assert transformers.__version__.startswith(sys.argv[2])
ids = torch.arange(3, 27)[None]
for folder in sorted(Path(sys.argv[1]).iterdir()):
    print(folder.name, flush=True)
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    if sys.argv[2] != "5" and kind not in transformers.CONFIG_MAPPING:  # it came later
        continue
    is_pair = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if is_pair else transformers.AutoModelForCausalLM
    options = {"attn_implementation": "eager", "output_loading_info": True}
    if sys.argv[2] == "5":  # whose grouped matmul takes only some sizes
        options["experts_implementation"] = "eager"
    model, info = auto.from_pretrained(folder, **options)
    assert not info["missing_keys"], info
    if "expert" not in str(model.config):  # some routers compute in fp32 alone
        model.double()
    logits = model(ids, **({"decoder_input_ids": ids} if is_pair else {})).logits
    numpy.save(folder / "logits.npy", logits.detach().numpy())
"""


@pytest.mark.long
@pytest.mark.slow
def test_transformers_4_and_5_give_our_logits(saved, tmp_path):
    """Each family is tried as published, with changed settings, and as if we had started it."""
    import transformers

    mesh, exports, ours = polyshard.init("torch", device="cpu"), tmp_path / "exports", {}

    def add(label, model):
        polyshard.save(model, tmp_path / label)
        polyshard.export(tmp_path / label, exports / label)
        inputs = (IDS, None, IDS) if isinstance(model.spec, EncoderDecoderSpec) else (IDS,)
        ours[label] = mesh.backend.numpy(model(*inputs).logits)
        return json.loads((exports / label / "config.json").read_text())

    def changed(folder, keeps_original, **fields):
        store = open_store(folder)
        model = polyshard.build(spec := store.spec(fields), mesh).eval()
        Weights(store, spec).fill(model.declared())
        model.original = store.original.for_checkpoint() if keeps_original else {}
        return model

    for name in CONFIGS:
        folder = published(name, tmp_path / f"{name} source")
        assert add(name, polyshard.load(folder, mesh)).items() >= small(name).items()
        add(f"{name} new", changed(folder, keeps_original=False))
        if "rope_theta" in read_spec(folder).model_dump():
            written = add(f"{name} changed", changed(folder, keeps_original=True, rope_theta=77.0))
            assert written.keys() >= small(name).keys()
            transformers.AutoConfig.from_pretrained(folder).save_pretrained(folder)
            add(f"{name} saved by 5", polyshard.load(folder, mesh))
    for name in ("qwen2", "qwen3", "deepseek_v3"):  # with rarer kinds of RoPE
        add(name, polyshard.load(saved(name), mesh))
    add("longrope", changed(saved("llama"), keeps_original=True, rope_scaling=LONGROPE))

    older = tmp_path / "older"
    install(older, "transformers==4.57.*", "huggingface-hub<1", "tokenizers==0.22.2")
    for version, path in (("4.57", older), ("5", tmp_path)):
        words = [sys.executable, "-c", LOGITS, exports, version]
        environment = os.environ | {"PYTHONPATH": str(path), "OMP_NUM_THREADS": "1"}
        done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout[-100:] + done.stderr[-2000:]
        wrong = {}
        for label, logits in ours.items():
            if version != "5" and not (exports / label / "logits.npy").exists():
                continue
            try:
                assert_close(np.load(exports / label / "logits.npy"), logits)
            except AssertionError:
                wrong[label] = abs(np.load(exports / label / "logits.npy") - logits).max()
        assert not wrong, f"{version}: {wrong}"

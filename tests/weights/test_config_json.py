"""A config.json means what it means to transformers, and none of its keys goes unnoticed."""

import json
import logging
import re
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest

import polyshard
from polyshard.console import warn_once
from polyshard.core.nn.attention import DotProductAttention
from polyshard.core.nn.module import walk
from polyshard.core.nn.rope import RotaryEmbedding
from polyshard.core.registry import Plugins
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models import SPECS
from polyshard.models.build import build_empty
from polyshard.models.decoder import DecoderSpec
from polyshard.models.families.gemma3 import TwoRopesSpec
from polyshard.models.sliding import SlidingSpec
from polyshard.plugins import Spec
from polyshard.settings import Settings
from polyshard.weights.sources.text_names import TextNames
from polyshard_conformance.checks import assert_close
from tests import oracle
from tests.helpers import QUICK, cli, read_spec
from tests.weights.test_huggingface import edited

SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
SIZES += " num_key_value_heads max_position_embeddings"


def config(kind, *sizes, **fields):
    usual = {"model_type": kind, "torch_dtype": "bfloat16", "use_cache": True}
    return usual | dict(zip(SIZES.split(), sizes, strict=True)) | fields


def gemma4(width, inner, layers, heads, kv_heads, period, **keys):
    types = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (layers // period)
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    sliding = {"rope_type": "default", "rope_theta": 1e4}
    keys |= {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}
    keys |= {"layer_types": types, "global_head_dim": 512, "final_logit_softcapping": 30.0}
    return config("gemma4_text", 262144, width, inner, layers, heads, kv_heads, 131072, **keys)


def longrope(kind):
    """The published lists have 48 rising factors each, as these do."""
    short, long = (np.geomspace(1, most, 48).tolist() for most in (3, 64))
    return {"type": kind, "short_factor": short, "long_factor": long}


GEMMA = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "cache_implementation": "hybrid",
}
PHI = {"original_max_position_embeddings": 4096, "embd_pdrop": 0.0, "attention_bias": False}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
# The settings of published models, in transformers 4's spelling, with which they were published.
PUBLISHED = {
    "Qwen2.5-1.5B-Instruct": config(
        "qwen2", 151936, 1536, 8960, 28, 12, 2, 32768, rope_theta=1e6, tie_word_embeddings=True,
        sliding_window=32768, use_sliding_window=False, max_window_layers=21,
    ),
    "Qwen3-0.6B": config(
        "qwen3", 151936, 1024, 3072, 28, 16, 8, 40960, head_dim=128, rope_theta=1000000,
        rope_scaling=None, sliding_window=None, use_sliding_window=False, max_window_layers=28,
        tie_word_embeddings=True,
    ),
    "Qwen3-8B with yarn": config(
        "qwen3", 151936, 4096, 12288, 36, 32, 8, 40960, rope_theta=1000000, rope_scaling=YARN
    ),
    "Mistral-7B-v0.1": config(
        "mistral", 32000, 4096, 14336, 32, 32, 8, 32768, sliding_window=4096, rms_norm_eps=1e-5
    ),
    "Mistral-7B-v0.3": config(
        "mistral", 32768, 4096, 14336, 32, 32, 8, 32768, sliding_window=None, rope_theta=1e6
    ),
    "Ministral-8B-Instruct": config(
        "mistral", 131072, 4096, 12288, 36, 32, 8, 32768, head_dim=128, rope_theta=1e8,
        sliding_window=32768, layer_types=["full_attention", *["sliding_attention"] * 3] * 9,
    ),
    "gemma-2-9b": config(
        "gemma2", 256000, 3584, 14336, 42, 16, 8, 8192, **GEMMA, hidden_act="gelu_pytorch_tanh",
        attn_logit_softcapping=50.0, final_logit_softcapping=30.0, query_pre_attn_scalar=256,
        sliding_window=4096, sliding_window_size=4096,
    ),
    "gemma-3-1b-it": config(
        "gemma3_text", 262144, 1152, 6912, 26, 4, 1, 32768, **GEMMA, attn_logit_softcapping=None,
        rope_theta=1000000, rope_local_base_freq=10000, rope_scaling=None, sliding_window=512,
        sliding_window_pattern=6, eos_token_id=[1, 106],
    ),
    "the text model of gemma-3-27b-it": config(
        "gemma3_text", 262208, 5376, 21504, 62, 32, 16, 131072, head_dim=128, sliding_window=1024,
        query_pre_attn_scalar=168, rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "Phi-3-mini-4k-instruct": config(
        "phi3", 32064, 3072, 8192, 32, 32, 32, 4096, **PHI, sliding_window=2047, rope_scaling=None
    ),
    "Phi-3-mini-128k-instruct": config(
        "phi3", 32064, 3072, 8192, 32, 32, 32, 131072, **PHI, rope_scaling=longrope("longrope"),
        sliding_window=262144,
    ),
    "Phi-4-mini-instruct": config(
        "phi3", 200064, 3072, 8192, 32, 24, 8, 131072, **PHI, rope_scaling=longrope("longrope"),
        partial_rotary_factor=0.75, tie_word_embeddings=True, pad_token_id=199999, mlp_bias=False,
    ),
    "OLMo-2-1124-7B": config(
        "olmo2", 100352, 4096, 11008, 32, 32, 32, 4096, rope_theta=500000, rms_norm_eps=1e-6,
        pad_token_id=100277,
    ),
    "SmolLM3-3B": config(
        "smollm3", 128256, 2048, 11008, 36, 16, 4, 65536, rope_theta=5e6, max_window_layers=28,
        no_rope_layers=[1, 1, 1, 0] * 9, layer_types=["full_attention"] * 36, pretraining_tp=2,
        sliding_window=None, use_sliding_window=False,
    ),
    "granite-3.3-8b-instruct": config(
        "granite", 49159, 4096, 12800, 40, 32, 8, 131072, rope_theta=1e7, tie_word_embeddings=True,
        embedding_multiplier=12.0, attention_multiplier=0.0078125, residual_multiplier=0.22,
        logits_scaling=16.0, pad_token_id=0,
    ),
    "ERNIE-4.5-0.3B-PT": config(
        "ernie4_5", 103424, 1024, 3072, 18, 16, 2, 131072, head_dim=128, rope_theta=500000,
        use_bias=False,
    ),
    "Ministral-3-8B": config(
        "ministral3", 131072, 4096, 14336, 34, 32, 8, 262144, head_dim=128, sliding_window=None,
        rope_theta=1e6,
        rope_scaling={"type": "yarn", "rope_type": "yarn", "factor": 16.0, "beta_fast": 32.0,
                      "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
                      "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16384},
    ),
    "GLM-4.5-Air": config(
        "glm4_moe", 151552, 4096, 10944, 46, 96, 8, 131072, head_dim=128, attention_bias=True,
        partial_rotary_factor=0.5, rope_theta=1000000, rope_scaling=None, use_qk_norm=False,
        first_k_dense_replace=1, num_nextn_predict_layers=1, pad_token_id=151329,
    ),
    "GLM-4.7-Flash": config(
        "glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, 202752, partial_rotary_factor=1.0,
        rope_theta=1000000, rope_scaling=None, topk_method="noaux_tc", first_k_dense_replace=1,
        num_nextn_predict_layers=1, pad_token_id=154820,
    ),
    "Qwen3-30B-A3B": config(
        "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 40960, head_dim=128, rope_theta=1e6,
        num_experts=128, norm_topk_prob=True, mlp_only_layers=[], max_window_layers=48,
        sliding_window=None, output_router_logits=False, router_aux_loss_coef=0.001,
    ),
    "gpt-oss-20b": config(
        "gpt_oss", 201088, 2880, 2880, 24, 64, 8, 131072, num_local_experts=32, experts_per_token=4,
        initial_context_length=4096, swiglu_limit=7.0, router_aux_loss_coef=0.9, rope_theta=150000,
        rope_scaling={"rope_type": "yarn", "factor": 32.0, "truncate": False,
                      "original_max_position_embeddings": 4096},
    ),
    "DeepSeek-V3": config(
        "deepseek_v3", 129280, 7168, 18432, 61, 128, 128, 163840, ep_size=1, moe_layer_freq=1,
        scoring_func="sigmoid", topk_method="noaux_tc", num_nextn_predict_layers=1,
        rope_scaling={"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0,
                      "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096},
    ),
    "gemma-4-E2B": gemma4(
        1536, 6144, 35, 8, 1, period=5, hidden_size_per_layer_input=256, num_kv_shared_layers=20,
        use_double_wide_mlp=True, num_global_key_value_heads=None, expert_intermediate_size=None,
    ),
    "gemma-4-26B-A4B": gemma4(
        2816, 2112, 30, 16, 8, period=6, hidden_size_per_layer_input=0, attention_k_eq_v=True,
        num_global_key_value_heads=2, enable_moe_block=True, num_experts=128, top_k_experts=8,
        moe_intermediate_size=704, sliding_window=1024, use_bidirectional_attention="vision",
    ),
}  # fmt: skip
FAMILIES = [
    kind for kind, spec in SPECS.items() if issubclass(spec, DecoderSpec) and kind != "llama"
]
# Ministral's own default, a head_dim of None, fails in transformers.
BARE = {kind: {"model_type": kind} for kind in FAMILIES if kind != "ministral"}
del BARE["nemotron_h"]  # which has no RoPE, and tests of its own


@pytest.fixture
def warnings(caplog):
    warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, "polyshard"):
        yield lambda: [r.getMessage() for r in caplog.records if r.name == "polyshard"]


def write(folder, values):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def assert_same_meaning(spec, theirs):
    """Return the fields, every tensor's shape, and each layer's window, scale and RoPE."""
    import torch

    ours, fields = build_empty(spec, shape_mesh()), spec.huggingface_config()
    unsettled = {"mlp_only_layers", "moe_layer_end_index", "num_nextn_predict_layers"}
    unsettled |= {"rope_scaling", "sliding_window", "no_rope_layers", "model_type", "architectures"}
    unsettled |= {"layer_rope_theta"}
    stated = theirs.to_dict()  # which has a size that some layers override, unlike the config
    shared = [key for key in fields.keys() - unsettled if key in stated]
    shared = [key for key in shared if key != "head_dim" or stated[key]]  # Mixtral's is None
    assert {key: fields[key] for key in shared} == {key: stated[key] for key in shared}
    assert len(shared) > 12
    with torch.device("meta"):
        model = oracle.auto_class(theirs).from_config(theirs)
    shapes = {piece.name: piece.shape for p in ours.declared() for piece in p.pieces}
    tensors = dict(model.named_parameters()) | oracle.selection_biases(model)
    tensors |= oracle.layer_scalars(model)
    assert shapes == {oracle.our_name(name): tuple(x.shape) for name, x in tensors.items()}

    rotary, positions = type(model.model.rotary_emb)(theirs), np.array([1, 30])
    attends = [m for _, m in walk(ours.ops, ours, "") if isinstance(m, DotProductAttention)]
    attending = [pair for pair in enumerate(model.model.layers) if hasattr(pair[1], "self_attn")]
    for (i, layer), attend in zip(attending, attends, strict=True):
        kind = theirs.layer_types[i] if hasattr(theirs, "layer_types") else "sliding_attention"
        window = getattr(theirs, "sliding_window", None) if kind == "sliding_attention" else None
        scale = layer.self_attn.scaling * getattr(theirs, "qk_scale_factor", 1)
        assert (attend.window, attend.scale) == (window, scale)
        thetas = getattr(theirs, "layer_rope_theta", None)
        has_rope = thetas[i] if thetas else getattr(layer.self_attn, "use_rope", True)
        assert bool(spec.rope_of(i)) == bool(has_rope)
        if rope := spec.rope_of(i):
            options = {"layer_type": kind} if isinstance(spec, TwoRopesSpec) else {}
            axes = [3, 1, 1] if hasattr(rotary, "mrope_section") else [1, 1]  # all alike on text
            sin = rotary(torch.zeros(1), torch.tensor(positions).repeat(axes), **options)[1][0]
            mine = RotaryEmbedding(shape_mesh(), spec.of_layer(i).rotary_width, *rope)
            angles = positions[:, None] * np.atleast_2d(mine.frequencies)[0]
            assert_close(np.sin(angles) * mine.gain, sin[:, : angles.shape[1]])


@pytest.mark.parametrize("name", [*PUBLISHED, *BARE])
def test_a_config_has_transformers_meaning_in_both_spellings(tmp_path, warnings, name):
    import transformers

    old, new = write(tmp_path / "old", (PUBLISHED | BARE)[name]), tmp_path / "new"
    (theirs := transformers.AutoConfig.from_pretrained(old)).save_pretrained(new)
    assert "rope_parameters" in json.loads((new / "config.json").read_text())
    for folder in (old, new):
        assert_same_meaning(read_spec(folder), theirs)
    assert warnings() == []


@pytest.mark.parametrize("kind", ["su", "yarn"])
def test_phi3s_older_names_for_longrope(tmp_path, kind):
    values = PUBLISHED["Phi-3-mini-128k-instruct"]
    older = write(tmp_path / "older", values | {"rope_scaling": longrope(kind)})
    assert read_spec(older) == read_spec(write(tmp_path, values))


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("llama", {"final_logit_softcapping": 0.5, "layer_types": ["sliding_attention"] * 2}),
        ("gemma3_text", {"attn_logit_softcapping": 0.5}),
        ("ernie4_5", {"attention_dropout": 0.5, "\x1b[2Jnote": "a"}),
    ],
)
def test_a_key_that_transformers_does_not_use_is_named_once(
    saved, tmp_path, warnings, name, unused
):
    folder, ids = edited(saved, tmp_path, name, unused), np.arange(9)[None]
    mesh = polyshard.init("torch", device="cpu")
    for _ in range(2):
        logits = polyshard.load(folder, mesh)(ids).logits.detach()
    theirs = oracle.call(oracle.load(folder), input_ids=ids, use_cache=False).logits
    assert_close(logits, theirs.detach())
    (message,) = warnings()
    assert message.endswith(f"{name} does not use {', '.join(map(repr, unused))}")


@pytest.mark.slow
def test_a_command_and_its_ranks_name_a_key_once_between_them(saved, tmp_path):
    folder = edited(saved, tmp_path, "qwen3", {"flavour": "mint"})
    flags = "--tokenizer=bytes", "--max-new-tokens=1", "--tp=2", f"--backend={QUICK}"
    done = cli("generate", folder, "--prompt= ", *flags)
    assert (done.returncode, done.stderr.count("flavour")) == (0, 1), done.stderr


@pytest.mark.parametrize("name", ["gpt2", "t5-odd", "llama-odd"])
def test_what_transformers_saves_needs_no_message(saved, warnings, name):
    assert read_spec(saved(name)).model_type in name
    assert warnings() == []


def test_the_outer_original_length_wins_and_says_so(tmp_path, warnings):
    values = PUBLISHED["Qwen3-8B with yarn"] | {"original_max_position_embeddings": 512}
    assert read_spec(write(tmp_path, values)).rope_scaling.original_max_position_embeddings == 512
    assert ["overrides the 32768" in message for message in warnings()] == [True]


def test_an_unused_key_of_rope_is_named(tmp_path, warnings):
    values = PUBLISHED["Qwen3-8B with yarn"]
    more = write(tmp_path / "more", values | {"rope_scaling": YARN | {"finetuned": True}})
    assert read_spec(more) == read_spec(write(tmp_path, values))
    assert [message.split(": ")[1] for message in warnings()] == [
        "qwen3 does not use 'rope_scaling.finetuned'"
    ]


@pytest.mark.parametrize(
    ("scaling", "message"),
    [({"type": "linear", "factor": 8.0}, "rename it"), (YARN | {"truncate": False}, "truncate")],
)
def test_what_transformers_would_drop_from_a_gemma3_is_refused(tmp_path, scaling, message):
    with pytest.raises(ValueError, match=message):
        read_spec(write(tmp_path, BARE["gemma3_text"] | {"rope_scaling": scaling}))


@pytest.mark.parametrize("key", ["max_position_embeddings", "original_max_position_embeddings"])
def test_an_override_means_what_an_edit_of_the_file_does(tmp_path, key):
    values = PUBLISHED["Phi-4-mini-instruct"]
    edit = read_spec(write(tmp_path / "edited", values | {key: 8192}))
    assert read_spec(write(tmp_path, values), {key: 8192}) == edit != read_spec(tmp_path)


def test_a_changed_rule_replaces_the_stored_list(saved):
    def windows(**overrides):
        return list(map(read_spec(saved("qwen3"), overrides).window_of, range(3)))

    assert windows(sliding_window=5, use_sliding_window=True) == [5, None, 5]
    assert windows(max_window_layers=1) == [None, 4, 4]
    assert windows(use_sliding_window=False) == [None] * 3
    assert read_spec(saved("smollm3"), {"no_rope_layer_interval": 2}).rope_of(0) is not None


def test_an_export_that_transformers_would_not_load_says_so(warnings):
    polyshard.Gemma2Spec(num_attention_heads=20).huggingface_config()
    assert ["transformers will not load this gemma2" in each for each in warnings()] == [True]
    fields = oracle.FAMILIES["phi3"][1] | {"hidden_size": 33, "head_dim": 10}
    with pytest.raises(ValueError, match="no head_dim beside longrope"):
        polyshard.Phi3Spec(**fields).huggingface_config()


def test_the_decoder_hides_no_field_that_a_plugin_may_take_from_transformers():
    import transformers

    files = Path(transformers.__file__).parent.glob("models/*/configuration_*.py")
    keys = {key for file in files for key in re.findall(r"\n    (\w+): \w.* = ", file.read_text())}
    added = {*dir(SlidingSpec)} - {*dir(Settings), "model_type", "architecture", "prefix", "width"}
    assert "logit_scale" in keys
    assert not keys & added


class Own(Spec):
    """A plugin's spec, which knows none of transformers' spellings."""

    model_type = "own"
    vocab_size: int = 8
    tie_word_embeddings: bool = False
    width: ClassVar[int] = 4

    def blocks(self):
        return []


class WithTheta(Own):
    rope_theta: float = 1e4


class WithParameters(Own):
    rope_parameters: dict | None = None


@pytest.fixture
def read_as(tmp_path, monkeypatch):
    def read(spec, **values):
        plugins = Plugins({}, {spec.model_type: spec}, {}, {}, {})
        monkeypatch.setattr("polyshard.models.discover", lambda: plugins)
        return read_spec(write(tmp_path, {"model_type": spec.model_type} | values))

    return read


def test_a_plugin_gets_rope_in_the_spelling_that_it_has(read_as, warnings):
    joined = {"rope_type": "default", "rope_theta": 5.0}
    assert read_as(WithTheta, rope_parameters=joined).rope_theta == 5
    assert read_as(WithParameters, rope_theta=5.0, rope_scaling=None).rope_parameters == joined
    off = {"sliding_window": 9, "use_sliding_window": False, "layer_types": ["full_attention"] * 2}
    read_as(WithTheta, **off, partial_rotary_factor=1.0)
    assert [message.split(": ")[1] for message in warnings()] == [
        "own does not use 'use_sliding_window'"
    ]


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_scaling"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ],
)
def test_a_plugin_is_not_given_a_config_that_it_would_get_wrong(read_as, values, key):
    with pytest.raises(ValueError, match=f"{key} is .* the plugin for own does not implement"):
        read_as(WithTheta, **values)


def test_a_plugin_for_a_type_that_has_since_been_built_in_keeps_its_tensors_names(read_as):
    class Earlier(Own):
        model_type = "nemotron_h"

    read_as(Earlier)
    name = "backbone.norm_f.weight"
    assert TextNames.among([name], {"model_type": "nemotron_h"}).ours(name) == name


def test_a_plugin_keeps_a_type_that_has_since_been_built_in(read_as, warnings):
    class Earlier(Own):
        model_type = "qwen2"

    assert isinstance(read_as(Earlier), Earlier)
    assert warnings() == ["a plugin provides 'qwen2'; uninstall it to use Polyshard's own"]

"""Tiny multimodal models, made and loaded by transformers' own classes."""

import copy
import json
from pathlib import Path

from safetensors.numpy import load_file, save_file

from tests import oracle

IMAGE = 36  # the placeholder, and the last id of the vocabulary
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_QWEN = _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 8}
_QWEN3 = _QWEN | {"num_position_embeddings": 4}
_DEEPSTACK = _QWEN3 | {"deepstack_visual_indexes": [0]}
_VIT = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4}
_GEMMA4 = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
_GEMMA4 |= {"head_dim": 8, "position_embedding_size": 4}
_AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8}
_AUDIO |= {"subsampling_conv_channels": [4, 4]}


def _axes(*section):
    return {"rope_parameters": {"rope_type": "default", "mrope_section": list(section)}}


_FULL = {"use_sliding_window": None, "sliding_window": None, "layer_types": None}
# The outer type, the text model in `oracle.MODELS`, changes to it (None drops a key), and the rest.
WRAPPED = {
    "qwen3_5": ("qwen3_5", "qwen3_5_text", _axes(1, 1, 0), {"vision_config": _QWEN3}),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe_text", _axes(1, 1, 0), {"vision_config": _QWEN3}),
    "qwen3_vl": (
        "qwen3_vl", "qwen3", _FULL | _axes(2, 1, 1),
        {"vision_config": _DEEPSTACK, "tie_word_embeddings": True},
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe", "qwen3_moe", _FULL | _axes(2, 1, 1), {"vision_config": _DEEPSTACK}
    ),
    "qwen2_5_vl": ("qwen2_5_vl", "qwen2", _axes(1, 1, 1), {"vision_config": _QWEN}),
    "gemma3": ("gemma3", "gemma3_text", {}, {"vision_config": _VIT, "mm_tokens_per_image": 1}),
    "gemma4": (
        "gemma4", "gemma4_text",
        {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2},
        {"vision_config": _GEMMA4, "audio_config": _AUDIO},
    ),
    "gemma4-moe": ("gemma4", "gemma4-moe", {}, {"vision_config": _GEMMA4}),
    "gemma4_unified": (
        "gemma4_unified", "gemma4_text",
        {"hidden_size_per_layer_input": None, "vocab_size_per_layer_input": None},
        {"audio_config": {"audio_embed_dim": 8}},
    ),
    "mistral3": ("mistral3", "mistral", {}, {"vision_config": _VIT | {"head_dim": 8}}),
    "ministral3": ("mistral3", "ministral3", {}, {"vision_config": _VIT | {"head_dim": 8}}),
    "muse_glimmer": (
        "muse_glimmer", "muse_glimmer_text", {},
        {"vision_config": _VIT, "out_hidden_size": 32, "projector_hidden_size": 8},
    ),
}  # fmt: skip


def make(name):
    import transformers

    outer, inner, changes, rest = copy.deepcopy(WRAPPED[name])
    kind, fields = copy.deepcopy(oracle.MODELS[inner])
    text = {"bos_token_id": 0, "eos_token_id": 1} | fields | changes
    text = {key: value for key, value in text.items() if value is not None or key not in changes}
    if outer == "mistral3":
        text["model_type"] = kind
    image = "image_token_index" if outer in ("gemma3", "mistral3") else "image_token_id"
    config = transformers.AutoConfig.for_model(outer, text_config=text, **rest, **{image: IMAGE})
    return oracle.randomised(transformers.AutoModelForImageTextToText.from_config(config))


def load(folder, auto="AutoModelForImageTextToText"):
    """Load a folder in fp64, and check that each of its tensors has found its place."""
    import transformers

    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, report = getattr(transformers, auto).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.double()


def rewrite(folder, config=None, tensors=None):
    """Replace a folder's config and its tensors by what these functions make of them."""
    path, file = Path(folder, "config.json"), Path(folder, "model.safetensors")
    if config:
        path.write_text(json.dumps(config(json.loads(path.read_text()))))
    if tensors:
        save_file(tensors(load_file(file)), file, {"format": "pt"})

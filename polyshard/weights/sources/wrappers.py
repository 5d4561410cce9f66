"""The multimodal models whose text model can be loaded, and their config.json.

A wrapper is a matter of files. Its config is read as that of a plain text model, and an export
writes the changes back into it. `text_names.py` does the same for tensors.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from polyshard.core.errors import InputError
from polyshard.models import SPECS, Spec, find_plugins
from polyshard.models.media import Media
from polyshard.models.spelling.labels import LABEL_KEYS
from polyshard.weights.sources.generation_config import GENERATION_KEYS

_TEXT, _TIED = "text_config", "tie_word_embeddings"
# The keys that count only in the outer config, and those for which it overrules the inner one.
_OUTER_ONLY = LABEL_KEYS | {"architectures", "_name_or_path"}
_OUTER_FIRST = GENERATION_KEYS | {"bos_token_id", "eos_token_id", "dtype", "torch_dtype"}
_OF_MEDIA = re.compile(r"(vision|image|video|audio)_\w+")
_ROPE_TABLES = "rope_scaling", "rope_parameters"


@dataclass(frozen=True)
class Wrapper:
    """A model of transformers that holds a text model beside encoders of images or sound."""

    name: str  # the start of its classes' names
    text_types: tuple[str, ...]  # the text model's type, and any others that a config may name
    placeholders: Mapping[str, int]  # the default token id that stands for each kind of media
    is_tied: bool = False  # by default
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where the plain type's differ
    fixed: Mapping[str, Any] = field(default_factory=dict)  # whatever the config says
    has_classifier: bool = False
    may_be_flat: bool = False  # older configs have no text_config, and either part may tie the head

    def architecture(self, *, is_classifier: bool) -> str:
        head = "SequenceClassification" if is_classifier else "ConditionalGeneration"
        return f"{self.name}For{head}"


_QWEN_IDS = {"image": 151655, "video": 151656}
_QWEN3_5_IDS = {"image": 248056, "video": 248057}
_GEMMA4_IDS = {"image": 258880, "video": 258884, "audio": 258881}
_QWEN3_VL = {"rope_theta": 5e5, "max_position_embeddings": 128000}

WRAPPERS = {
    "qwen3_5": Wrapper("Qwen3_5", ("qwen3_5_text",), _QWEN3_5_IDS, has_classifier=True),
    "qwen3_5_moe": Wrapper("Qwen3_5Moe", ("qwen3_5_moe_text",), _QWEN3_5_IDS),
    "qwen3_vl": Wrapper(
        "Qwen3VL", ("qwen3",), _QWEN_IDS, defaults=_QWEN3_VL, fixed={"use_sliding_window": False}
    ),
    "qwen3_vl_moe": Wrapper(
        "Qwen3VLMoe",
        ("qwen3_moe",),
        _QWEN_IDS,
        defaults=_QWEN3_VL
        | {"intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16}
        | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
        fixed={"use_sliding_window": False, "norm_topk_prob": True},
    ),
    "qwen2_5_vl": Wrapper(
        "Qwen2_5_VL",
        ("qwen2",),
        _QWEN_IDS,
        defaults={"vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568}
        | {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
        | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
        | {"bos_token_id": 151643, "eos_token_id": 151645},
        may_be_flat=True,
    ),
    "gemma3": Wrapper(
        "Gemma3",
        ("gemma3_text",),
        {"image": 262144},
        is_tied=True,
        fixed={"final_logit_softcapping": None},
        has_classifier=True,
    ),
    "gemma4": Wrapper("Gemma4", ("gemma4_text",), _GEMMA4_IDS, is_tied=True),
    "gemma4_unified": Wrapper("Gemma4Unified", ("gemma4_unified_text",), _GEMMA4_IDS, is_tied=True),
    "mistral3": Wrapper(
        "Mistral3", ("mistral", "ministral", "ministral3"), {"image": 10}, is_tied=True
    ),
    "muse_glimmer": Wrapper(
        "MuseGlimmer", ("muse_glimmer_text",), {"image": 200092, "video": 200091}
    ),
}
TEXT_TYPES = tuple(kind for wrapper in WRAPPERS.values() for kind in wrapper.text_types)


def wrapper_of(config: Mapping[str, Any]) -> Wrapper | None:
    """Return the wrapper that a config describes. A plugin for that type reads it by itself."""
    kind = str(config.get("model_type"))
    return WRAPPERS[kind] if kind in WRAPPERS and kind not in find_plugins().models else None


def media_of(config: Mapping[str, Any]) -> Media:
    """Return the placeholders of the model that a config describes. A plain model has none."""
    wrapper = wrapper_of(config)
    ids = {
        kind: config.get(f"{kind}_token_id", config.get(f"{kind}_token_index", default))
        for kind, default in (wrapper.placeholders if wrapper else {}).items()
    }
    return Media({token: kind for kind, token in ids.items() if isinstance(token, int)})


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of a plain model that computes on text what `config`'s model does."""
    wrapper = wrapper_of(config)
    if wrapper is None:
        return _without_axes(config) if config.get("model_type") in TEXT_TYPES else dict(config)
    inner = config.get(_TEXT)
    if inner is None and wrapper.may_be_flat:
        inner = config
    if not isinstance(inner, Mapping):
        raise InputError(
            f"this multimodal {config['model_type']!r} has no text_config; use the config.json "
            "that it was published with"
        )
    kind = _text_type(wrapper, inner)
    text = {k: x for k, x in inner.items() if k not in _OUTER_ONLY and not _OF_MEDIA.fullmatch(k)}
    text.pop(_TEXT, None)
    text |= {k: x for k, x in config.items() if k in _OUTER_ONLY | _OUTER_FIRST and x is not None}
    is_tied = config.get(_TIED, wrapper.is_tied) or (wrapper.may_be_flat and inner.get(_TIED))

    aliases = SPECS[kind].aliases
    tables = text, *_rope_tables(text).values()
    stated = {aliases.get(key, key) for table in tables for key in table}
    defaults = {key: value for key, value in wrapper.defaults.items() if key not in stated}
    return _without_axes(
        defaults | text | {**wrapper.fixed, "model_type": kind, _TIED: is_tied or False}
    )


def with_text_config(config: Mapping[str, Any], text: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config`, changed so that `text_config` gives `text` for it."""
    wrapper, before = wrapper_of(config), text_config(config)
    changed = {key: x for key, x in text.items() if key not in before or before[key] != x}
    removed = before.keys() - text.keys()

    def updated(part: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in part.items() if key not in removed}
        return kept | _with_axes(changes, part)

    if wrapper is None or config.get(_TEXT) is None:
        return updated(config, changed)
    outer = {k: x for k, x in changed.items() if k in config or k in _OUTER_ONLY or k == _TIED}
    inner = {key: value for key, value in changed.items() if key not in _OUTER_ONLY}
    return updated(config, outer) | {_TEXT: updated(config[_TEXT], inner)}


def check_fixed(config: Mapping[str, Any], spec: Spec) -> None:
    """Refuse a text model with a setting that its wrapper would ignore once it is exported."""
    wrapper = wrapper_of(config)
    for key, value in (wrapper.fixed if wrapper else {}).items():
        if getattr(spec, key) != value:
            raise InputError(
                f"model.{key} is {getattr(spec, key)!r}, and transformers' {config['model_type']} "
                f"always has {value!r}; remove it"
            )


def _text_type(wrapper: Wrapper, inner: Mapping[str, Any]) -> str:
    usual, *others = wrapper.text_types
    kind = inner.get("model_type", usual) if others else usual
    if kind not in wrapper.text_types:
        raise InputError(
            f"the text model of this multimodal checkpoint is a {kind!r}, and only "
            f"{', '.join(wrapper.text_types)} are supported there; save it alone"
        )
    return str(kind)


def _rope_tables(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {name: config[name] for name in _ROPE_TABLES if isinstance(config.get(name), Mapping)}


def _without_axes(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop Qwen's division of RoPE among time, height and width, which are all equal on text."""
    tables = {
        name: {k: "default" if x == "mrope" else x for k, x in table.items() if "mrope" not in k}
        for name, table in _rope_tables(config).items()
    }
    return {**config, **tables}


def _with_axes(changes: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Give each RoPE table among `changes` the axes that `config` has, which images need."""
    axes = {
        k: x for table in _rope_tables(config).values() for k, x in table.items() if "mrope" in k
    }
    names = changes.keys() & _ROPE_TABLES if axes else ()
    tables = {name: (changes[name] or {"rope_type": "default"}) | axes for name in names}
    return {**changes, **tables}

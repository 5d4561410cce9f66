"""Reading a config.json as a spec's fields.

Each key is used, known to be harmless, refused, or named once in a warning.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polyshard.console import warn_once
from polyshard.core.errors import InputError
from polyshard.models import SPECS, Spec, find_model
from polyshard.models.moe import SparseSpec
from polyshard.models.rope_scaling import RopeScaling
from polyshard.models.spelling.keys import with_defaults
from polyshard.models.spelling.labels import LABEL_KEYS, architectures, read_labels
from polyshard.models.spelling.rope import rope_tables, unfold_rope_parameters
from polyshard.weights.sources.generation_config import GENERATION_KEYS
from polyshard.weights.sources.wrappers import WRAPPERS, text_config

# Keys that any config may have, and no model computes with: records and a call's options.
_HARMLESS = GENERATION_KEYS.union(
    """
    model_type architectures transformers_version transformers.js_config _name_or_path name_or_path
    _commit_hash _from_model_config dtype torch_dtype torchscript use_bfloat16 tf_legacy_loss
    unsloth_version unsloth_fixed tokenizer_class prefix finetuning_task task_specific_params
    sep_token_id unk_token_id is_decoder
    is_encoder_decoder use_cache output_past return_dict output_attentions output_hidden_states
    gradient_checkpointing chunk_size_feed_forward pretraining_tp cache_implementation
    attn_implementation _attn_implementation _attn_implementation_autoset
    """.split()  # noqa: SIM905
)
_OLDER_ROPE = ("rope_theta", "rope_scaling", "partial_rotary_factor")
_MULTIMODAL = ("vision_config", "audio_config", "text_config", "thinker_config")
# Keys that change the result of any of transformers' models that reads them, with their values
# that change nothing. Of our own models we know which they read, and of a plugin's we do not.
_NEUTRAL: dict[str, list[Any]] = {
    "rope_scaling": [{"rope_type": "default"}, {"type": "default"}],
    "partial_rotary_factor": [1],
    "sliding_window": [],
    "layer_types": [],
    "attn_logit_softcapping": [],
    "final_logit_softcapping": [],
    "use_bidirectional_attention": [False],
}
# The ends of the names of transformers' models whose heads do not predict tokens.
_TASKS = "Classification", "QuestionAnswering", "MultipleChoice", "NextSentencePrediction"
MOST_LAYERS = 10_000
_MOST_EXPERTS = 1 << 18  # in all layers together. Kimi K2 has 23,000
_LIMITS = {  # by a key's name
    r"n(um)?_\w*layers?": MOST_LAYERS,
    r"\w*(experts?|heads?|group)": 1 << 16,
    r"num_labels": 1 << 22,
    r"\w*(head_dim|_kv|buckets)": 1 << 16,
    r"(?!sliding)\w*(size|dim|rank|embd|inner|per_layer_input)|d_\w+": 1 << 24,
    r"\w*(positions|position_embeddings|window|distance)": 1 << 40,
}


def read_fields(config: Mapping[str, Any], path: Path) -> tuple[type[Spec], dict[str, Any]]:
    """Return the spec class and the fields that a config.json describes. `path` is for messages."""
    try:
        config = text_config(config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    spec = _spec_of(config, path)
    try:
        _check_sizes(config)
        fields, unread = _split_keys(config, spec)
        _check_sizes(fields)  # which may have a size that the config only implies
        _check_experts(with_defaults(spec, {**config, **fields}))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if "per_layer_config" in unread:
        raise InputError(f"{path} has a per_layer_config, which is not supported; leave it out")
    if spec not in SPECS.values():
        unread = _without_neutral(spec, unread, config, path)
    if unread:
        warn_once(f"{path}: {spec.model_type} does not use {', '.join(map(repr, unread))}")
    if issubclass(spec, SparseSpec) and config.get("output_router_logits"):
        warn_once(
            "output_router_logits is true, which adds no balancing loss here; to train with "
            "one, set train.balance_loss"
        )
    return spec, fields


def check_head(
    config: Mapping[str, Any], spec: type[Spec], fields: Mapping[str, Any], source: object
) -> None:
    """Refuse a config whose `architectures` has a head that the spec's `fields` do not choose."""
    tasks = [name for name in architectures(config) if name.endswith(_TASKS)]
    if not tasks:
        return
    endings = () if spec.has_encoder else spec.parse(fields, "model").head_choice.class_endings
    if not any(name.endswith(endings) for name in tasks):
        raise InputError(
            f"{source} is a {tasks[0]}, and that head is not supported for {spec.model_type}; "
            "use the language model that it was trained from"
        )


def spec_in(config: Mapping[str, Any], spec: type[Spec]) -> Spec:
    """Return the model that `config` describes by itself. `read_fields` has accepted it."""
    return spec.parse(fields_in(config, spec), "model")


def fields_in(config: Mapping[str, Any], spec: type[Spec]) -> dict[str, Any]:
    """Return the fields of the spec class that `config` states."""
    return _split_keys(text_config(config), spec)[0]


def _split_keys(
    config: Mapping[str, Any], spec: type[Spec]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the spec's fields, and the keys that are neither read nor known to be harmless."""
    harmless = _HARMLESS | spec.harmless
    unread: dict[str, Any] = {}
    values = {key: value for key, value in config.items() if key not in LABEL_KEYS}
    values = _respell_rope(spec, spec.normalise(values | read_labels(config)))
    for name, table in rope_tables(spec, values).items():
        unused = RopeScaling.unused(table)
        values[name] = {key: value for key, value in table.items() if key not in unused}
        unread |= {f"{name}.{key}": table[key] for key in unused}
    # Only to see which keys are read: a default that follows an override is worked out later.
    others = spec.completed(values).keys() - spec.model_fields.keys()
    for key, value in values.items():
        if key in others and key not in harmless and value not in (None, {}):
            unread[key] = value
    fields = {key: value for key, value in values.items() if key not in others}
    return spec.token_ids | fields, unread


def _check_sizes(config: Mapping[str, Any]) -> None:
    """Refuse sizes that no model has, since merely describing one takes time and memory."""
    for key, value in config.items():
        limit = next((x for name, x in _LIMITS.items() if re.fullmatch(name, key)), None)
        if limit and isinstance(value, int) and value > limit:
            raise InputError(f"{key} is {value:,}, and the limit is {limit:,}; correct it")


def _check_experts(config: Mapping[str, Any]) -> None:
    sizes = {key: value for key, value in config.items() if isinstance(value, int)}
    layers = sizes.get("num_hidden_layers", 1)
    for key, count in sizes.items():
        if key.endswith("_experts") and count * layers > _MOST_EXPERTS:
            raise InputError(
                f"{key} is {count:,} in each of {layers:,} layers, and the limit is "
                f"{_MOST_EXPERTS:,} in all; correct it"
            )


def _spec_of(config: Mapping[str, Any], path: Path) -> type[Spec]:
    """Return the spec class for a config. Refuse a multimodal model that has no wrapper."""
    kind = config.get("model_type")
    parts = list(filter(config.get, _MULTIMODAL))
    try:
        spec = find_model(kind, str(path))
        if set(parts) <= spec.model_fields.keys() | spec.harmless:
            return spec
    except InputError:
        if not parts:
            raise
    raise InputError(
        f"{path} describes a multimodal checkpoint: this {kind!r} has {parts[0]}, and the "
        f"text model is read only from {', '.join(WRAPPERS)}; save its "
        f"language model alone, as one of {', '.join(sorted(SPECS))}"
    )


def _respell_rope(spec: type[Spec], values: dict[str, Any]) -> dict[str, Any]:
    """Rewrite RoPE's settings in the spelling that `spec` knows.

    A plugin's spec may know only one of the two spellings, while the file has the other.
    """
    if "rope_parameters" in spec.model_fields:
        older = {key: values.pop(key, None) for key in _OLDER_ROPE if key not in spec.model_fields}
        scaling = older.pop("rope_scaling", None) or {}
        table = {key: value for key, value in older.items() if value is not None} | scaling
        if table := (values.get("rope_parameters") or {}) | table:
            values["rope_parameters"] = {"rope_type": table.get("type", "default")} | table
    elif "rope_parameters" in values:
        values = unfold_rope_parameters(values)
        if values.get("rope_scaling") in _NEUTRAL["rope_scaling"]:
            del values["rope_scaling"]
        values = spec.normalise(values)
    return values


def _without_neutral(
    spec: type[Spec], unread: Mapping[str, Any], config: Mapping[str, Any], path: Path
) -> dict[str, Any]:
    """Drop the keys of `_NEUTRAL` that a plugin leaves unread. Refuse any that has an effect."""
    for key in sorted(unread.keys() & _NEUTRAL.keys()):
        value = unread[key]
        is_off = key == "sliding_window" and config.get("use_sliding_window") is False
        is_uniform = key == "layer_types" and len({*map(str, value)}) < 2
        if not (is_off or is_uniform or value in _NEUTRAL[key]):
            raise InputError(
                f"{path}: {key} is {value!r}, which the plugin for {spec.model_type} does not "
                "implement; give its spec that field, or list the key in its `harmless`"
            )
    return {key: value for key, value in unread.items() if key not in _NEUTRAL}

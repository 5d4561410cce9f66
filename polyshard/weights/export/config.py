"""An export's config.json: the original's, with what has changed since applied to it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polyshard.core.errors import InputError
from polyshard.models import Spec
from polyshard.models.decoder import DecoderSpec
from polyshard.models.spelling.keys import with_defaults
from polyshard.models.spelling.labels import LABEL_KEYS, architectures, read_labels
from polyshard.weights.huggingface.config_json import fields_in, spec_in
from polyshard.weights.sources.head_change import with_stored_head
from polyshard.weights.sources.original import CONFIG, Original
from polyshard.weights.sources.store import GENERATION
from polyshard.weights.sources.wrappers import text_config, with_text_config, wrapper_of

# transformers 5 joins the keys of `_ROPE` in this one table. transformers 4 reads them apart.
_JOINED_ROPE = "rope_parameters"
_ROPE = "rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor"
_DTYPE = "dtype", "torch_dtype"


def exported_config(spec: Spec, original: Original | None, dtype: str) -> dict[str, Any]:
    """Return the config.json of `spec`, whose weights are written in `dtype`."""
    ours = _keys_of(spec)
    if original is None:
        return {"use_cache": True} | ours | dict.fromkeys(_DTYPE, dtype)
    whole = original.document(CONFIG)
    source = text_config(whole)
    if read_labels(source).get("num_labels") != spec.num_labels:  # the labels of no head
        source = {key: value for key, value in source.items() if key not in LABEL_KEYS}
    generation = original.document(GENERATION) if keeps_generation(spec) else {}
    generation_eos = generation.get("eos_token_id")
    if spec.eos_token_id is not None and generation_eos == spec.eos_token_id:
        del ours["eos_token_id"]  # that file overrules this one, and is still right
    # Twice, since a key that the source leaves out may default to one that the first call changes.
    config = _with_changes(_with_changes(source, spec, ours), spec, ours)
    if _JOINED_ROPE in source:
        config = _with_older_spelling(config, spec, ours)
    if not _names_head(source, spec):
        config["architectures"] = ours["architectures"]
        if wrapper := wrapper_of(whole):
            config["architectures"] = [wrapper.architecture(is_classifier=bool(spec.num_labels))]
    path = Path(str(source.get("_name_or_path")))
    if path.is_absolute():
        config["_name_or_path"] = path.name  # the rest may spell a user's name
    stated = [key for key in _DTYPE if key in source]
    if stated or dtype != "float32":
        config |= dict.fromkeys(stated or _DTYPE, dtype)
    return with_text_config(whole, spec.spelling.published_keys(spec) | config)


def keeps_generation(spec: Spec) -> bool:
    """Return whether an export has settings for generation, for which a classifier has no use."""
    return spec.num_labels is None


def has_new_head(spec: Spec, original: Original) -> bool:
    """Return whether the spec has another kind of head than the original's config describes."""
    fields = fields_in(original.document(CONFIG), type(spec))
    return with_stored_head(spec, with_defaults(type(spec), fields)) is not None


def changed_token_ids(spec: Spec, original: Original) -> dict[str, Any]:
    """Return those of the spec's token ids that differ from the original's config.json."""
    theirs = _as_read(original.document(CONFIG), spec)
    ours = _keys_of(spec).items()
    return {key: x for key, x in ours if key.endswith("_token_id") and x != theirs.get(key)}


def _keys_of(spec: Spec) -> dict[str, Any]:
    return spec.spelling.published_keys(spec) | spec.huggingface_config()


def _as_read(source: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    """Return the keys of the model that `source` describes, which is of the kind of `spec`."""
    try:
        return _keys_of(spec_in(source, type(spec)))
    except InputError:  # a run's [model] has repaired it, so every key counts as changed
        return dict.fromkeys(_keys_of(spec), object())


def _with_changes(source: Mapping[str, Any], spec: Spec, ours: Mapping[str, Any]) -> dict[str, Any]:
    """Return `source`, updated with each key of `ours` for which it implies a different value."""
    theirs = _as_read(source, spec)
    changed = {key: value for key, value in ours.items() if theirs.get(key) != value}
    aliases = {alias: key for alias, key in spec.aliases.items() if alias in source}
    config = {**source, **changed}
    config |= {alias: changed[key] for alias, key in aliases.items() if key in changed}
    if "layer_types" in theirs.keys() - ours.keys() and isinstance(spec, DecoderSpec):
        config["layer_types"] = spec.spelling.layer_types(spec)  # a changed rule replaced the list
    if any(theirs.get(key) != ours.get(key) for key in (*_ROPE, _JOINED_ROPE)):
        return _with_rope(config, source, spec, ours)
    return config


def _with_rope(
    config: dict[str, Any], source: Mapping[str, Any], spec: Spec, ours: Mapping[str, Any]
) -> dict[str, Any]:
    """Write RoPE anew in each spelling that `source` has, so that no two of them disagree."""
    config = config | {key: ours[key] for key in (*_ROPE, _JOINED_ROPE) if key in ours}
    old, new = source.get("rope_scaling") or {}, config.get("rope_scaling") or {}
    if "type" in old and "rope_type" in new:  # some readers know only the older name
        table = new | {"type": new["rope_type"]}
        config["rope_scaling"] = {k: x for k, x in table.items() if k != "rope_type" or k in old}
    if _JOINED_ROPE in source and isinstance(spec, DecoderSpec):
        return config | {_JOINED_ROPE: spec.spelling.rope_parameters(spec)}
    stale = {*_ROPE, _JOINED_ROPE} - ours.keys() - {"partial_rotary_factor"}  # of a plugin's model
    return {key: value for key, value in config.items() if key not in stale}


def _with_older_spelling(
    config: Mapping[str, Any], spec: Spec, ours: Mapping[str, Any]
) -> dict[str, Any]:
    """Add the keys without which transformers 4 would misread a config that 5 has written."""
    renamed = [key for alias, key in spec.aliases.items() if alias in config]
    keys = *_ROPE, "original_max_position_embeddings", *renamed
    missing = (key for key in keys if config.get(key) is None and ours.get(key) is not None)
    return {**config, **{key: ours[key] for key in missing}}


def _names_head(config: Mapping[str, Any], spec: Spec) -> bool:
    """Return whether `architectures` has a model with the spec's head, as LlamaModel is not."""
    return any(name.endswith(spec.head_choice.class_endings) for name in architectures(config))

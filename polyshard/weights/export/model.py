"""The tensors of an exported model, under the names that they had in its original."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from polyshard.core.backend import Array, Shape
from polyshard.lora.adapter import FACTORS
from polyshard.models import Spec
from polyshard.weights.export.adapter import merged_reader
from polyshard.weights.export.config import has_new_head
from polyshard.weights.export.entries import Entry, Files
from polyshard.weights.huggingface.tensor_names import (
    Parts,
    StoredNames,
    copy_name,
    names_read,
    stored_parts,
)
from polyshard.weights.sources.original import CONFIG, Original
from polyshard.weights.sources.store import Weights
from polyshard.weights.sources.tensor_files import Index
from polyshard.weights.sources.text_names import TextTensors


def as_model(
    weights: Weights,
    original: Original | None,
    dtypes: Mapping[str, np.dtype[Any]],
    shard_bytes: int,
) -> tuple[Files, dict[str, Any]]:
    """Return the files of tensors, and any index of them. An adapter is merged into its base."""
    adapter = weights.store.adapter
    block = merged_reader(weights, adapter) if adapter else weights.block
    text = (
        TextTensors(original.document(CONFIG), original.headers)
        if original
        else TextTensors({"model_type": weights.spec.model_type}, {})
    )

    def read(name: str, key: str, at: Index, shape: Shape) -> Array:
        return text.as_stored(key, block(name, at).reshape(shape))

    shapes = {x: weights.pieces[x].shape for x in weights.places if not x.endswith(FACTORS)}
    parts, prefix = _stored_as(weights.spec, shapes, original, text)
    entries: dict[str, Entry] = {}
    sizes: dict[str, int] = {}
    for name, held in parts.items():
        for key, (at, shape) in _with_copy(weights.spec, name, held, original).items():
            stored = text.names.theirs(key)
            entries[stored] = Entry(name, partial(read, name, key, at, shape))
            sizes[stored] = math.prod(shape) * dtypes[name].itemsize
    if original:
        is_new_head = has_new_head(weights.spec, original)
        for name in original.unused:
            if is_new_head and text.names.ours(name):  # it is the old head's
                continue
            if prefix + name in entries:  # a copy, or a spare tensor that this head uses
                continue
            entries[prefix + name] = Entry(name, partial(original.read_unused, name))
            sizes[prefix + name] = original.headers[name].size
    return _sharded(entries, sizes, shard_bytes)


def _with_copy(spec: Spec, name: str, held: Parts, original: Original | None) -> Parts:
    """Return `held` under both of a tensor's names, unless they are tied and one has sufficed."""
    copy = copy_name(spec, name)
    if copy is None or (spec.tie_word_embeddings and original and copy not in original.unused):
        return held
    (whole,) = held.values()
    return {name: whole, copy: whole}


def _stored_as(
    spec: Spec, shapes: Mapping[str, Shape], original: Original | None, text: TextTensors
) -> tuple[dict[str, Parts], str]:
    """Return the tensors that files hold for each of the model's, and a prefix for unused ones.

    A tied tensor that the original held under several names is written under all of them.
    """
    usual = {name: stored_parts(spec, name, shape) for name, shape in shapes.items()}
    if original is None:
        return usual, ""
    used = {name: x for name, x in text.headers.items() if text.keys[name] not in original.unused}
    renamed = StoredNames("the original", names_read(spec), used)
    found: dict[str, Parts] = {}
    for name, shape in shapes.items():
        found[name] = renamed.parts(name, shape)
        found[name] |= renamed.parts(name.removeprefix(spec.prefix), shape)
    for block in spec.blocks():
        if block.stored_as:
            name = f"{block.name}.weight"
            found[name] |= renamed.parts(f"{block.path}.weight", shapes[name])
    is_bare = not any(key.startswith(spec.prefix) for key in used)
    if is_bare and not all(found.values()):  # names without the prefix leave no place for a head
        return usual, spec.prefix
    return {name: found[name] or usual[name] for name in shapes}, ""


def _sharded(
    entries: Mapping[str, Entry], sizes: Mapping[str, int], shard_bytes: int
) -> tuple[Files, dict[str, Any]]:
    """Divide the tensors among files of about `shard_bytes`, and return those and any index."""
    shards: list[dict[str, Entry]] = [{}]
    filled = 0
    for key, entry in entries.items():
        if shards[-1] and filled + sizes[key] > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][key] = entry
        filled += sizes[key]
    count = len(shards)
    if count == 1:
        return {"model.safetensors": shards[0]}, {}
    files = {f"model-{i:05}-of-{count:05}.safetensors": x for i, x in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(sizes.values())},
        "weight_map": {key: file for file, shard in files.items() for key in shard},
    }
    return files, {"model.safetensors.index.json": index}

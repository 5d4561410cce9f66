"""Writing a Hugging Face folder, a shard at a time and with no framework."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from polyshard.console import warn_once
from polyshard.core.backend import DTYPES, Array
from polyshard.core.errors import InputError, RunError, suggest
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models import Spec
from polyshard.weights import durable
from polyshard.weights.hub import Source
from polyshard.weights.saving import extra_files
from polyshard.weights.stored import find_tokenizer, open_store
from polyshard.weights.tensors import Store, Weights
from polyshard.weights.tokenizer import HuggingFace, read_tokenizer

_STORED = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def export(source: Source, folder: Path, dtype: str | None, shard_bytes: int) -> Source:
    """In the type that the weights are stored in, unless given. Returns where they came from."""
    durable.check_free(folder)
    store = open_store(source, shape_mesh().world)
    spec, tokenizer = store.spec(), find_tokenizer(store.source)
    config, weights = spec.huggingface_config(), Weights(store, spec)
    if dtype is not None and dtype not in [*DTYPES, *DTYPES.values()]:
        raise InputError(f"unknown dtype {dtype!r}; {suggest(dtype, DTYPES)}")
    kinds = {
        name: np.dtype(DTYPES.get(dtype or "", dtype) or _STORED[store.headers[stored_as].dtype])
        for name, stored_as in weights.names.items()
    }
    extras = extra_files(tokenizer, _generation_config(store, spec))

    shards: list[dict[str, int]] = [{}]  # the bytes of each tensor
    for name, stored_as in weights.names.items():
        size = math.prod(store.headers[stored_as].shape) * kinds[name].itemsize
        if shards[-1] and sum(shards[-1].values()) + size > shard_bytes:
            shards.append({})
        shards[-1][name] = size
    count = len(shards)
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    files = dict(zip(names if count > 1 else ["model.safetensors"], shards, strict=True))
    documents: dict[str, Any] = {"config.json": config | {"dtype": next(iter(kinds.values())).name}}
    if count > 1:
        documents["model.safetensors.index.json"] = {
            "metadata": {"total_size": sum(sum(shard.values()) for shard in shards)},
            "weight_map": {name: file for file, shard in files.items() for name in shard},
        }

    folder = folder.resolve()
    draft = folder.with_name(f".{folder.name}.{os.getpid()}.partial")
    try:
        with durable.folder(folder, draft):
            for file, shard in files.items():
                tensors = {name: _converted(weights, name, kinds[name]) for name in shard}
                save_file(tensors, draft / file, {"format": "pt"})
                durable.share(draft / file)
                del tensors
            for file, document in documents.items():
                (draft / file).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
            for file, content in extras.items():
                (draft / file).write_bytes(content)
    except (OSError, SafetensorError) as error:
        raise RunError(f"{folder} could not be written {durable.remedy(error)}") from None
    if isinstance(tokenizer, HuggingFace):
        _check_tokenizer(tokenizer, folder)
    return store.source


def _generation_config(store: Store, spec: Spec) -> dict[str, Any]:
    """The stored settings, with the end tokens that the model has now."""
    if not store.generation_config:  # transformers then takes them from config.json
        return {}
    ends = {} if spec.eos_token_id is None else {"eos_token_id": spec.eos_token_id}
    return store.generation_config | ends


def _check_tokenizer(tokenizer: HuggingFace, folder: Path) -> None:
    """For some model types, transformers overrules the class that a tokenizer's files name."""
    found, probe = read_tokenizer(folder), " It's 2024,\n\n  déjà 日本!"
    is_other = isinstance(found, HuggingFace) and found.kind != tokenizer.kind
    if found and is_other and found.encode(probe) != tokenizer.encode(probe):
        warn_once(
            f"beside this model type, AutoTokenizer changes the tokenizer's ids; read it with "
            f"transformers.{tokenizer.kind}.from_pretrained instead"
        )


def _converted(weights: Weights, name: str, kind: np.dtype[Any]) -> Array:
    stored_as = weights.names[name]
    index = tuple(slice(0, size) for size in weights.store.headers[stored_as].shape)
    values = weights.store.read(stored_as, index)
    with np.errstate(over="ignore"):
        converted = values.astype(kind, copy=False)
    if np.isinf(converted).sum() > np.isinf(values).sum():
        raise InputError(f"{name} has values too large for {kind}; use --dtype bf16 or fp32")
    return converted

"""Opening a model wherever it is: on the hub, in a Hugging Face folder, a checkpoint or a run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from polyshard.core.errors import InputError
from polyshard.core.group import Group
from polyshard.core.parallel.mesh import Mesh, check_mesh
from polyshard.models.build import build_empty
from polyshard.models.model import Model
from polyshard.weights.checkpoint import checkpoints_in, newest_intact
from polyshard.weights.hub import Source, expand, pin
from polyshard.weights.huggingface import HuggingFaceModel
from polyshard.weights.tensors import Store, Weights
from polyshard.weights.tokenizer import Tokenizer, read_tokenizer


def load(
    source: Source,
    mesh: Mesh,
    *,
    layers: Sequence[int] | None = None,
    half: str | None = None,
    precision: str = "fp32",
    revision: str = "main",
) -> Model:
    """A hub name, Hugging Face folder, checkpoint or run folder, in eval mode.

    `layers` lists how many layers each pipeline stage takes; by default cost decides. `half` loads
    only the "encoder" or the "decoder" of a model that has both. `precision` is the type of the
    weights, "fp32", "bf16" or "fp16", whichever they are stored in. `revision` is a branch, a tag
    or a commit of a model on the hub.
    """
    check_mesh(mesh, "load")
    if precision != "fp32":  # which every backend has
        mesh.backend.check_precision(precision)
    store = open_store(pin(source, revision), mesh.world)
    spec = store.spec()
    weights = Weights(store, spec, half)
    model = build_empty(spec, replace(mesh, precision=precision), layers=layers, half=half)
    weights.fill(model.declared())
    model.eval()
    return model


def load_tokenizer(source: Source, *, revision: str = "main") -> Tokenizer:
    """`source` is "bytes", a tokenizer.json, or whatever `load` takes."""
    source = source if source == "bytes" else pin(source, revision)
    if (tokenizer := find_tokenizer(source)) is None:
        raise InputError(f'{source} has no tokenizer.json; name one as the tokenizer, or "bytes"')
    return tokenizer


def find_tokenizer(source: Source) -> Tokenizer | None:
    return read_tokenizer(source if source == "bytes" else open_store(source).source)


def tokenizer_for(model: Source, name: str | None) -> Tokenizer | None:
    """The one named, or else the model's own. Named like the model, it has the model's revision."""
    if not name:
        return find_tokenizer(model)
    return load_tokenizer(model if name == os.fspath(model) else name)


def open_store(source: Source, world: Group | None = None) -> Store:
    """With a `world`, whose ranks all call this, a checkpoint's checksums are verified."""
    folder = expand(source)
    if not (folder / "config.json").exists() and (paths := checkpoints_in(folder)):
        return newest_intact(paths, world)
    return HuggingFaceModel(pin(source))

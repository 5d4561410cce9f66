"""A run config, checked against its model, data and layout. Needs no framework and no ranks."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from polyshard.core.blueprint import blueprint
from polyshard.core.errors import InputError, suggest
from polyshard.core.mesh import Mesh
from polyshard.core.registry import find_backend
from polyshard.models import SPECS, Spec
from polyshard.models.build import build, unfilled
from polyshard.models.model import Model
from polyshard.training import data
from polyshard.training.config import RunConfig
from polyshard.weights.hub import expand
from polyshard.weights.huggingface import Weights, read_spec
from polyshard.weights.tokenizer import Tokenizer, load_tokenizer

DEFAULT_SEQ_LEN = 512


@dataclass(frozen=True)
class Run:
    config: RunConfig
    spec: Spec
    weights: Weights | None
    dataset: data.Dataset

    @classmethod
    def prepare(cls, config: RunConfig) -> Run:
        find_backend(config.backend).check_installed()
        source = config.model.get("from")
        if not isinstance(source, str | None):
            raise InputError(f"model.from is {source!r}; give a folder or a hub name, in quotes")
        path = expand(config.data.path)
        tokenizer = _tokenizer(config, path, source)
        spec = _spec(config, source, tokenizer)
        unfilled(spec, blueprint(config.parallel.degrees), layers=config.parallel.layers)
        dataset = _dataset(config, path, spec, tokenizer)
        return cls(config, spec, Weights(source, spec) if source else None, dataset)

    def model(self, mesh: Mesh) -> Model:
        seed, layers = self.config.seed, self.config.parallel.layers
        if self.weights is None:
            return build(self.spec, mesh, seed, layers=layers)
        model = unfilled(self.spec, mesh, seed, layers=layers)
        self.weights.fill(model)
        return model


def _tokenizer(config: RunConfig, path: Path, source: str | None) -> Tokenizer | None:
    if not path.exists():
        raise InputError(f"data.path {path} does not exist; paths are relative to {Path.cwd()}")
    if path.suffix.lower() == ".jsonl":
        return load_tokenizer(config.data.tokenizer) if config.data.tokenizer else None
    if name := config.data.tokenizer or source:
        return load_tokenizer(name)
    raise InputError('a new model has no tokenizer of its own; set data.tokenizer, say to "bytes"')


def _spec(config: RunConfig, source: str | None, tokenizer: Tokenizer | None) -> Spec:
    fields = {key: value for key, value in config.model.items() if key not in ("from", "type")}
    kind = config.model.get("type")
    if source:
        spec = read_spec(source, fields)
        if kind not in (None, spec.model_type):
            raise InputError(
                f"model.type is {kind!r} but {source} is {spec.model_type!r}; remove it"
            )
        return spec
    if kind is None:
        raise InputError(
            '[model] needs from = "FOLDER OR HUB NAME", or type = "llama" and its fields'
        )
    if kind not in list(SPECS):
        raise InputError(f"unknown model.type {kind!r}; {suggest(str(kind), SPECS)}")
    if tokenizer:
        fields.setdefault("vocab_size", tokenizer.vocab_size)
    return SPECS[kind].parse(fields, "model")


def _dataset(
    config: RunConfig, path: Path, spec: Spec, tokenizer: Tokenizer | None
) -> data.Dataset:
    length = config.data.seq_len
    if length:
        spec.check_length(length, "data.seq_len")
    if path.suffix.lower() != ".jsonl" and tokenizer:
        length = length or min(DEFAULT_SEQ_LEN, spec.positions)
        return data.read_text(path, tokenizer, spec.vocab_size, length)
    if length:
        limit = f"data.seq_len ({length}); shorten the row, or raise that up to {spec.positions}"
    else:
        limit = f"the model's {spec.positions} positions; shorten the row to {spec.positions}"
    return data.read_rows(path, spec.vocab_size, length or spec.positions, limit)

"""A run config, checked against its model, data and layout. Needs no framework and no ranks."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np

from polyshard.core.errors import InputError
from polyshard.core.parallel.layout import Layout
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Frozen
from polyshard.core.registry import find_backend
from polyshard.core.shapes.backend import shape_mesh
from polyshard.data.samples import Dataset, read_data
from polyshard.models import Spec, find_model
from polyshard.models.build import build_empty
from polyshard.models.freezing import find_frozen
from polyshard.models.model import Model
from polyshard.training.config import ParallelConfig, RunConfig, flatten
from polyshard.training.trainer import Trainer
from polyshard.weights.checkpoint import Checkpoint, checkpoints_in, manifest_digest, newest_intact
from polyshard.weights.hub import expand
from polyshard.weights.stored import find_tokenizer, load_tokenizer, open_store
from polyshard.weights.tensors import Store, Weights
from polyshard.weights.tokenizer import Tokenizer

_ORIGIN = "from (its weights)"


@dataclass(frozen=True)
class Run:
    config: RunConfig
    spec: Spec
    tokenizer: Tokenizer | None
    weights: Weights | None
    dataset: Dataset
    validation: Dataset | None
    origin: str | None = None  # tells the model that it began from, wherever that lies, from others

    @classmethod
    def prepare(cls, config: RunConfig) -> Run:
        find_backend(config.backend).check_trains()
        if config.train.tensorboard and not find_spec("tensorboardX"):
            raise InputError(
                "train.tensorboard needs more; run: pip install 'polyshard[tensorboard]'"
            )
        return cls.read(config)

    @classmethod
    def read(cls, config: RunConfig) -> Run:
        """Whether or not its backend is installed here."""
        source, data = config.model.get("from"), config.data
        if own := _stand_in(config):
            model = config.model | {"from": str(own.source)}
            spec, tokenizer = describe_model(config.model_copy(update={"model": model}))
            weights, origin = None, own.manifest["training"]["identity"][f"model.{_ORIGIN}"]
        else:
            spec, tokenizer = describe_model(config)
            weights = Weights(open_store(source), spec) if source else None
            origin = weights and fingerprint(weights)
        frozen = find_frozen(spec, config.train.freeze)
        arranged(spec, shape_mesh(config.parallel.layout), config.parallel, frozen=frozen)
        dataset = read_data(data.path, data, spec, tokenizer)
        validation = read_data(data.validation, data, spec, tokenizer) if data.validation else None
        return cls(config, spec, tokenizer, weights, dataset, validation, origin)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must stay as it is when the run is resumed."""
        model = {"type": self.spec.model_type, **self.spec.model_dump()}
        model |= {_ORIGIN: self.origin} if self.origin else {}
        data = {"path (its tokens)": self.dataset.tokens.digest[:16], **self.dataset.settings}
        train: dict[str, Any] = {"batch_size": self.config.train.batch_size}
        train |= {"freeze": sorted(self.config.train.freeze)} if self.config.train.freeze else {}
        return flatten({"model": model, "data": data, "seed": self.config.seed, "train": train})

    @cached_property
    def frozen(self) -> Frozen:
        return find_frozen(self.spec, self.config.train.freeze)

    def trainer(self, mesh: Mesh, resumed: Checkpoint | None = None) -> Trainer:
        config, parallel, precision = self.config, self.config.parallel, self.config.train.precision
        mesh.backend.check_precision(precision, "train.precision")
        mesh = replace(mesh, layout=parallel.layout, precision=precision)
        model = arranged(self.spec, mesh, parallel, config.seed, self.frozen)
        trainer = Trainer(model, config.train, parallel.schedule)
        if resumed:
            trainer.restore(resumed)
        elif "from" in config.model:
            verified = open_store(config.model["from"], mesh.world)
            Weights(verified, self.spec).fill(trainer.masters.weights)
        else:
            for parameter in trainer.masters.weights:
                parameter.initialise(config.seed)
        trainer.masters.publish()
        return trainer


def _stand_in(config: RunConfig) -> Checkpoint | None:
    """The run's own checkpoint, if the model that it began from has gone, or was a run itself."""
    source, paths = config.model.get("from"), checkpoints_in(expand(config.out) / "checkpoints")
    if not isinstance(source, str) or not paths:
        return None
    own = newest_intact(paths)
    if not own.training or own.training["config"]["model"] != config.model:
        return None
    with suppress(InputError):
        if not isinstance(store := open_store(source), Checkpoint) and store.spec():
            return None
    return own


def fingerprint(weights: Weights) -> str:
    if isinstance(store := weights.store, Checkpoint):
        return manifest_digest(store.manifest)[:16]
    digest = hashlib.sha256()
    for name in weights.names.values():
        corner = tuple(slice(0, min(4, size)) for size in store.headers[name].shape)
        digest.update(store.read(name, corner).astype(np.float32).tobytes())
    return digest.hexdigest()[:16]


def check_model(source: str, backend: str, layout: Layout) -> Store:
    """That it can be loaded under that layout."""
    find_backend(backend).check_installed()
    store = open_store(source)
    build_empty(store.spec(), shape_mesh(layout))
    Weights(store, store.spec())
    return store


def arranged(
    spec: Spec, mesh: Mesh, parallel: ParallelConfig, seed: int = 0, frozen: Frozen | None = None
) -> Model:
    return build_empty(
        spec, mesh, seed, layers=parallel.layers, chunks=parallel.stages_a_rank, frozen=frozen
    )


def describe_model(config: RunConfig) -> tuple[Spec, Tokenizer | None]:
    source, kind = config.model.get("from"), config.model.get("type")
    fields = {key: value for key, value in config.model.items() if key not in ("from", "type")}
    if not isinstance(source, str | None):
        raise InputError(f"model.from is {source!r}; give a folder or a hub name, in quotes")
    tokenizer = load_tokenizer(config.data.tokenizer) if config.data.tokenizer else None
    if source:
        spec = open_store(source).spec(fields)
        if kind not in (None, spec.model_type):
            raise InputError(
                f"model.type is {kind!r} but {source} is {spec.model_type!r}; remove it"
            )
        return spec, tokenizer or find_tokenizer(source)
    if kind is None:
        raise InputError(
            '[model] needs from = "FOLDER OR HUB NAME", or type = "llama" and its fields'
        )
    if tokenizer:
        fields.setdefault("vocab_size", tokenizer.vocab_size)
    if tokenizer and tokenizer.end_token is not None:
        fields.setdefault("eos_token_id", tokenizer.end_token)
    return find_model(kind, "model.type").parse(fields, "model"), tokenizer

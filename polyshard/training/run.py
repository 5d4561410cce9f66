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
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Frozen
from polyshard.core.registry import find_backend
from polyshard.core.shapes.backend import shape_mesh
from polyshard.data.samples import Dataset, read_data
from polyshard.models import Spec, find_model
from polyshard.models.build import build_empty
from polyshard.models.freezing import find_frozen
from polyshard.models.model import Model
from polyshard.training.config import ModelRequest, ParallelConfig, RunConfig, flatten
from polyshard.training.trainer import Trainer
from polyshard.weights.checkpoint import Checkpoint, checkpoints_in, manifest_digest, newest_intact
from polyshard.weights.hub import HubModel, Source, expand, pin
from polyshard.weights.stored import load_tokenizer, open_store, tokenizer_for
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
    commit: str | None = None  # of that model, if it is on the hub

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
        own, data = _own_checkpoint(config), config.data
        # A run keeps to the commit that it began from, wherever its branch has moved since.
        commit = own.manifest["training"].get("commit") if own else None
        if own and not _still_opens(config.model["from"], commit or config.model.get("revision")):
            spec, tokenizer = describe_model(config, own.source)
            weights, origin = None, own.manifest["training"]["identity"][f"model.{_ORIGIN}"]
        else:
            source = _source(config, commit)
            commit = source.commit if isinstance(source, HubModel) else None
            spec, tokenizer = describe_model(config, source)
            weights = Weights(open_store(source), spec) if source else None
            origin = weights and fingerprint(weights)
        frozen = find_frozen(spec, config.train.freeze)
        arranged(spec, shape_mesh(config.parallel.layout), config.parallel, frozen=frozen)
        dataset = read_data(data.path, data, spec, tokenizer)
        validation = read_data(data.validation, data, spec, tokenizer) if data.validation else None
        return cls(config, spec, tokenizer, weights, dataset, validation, origin, commit)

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
        elif source := _source(config, self.commit):
            Weights(open_store(source, mesh.world), self.spec).fill(trainer.masters.weights)
        else:
            for parameter in trainer.masters.weights:
                parameter.initialise(config.seed)
        trainer.masters.publish()
        return trainer


def _source(config: RunConfig, commit: str | None = None) -> Source | None:
    source, revision = config.model.get("from"), config.model.get("revision")
    if not isinstance(source, str | None):
        raise InputError(f"model.from is {source!r}; give a folder or a hub name, in quotes")
    if not source and revision is not None:
        raise InputError("model.revision has no effect; name a model on the hub as model.from")
    return pin(source, commit or revision) if source else None


def _own_checkpoint(config: RunConfig) -> Checkpoint | None:
    """The newest checkpoint of the run, if it began from the model that `config` names."""
    source, paths = config.model.get("from"), checkpoints_in(expand(config.out) / "checkpoints")
    if not isinstance(source, str) or not paths:
        return None
    own = newest_intact(paths)
    before = own.training["config"]["model"] if own.training else {}
    return own if {"revision": "main"} | before == {"revision": "main"} | config.model else None


def _still_opens(source: str, revision: str | None) -> bool:
    """False if the model has gone, or was a run itself and so may have moved on."""
    with suppress(InputError):
        store = open_store(pin(source, revision))
        return not isinstance(store, Checkpoint) and bool(store.spec())
    return False


def fingerprint(weights: Weights) -> str:
    if isinstance(store := weights.store, Checkpoint):
        return manifest_digest(store.manifest)[:16]
    digest = hashlib.sha256()
    for name in weights.names.values():
        corner = tuple(slice(0, min(4, size)) for size in store.headers[name].shape)
        digest.update(store.read(name, corner).astype(np.float32).tobytes())
    return digest.hexdigest()[:16]


def check_model(request: ModelRequest) -> Store:
    """That it can be loaded under the request's layout."""
    find_backend(request.backend).check_installed()
    store = open_store(pin(request.model, request.revision))
    build_empty(store.spec(), shape_mesh(request.layout))
    Weights(store, store.spec())
    return store


def arranged(
    spec: Spec, mesh: Mesh, parallel: ParallelConfig, seed: int = 0, frozen: Frozen | None = None
) -> Model:
    return build_empty(
        spec, mesh, seed, layers=parallel.layers, chunks=parallel.stages_a_rank, frozen=frozen
    )


def describe_model(
    config: RunConfig, source: Source | None = None
) -> tuple[Spec, Tokenizer | None]:
    """The model's spec and tokenizer. `source` stands in for `model.from`."""
    source, kind, name = source or _source(config), config.model.get("type"), config.data.tokenizer
    fields = {k: v for k, v in config.model.items() if k not in ("from", "revision", "type")}
    if source:
        spec = open_store(source).spec(fields)
        if kind not in (None, spec.model_type):
            raise InputError(
                f"model.type is {kind!r} but {source} is {spec.model_type!r}; remove it"
            )
        return spec, tokenizer_for(source, name)
    tokenizer = load_tokenizer(name) if name else None
    if kind is None:
        raise InputError(
            '[model] needs from = "FOLDER OR HUB NAME", or type = "llama" and its fields'
        )
    if tokenizer:
        fields.setdefault("vocab_size", tokenizer.vocab_size)
    if tokenizer and tokenizer.end_token is not None:
        fields.setdefault("eos_token_id", tokenizer.end_token)
    return find_model(kind, "model.type").parse(fields, "model"), tokenizer

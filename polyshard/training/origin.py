"""The model that a run began from: telling it from others, finding it again, and reading it."""

from __future__ import annotations

import hashlib
from contextlib import suppress

import numpy as np

from polyshard.core.errors import InputError
from polyshard.core.optim.master_weights import MasterWeights
from polyshard.models.model import Model
from polyshard.training.config import RunConfig
from polyshard.training.model_source import source_of
from polyshard.weights.checkpoint import Checkpoint, checkpoints_in, newest_intact
from polyshard.weights.hub import expand, pin
from polyshard.weights.stored import open_store
from polyshard.weights.tensors import Weights


def own_checkpoint(config: RunConfig) -> Checkpoint | None:
    """The newest checkpoint of the run, if it began from the model that `config` describes."""
    if not (paths := checkpoints_in(expand(config.out) / "checkpoints")):
        return None
    own = newest_intact(paths)
    before = own.training["config"]["model"] if own.training else None
    is_same = before and {"revision": "main"} | before == {"revision": "main"} | config.model
    return own if is_same else None


def still_opens(source: str, revision: str | None) -> bool:
    """False if the model has gone, or was a run itself and so may have moved on."""
    with suppress(InputError):
        store = open_store(pin(source, revision))
        return not isinstance(store, Checkpoint) and bool(store.spec())
    return False


def fingerprint(weights: Weights) -> str:
    if isinstance(weights.store, Checkpoint):
        return weights.store.digest
    digest = hashlib.sha256()
    for store, name in weights.places.values():
        corner = tuple(slice(0, min(4, size)) for size in store.headers[name].shape)
        digest.update(store.read(name, corner).astype(np.float32).tobytes())
    return digest.hexdigest()[:16]


def open_origin(
    config: RunConfig, model: Model, commit: str | None, expected: str | None = None
) -> Weights | None:
    """Every rank calls this. A resumed run gives the fingerprint that it has `expected`."""
    try:
        if not (source := source_of(config, commit)):
            return None
        weights = Weights(open_store(source, model.mesh.world), model.spec, adapter=model.adapter)
        if expected and fingerprint(weights) != expected:
            raise InputError(f"{source} has other weights now")
    except InputError as error:
        if not expected:
            raise
        raise InputError(
            "DPO needs the model that the run began from, as the reference for pairs that it has "
            f"not seen, and {error}; give that model as model.from, or undo the change to the data "
            "or the steps"
        ) from None
    return weights


def fill(masters: MasterWeights, weights: Weights | None, seed: int) -> None:
    """With stored weights, or else with a new model's."""
    if weights:
        weights.fill(masters.weights, seed)
    else:
        for parameter in masters.weights:
            parameter.initialise(seed)
    masters.publish()

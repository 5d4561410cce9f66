"""The stored model that a run starts from, resolved once and known by a digest of its weights."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from polyshard.core.errors import InputError
from polyshard.core.group import Group
from polyshard.core.nn.batch import Sample
from polyshard.core.parallel.agreement import check_same
from polyshard.training.config import RunConfig
from polyshard.training.history import History, other_out
from polyshard.training.model_source import open_source
from polyshard.training.reference import Reference
from polyshard.weights.bases import Address
from polyshard.weights.checkpoint import Checkpoint, find, step_path
from polyshard.weights.hub import HubModel, Source, expand
from polyshard.weights.stored import open_store
from polyshard.weights.tensors import Store, Weights

# Marks a digest that a release up to 0.2.0 stored. Unless the model was a checkpoint, that digest
# covers only a corner of each tensor.
_EARLIER = "earlier:"


@dataclass(frozen=True)
class Origin:
    address: Address
    history: History  # of the run that starts from this model
    store: Store | None = None  # a resumed run opens it only if it is named or needed
    is_proven: bool = True  # False if `store` is only known to match an earlier release's digest
    successor: Address | None = None  # what `model.from` is now, if its run has trained on

    @classmethod
    def of(cls, store: Store, history: History) -> Origin:
        return cls(Address.of(store, step_path(history.folder, 0)), history, store)

    @classmethod
    def recorded(cls, history: History) -> Origin | None:
        """The model that the run began from, not yet opened. None stands for random weights."""
        if "origin" in history.latest:
            stored = history.latest["origin"]
            return cls(Address(**stored), history) if stored else None
        if not (digest := history.state["identity"].get("model.from (its weights)")):
            return None
        name, commit = history.settings_at(0)["model"]["from"], history.state.get("commit")
        source = name if commit else str(expand(history.locate(name) or name).absolute())
        return cls(Address(source, None, commit, _EARLIER + digest), history)

    @classmethod
    def resolve(cls, config: RunConfig, history: History) -> Origin | None:
        """A new run takes what `model.from` is now. A run that has begun keeps to its own model."""
        is_named = "model.from" not in history.inherited
        is_recorded = history.checkpoint or "origin" in history.latest
        if not is_recorded or (is_named and not history.has_begun):
            store = open_source(config)
            return cls.of(store, history) if store else None
        origin, name = cls.recorded(history), config.model.get("from")
        if not (origin and name):
            if origin or name:
                began = origin.address.source if origin else "random weights"
                raise InputError(
                    f"{config.out} holds a different run, which began from {began}; go on with it "
                    f"as `polyshard train {config.out}`, or start anew with {other_out(config.out)}"
                )
            return None
        if is_named and (store := origin._named_again(config)):
            if origin._is(store):
                return origin._with(store)
            origin = origin._despite(config, store)
        if not history.checkpoint:
            return origin.opened("the run has no checkpoint, and so needs")
        with suppress(InputError):  # to keep a copy, for pairs that the run has not yet seen
            if config.train.has_pairs and not origin.address.commit:
                return origin.opened("")
        return origin

    def opened(
        self, who_needs: str, places: Sequence[Source] = (), fix: str = "model.from"
    ) -> Origin:
        """This origin with its store, which is looked for at `places` or else at its address."""
        if self.store:
            return self
        address = self.address
        try:
            near = step_path(self.history.folder, 0)
            return self._with(find(places or address.places(near), self._is, open_store))
        except InputError as error:
            raise InputError(
                f"{who_needs} the model that it began from, and "
                f"{places[0] if places else address.source} {error}; give that model as {fix}"
            ) from None

    def agreed(self, world: Group) -> Origin:
        """The origin that all ranks use, with a checkpoint's checksums verified. All call this."""
        origin, store = self, self.store
        if isinstance(store, Checkpoint) and not self.history.has_begun:
            origin = Origin.of(store.agreed(world), self.history)
            if origin.store is not store:
                store.release()
        fix = "give every host the same model"
        check_same([world], {"the digest of model.from": origin.address.digest}, fix)
        return origin

    def check_unchanged(self) -> None:
        """Refuse a folder whose weights were written to while the run was reading them."""
        store = self.store
        if not store or isinstance(store, Checkpoint) or isinstance(store.source, HubModel):
            return
        if expand(store.source).exists() and open_store(store.source).digest != store.digest:
            raise InputError(f"{store.source} changed while it was being read; start again")

    def check_reference(self, reference: Reference, pairs: Sequence[Sample]) -> None:
        """Settle any doubt that the digest leaves, by DPO's stored log-probabilities of `pairs`.

        Every rank calls this, while the reference's model holds this origin's weights.
        """
        if self.is_proven:
            return
        precisions = {
            reference.model.mesh.precision,
            self.history.settings_at(0)["train"]["precision"],
        }
        if not reference.is_of_model(pairs, tolerance=1e-4 if precisions == {"fp32"} else 3e-2):
            raise InputError(
                f"{self.address.source} has other weights than when {self.history.folder} began "
                "from it, and so would be another reference; put the old model back there"
            )

    def _with(self, store: Store) -> Origin:
        is_exact = isinstance(store, Checkpoint) or isinstance(store.source, HubModel)
        is_proven = is_exact or not self.address.digest.startswith(_EARLIER)
        return replace(Origin.of(store, self.history), is_proven=is_proven)

    def _is(self, store: Store) -> bool:
        digest, own = self.address.digest, self.history.checkpoint
        if not digest.startswith(_EARLIER) or isinstance(store, Checkpoint) or not own:
            return store.digest == digest.removeprefix(_EARLIER)
        try:
            weights = Weights(store, own.spec(), adapter=own.adapter)
        except InputError:  # its shapes differ
            return False
        base = own.manifest.get("base")  # of which the whole digest was stored
        if base and weights.base and weights.base.digest != base["digest"]:
            return False
        return _EARLIER + _hash_corners(weights) == digest

    def _named_again(self, config: RunConfig) -> Store | None:
        """What `model.from` is now. A name that the run has used before need not open any more."""
        given = {"revision": "main"} | config.model
        used = ({"revision": "main"} | x["settings"]["model"] for x in self.history.entries)
        if not any(all(x.get(key) == given[key] for key in ("from", "revision")) for x in used):
            return open_source(config)
        with suppress(InputError):
            # On the hub, the run keeps to its commit wherever the branch has moved since.
            if self.address.commit or expand(given["from"]).exists():
                store = open_source(config, self.address.commit)
                if store and Weights(store, store.spec()):
                    return store
        return None

    def _despite(self, config: RunConfig, named: Store) -> Origin:
        """This origin, if the run may go on from it though the command names another model.

        An adapter may, if the command names its base or the run that the base was taken from.
        Under DPO it may not do the latter, since `model.from` also names the reference.
        """
        own = self.history.checkpoint
        if own and (base := own.manifest.get("base")):
            if named.digest == base["digest"]:
                own.moved_base = named.source
                return self
            with suppress(InputError):
                if not config.train.has_pairs and _continues(named, own.base):
                    return replace(self, successor=Address.of(named, Path()))
        raise self.mismatch(config, Address.of(named, Path()))

    def mismatch(self, config: RunConfig, named: Address) -> InputError:
        return InputError(
            f"{config.out} holds a different run, which began from {_shown(self.address)}, and "
            f"model.from is now {_shown(named)}; start anew from that with "
            f"{other_out(config.out)}, or go on from the old model with "
            f"`polyshard train {config.out}`"
        )


def _continues(later: Store, earlier: Store | None) -> bool:
    """Whether both are checkpoints of one run, which has merely trained on between them."""
    if not (isinstance(later, Checkpoint) and isinstance(earlier, Checkpoint)):
        return False
    now, then = later.training, earlier.training
    if not (now and then) or now["step"] <= then["step"]:
        return False
    # An earlier release kept no history, and had its origin in the identity.
    if any(now["identity"].get(key, x) != x for key, x in then["identity"].items()):
        return False
    history = then.get("history", [])
    return bool(now.get("history", [])[: len(history)] == history)


def _shown(address: Address) -> str:
    if address.commit:
        return f"{address.source} at commit {address.commit}"
    return f"{address.source} (weights {address.digest.removeprefix(_EARLIER)})"


def _hash_corners(weights: Weights) -> str:
    digest = hashlib.sha256()
    for store, name in weights.places.values():
        corner = tuple(slice(0, min(4, size)) for size in store.headers[name].shape)
        digest.update(store.read(name, corner).astype(np.float32).tobytes())
    return digest.hexdigest()[:16]

"""Reading checkpoints, which belong to no framework and no layout. See docs/checkpoints.md."""

from __future__ import annotations

import hashlib
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.group import Group
from polyshard.core.nn.lora import Adapter
from polyshard.models import Spec, find_model
from polyshard.weights import memo
from polyshard.weights.hub import ADAPTER_CONFIG, HubModel, Source, expand, fetch, pin
from polyshard.weights.huggingface import HuggingFaceModel, holds_model
from polyshard.weights.tensors import Header, Store, read_slice

FORMAT, VERSION, MANIFEST = "polyshard-checkpoint", 2, "manifest.json"
# What a run writes into its folder.
RUN_ENTRIES = ["run.json", "metrics.jsonl", "checkpoints", "loss.png", "trace.json", "lock"]
RUN_ENTRIES += ["tensorboard", "wandb", "mlruns"]

logger = logging.getLogger("polyshard")


class Damaged(InputError):
    pass


class Checkpoint(Store):
    """Opening one checks all but the content of its tensors, which `verify` does."""

    source: Path

    def __init__(self, path: Path) -> None:
        self.source = path
        try:
            self.manifest = memo.unsealed(path / MANIFEST)
        except (OSError, ValueError):
            raise self._damaged(f"{MANIFEST} is missing or has changed") from None
        if (version := self.manifest["version"]) > VERSION:
            raise InputError(
                f"{path} has format version {version}, and this Polyshard reads up to {VERSION}; "
                "upgrade it"
            )
        for name, entry in self.manifest["files"].items():
            file = path / Path(name).name
            if not file.is_file() or file.stat().st_size != entry["bytes"]:
                raise self._damaged(f"{name} is missing or has the wrong size")
            if file.suffix != ".safetensors" and describe(file) != entry:
                raise self._damaged(f"{name} does not match its checksum")

    @property
    def training(self) -> dict[str, Any] | None:
        """What a run needs to go on, unless this holds weights only."""
        return self.manifest.get("training")

    @cached_property
    def adapter(self) -> Adapter | None:
        stored = self.manifest.get("adapter")
        return stored and Adapter(**stored | {"also_train": tuple(stored["also_train"])})

    @cached_property
    def base(self) -> Store | None:
        """It is looked for where it was, and where it would be if it had moved with this."""
        if not (stored := self.manifest.get("base")):
            return None
        name, commit, problem = stored["source"], stored["commit"], "is not there any more"
        places: Sequence[Source] = [HubModel(name, commit, commit)]
        if not commit:
            beside = os.path.normpath(self.source.resolve() / stored["relative"])
            places = [path for path in (Path(name), Path(beside)) if path.exists()]
        for place in places:
            try:
                if (base := open_base(place)).digest == stored["digest"]:
                    return base
                problem = "has other weights now"
            except InputError as error:
                problem = f"does not open ({error})"
        raise InputError(
            f"{self.source} holds an adapter, whose base {name} {problem}; put the model that it "
            "was trained on at that path, or a link to it"
        )

    @cached_property
    def digest(self) -> str:
        return memo.digest(self.manifest)[:16]

    def holds(self, name: str) -> bool:
        """Whether a tensor is this checkpoint's to give, and not its base's."""
        return name in self.headers or "base" not in self.manifest

    def kinds(self, name: str) -> list[str]:
        """What is stored of a tensor: its "weight", and any state of its optimizer."""
        if self.manifest["version"] == 1:  # everything trained, and with AdamW
            return ["weight", "mean", "square"] if self.training else ["weight"]
        return list(self.manifest["tensors"][name]["kinds"])

    def verify(self, world: Group, with_optimizer: bool) -> None:
        """Each rank hashes some of the files, and all learn the outcome."""
        files = self.manifest["files"]
        names = [name for name in files if with_optimizer or not name.startswith("optimizer")]
        mine = names[world.rank :: world.size]
        changed = [name for name in mine if describe(self.source / name) != files[name]]
        for names in filter(None, world.exchange(changed)):
            raise self._damaged(f"{names[0]} does not match its checksum")

    def fields(self) -> tuple[type[Spec], dict[str, Any]]:
        model = self.manifest["model"]
        return find_model(model["type"], str(self.source)), model["fields"]

    @cached_property
    def headers(self) -> dict[str, Header]:
        return {k: Header(tuple(v["shape"]), "F32") for k, v in self.manifest["tensors"].items()}

    def read(self, name: str, index: tuple[slice, ...], kind: str = "weight") -> Array:
        """From whichever stored blocks overlap `index`."""
        if kind not in self.kinds(name):
            raise InputError(
                f"{self.source} has no optimizer state {kind!r} for {name}; resume with the "
                "settings that it was saved with, or give it as model.from"
            )
        start, stop = np.array([(part.start, part.stop) for part in index]).T
        values, filled = np.empty(stop - start, np.float32), 0
        for shard, first, last in self.manifest["tensors"][name]["blocks"]:
            low, high = np.maximum(start, first), np.minimum(stop, last)
            if (low < high).all():
                file, key = self.source / file_name(kind, shard), block_name(kind, name, first)
                block = read_slice(file, key, _slices(low - first, high - first))
                values[_slices(low - start, high - start)] = block
                filled += block.size
        if filled != values.size:
            raise self._damaged(f"its blocks do not cover {name}")
        return values

    def _damaged(self, why: str) -> Damaged:
        return Damaged(f"the checkpoint {self.source} is damaged: {why}")


def step_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08}"


def checkpoints_in(folder: Path) -> list[Path]:
    """Those of a run, newest first; or the folder itself, if it is one."""
    if (folder / MANIFEST).exists():
        return [folder]
    found = (*folder.glob("checkpoints/step-*"), *folder.glob("step-*"))
    steps = {int(p.name[5:]): p for p in found if re.fullmatch(r"step-\d+", p.name)}
    lost_manifest = [folder] if any(folder.glob("weights-*.safetensors")) else []
    return [steps[step] for step in sorted(steps, reverse=True)] or lost_manifest


def newest_intact(
    paths: Sequence[Path], world: Group | None = None, with_optimizer: bool = False
) -> Checkpoint:
    """Without a `world`, only the quick checks are made. With one, every rank calls this."""
    if world is None:
        for path in paths[:-1]:
            with suppress(Damaged):
                return Checkpoint(path)
    else:
        # A run that is still going may save between two ranks' looks at its folder.
        paths = [paths[0].with_name(name) for name in world.exchange([p.name for p in paths])[0]]
    for path in paths if world else paths[-1:]:
        try:
            checkpoint = Checkpoint(path)
            if world:
                checkpoint.verify(world, with_optimizer)
            return checkpoint
        except Damaged as error:
            if path == paths[-1]:
                raise InputError(f"{error}, and there is no intact one; restore a copy") from None
            if world and world.rank == 0:
                logger.warning("%s; trying the one before it", error)
    raise ValueError("there are no checkpoints to choose from")


def open_checkpoint(source: Source, world: Group | None = None) -> Checkpoint | None:
    """The newest intact one at `source`, unless that is something else."""
    folder = expand(source)
    if not (paths := checkpoints_in(folder)) or (holds_model(folder) and paths == [folder]):
        return None
    if holds_model(folder) or (folder / ADAPTER_CONFIG).exists():
        raise InputError(
            f"{folder} holds both a model, in config.json and its safetensors, and a run, in "
            f"{paths[0]}; name that checkpoint, or move the run's files to a folder of their own"
        )
    return newest_intact(paths, world)


def open_base(source: Source) -> Store:
    base = open_checkpoint(source) or HuggingFaceModel(pin(source))
    is_peft = not holds_model(expand(source)) and fetch(base.source, ADAPTER_CONFIG, optional=True)
    if base.adapter or is_peft:
        raise InputError(f"{source} is an adapter itself; merge it with `polyshard export`")
    return base


def describe_base(base: Store, checkpoint: Path) -> dict[str, Any]:
    """What a manifest says of it."""
    if isinstance(base.source, HubModel):
        where = {"source": base.source.name, "relative": None, "commit": base.source.commit}
    else:
        path = expand(base.source).resolve()
        relative = os.path.relpath(path, checkpoint.resolve())
        where = {"source": str(path), "relative": relative, "commit": None}
    return where | {"digest": base.digest}


def file_name(kind: str, shard: int) -> str:
    return f"{'weights' if kind == 'weight' else 'optimizer'}-{shard:05}.safetensors"


def block_name(kind: str, name: str, start: Sequence[int]) -> str:
    return f"{kind}:{name}:{','.join(map(str, start))}"


def describe(path: Path) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    with suppress(OSError), path.open("rb") as file:  # what cannot be read matches no entry
        while chunk := file.read(1 << 20):
            digest.update(chunk)
            size += len(chunk)
    return {"bytes": size, "sha256": digest.hexdigest()}


def _slices(start: Array, stop: Array) -> tuple[slice, ...]:
    return tuple(map(slice, start.tolist(), stop.tolist()))

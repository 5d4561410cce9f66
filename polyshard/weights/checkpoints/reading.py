"""Reading checkpoints, which belong to no framework and no layout. See docs/checkpoints.md."""

from __future__ import annotations

import bisect
import fcntl
import hashlib
import itertools
import logging
import os
import re
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.group import Group
from polyshard.lora.factors import Adapter
from polyshard.models import Spec, find_model
from polyshard.storage import memo
from polyshard.storage.hub import ADAPTER_CONFIG, Source, expand, fetch, names_best, pin
from polyshard.weights.checkpoints.bases import BASES, Address
from polyshard.weights.huggingface.store import HuggingFaceModel, holds_model
from polyshard.weights.sources.original import Original
from polyshard.weights.sources.store import Store
from polyshard.weights.sources.tensor_files import Header

FORMAT, VERSION, MANIFEST = "polyshard-checkpoint", 2, "manifest.json"
# What a run writes into its folder.
RUN_ENTRIES = ["run.json", "metrics.jsonl", "checkpoints", "loss.png", "trace.json", "lock"]
RUN_ENTRIES += ["tensorboard", "wandb", "mlruns", "best", "rows", BASES]
_WEIGHTS_ONLY = "weights-only"  # an empty file, in a copy that leaves out the optimizer's state

logger = logging.getLogger("polyshard")


class Damaged(InputError):
    pass


class Checkpoint(Store):
    """Opening a checkpoint checks all but the content of its tensors, which `verify` does.

    Its run does not prune it until this object is released or freed.
    """

    source: Path
    is_immutable = True

    def __init__(self, path: Path) -> None:
        self.source, self._unlock = path, self._protect(path / MANIFEST)
        self.candidates = [path]  # those that its folder had when it was chosen, newest first
        self._is_verified = False
        try:
            self.manifest = memo.unsealed(path / MANIFEST)
        except (OSError, ValueError):
            raise self._damaged(f"{MANIFEST} is missing or has changed") from None
        if (version := self.manifest["version"]) > VERSION:
            raise InputError(
                f"{path} has format version {version}, and this Polyshard reads up to {VERSION}; "
                "upgrade it"
            )
        for name, entry in self._entries(not (path / _WEIGHTS_ONLY).exists()).items():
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
        if not (stored := self.manifest.get("base")):
            return None
        address = Address(**stored)
        places = [self.moved_base] if self.moved_base else address.places(self.source)
        try:
            return find(places, lambda x: address.accepts(x, self.source, open_base), open_base)
        except InputError as error:
            name = self.moved_base or address.source
            raise InputError(
                f"{self.source} holds an adapter, whose base {name} {error}; name the model that "
                f"it was trained on with --base, or put a link to that at {address.source}"
            ) from None

    @cached_property
    def original(self) -> Original | None:
        if self.base:
            return self.base.original
        return Original.of_checkpoint(self.source, self.manifest["files"], self.reader)

    @cached_property
    def digest(self) -> str:
        return memo.digest(self.manifest)[:16]

    def files(self) -> dict[str, Path | bytes]:
        names = MANIFEST, *self._entries(with_optimizer=False)
        return {_WEIGHTS_ONLY: b""} | {Path(x).name: self.source / Path(x).name for x in names}

    def release(self) -> None:
        super().release()
        self._unlock()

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
        if self._is_verified and not with_optimizer:
            return
        files = self._entries(with_optimizer)
        mine = list(files)[world.rank :: world.size]
        changed = [name for name in mine if describe(self.source / name) != files[name]]
        if changed := [name for names in world.exchange(changed) for name in names]:
            raise self._damaged(f"{changed[0]} does not match its checksum")
        self._is_verified = True

    def agreed(self, world: Group, with_optimizer: bool = False) -> Checkpoint:
        """The newest of rank 0's candidates that passes `verify`. Every rank calls this.

        The ranks may each have opened another checkpoint of a run that is still saving.
        """
        if self._is_verified and not with_optimizer:
            return self
        names = world.exchange([path.name for path in self.candidates])[0]
        return _first_intact([self.source.with_name(x) for x in names], world, with_optimizer)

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
        for shard, first, last in self._blocks_near(name, index[0]):
            low, high = np.maximum(start, first), np.minimum(stop, last)
            if (low < high).all():
                file, key = self.source / file_name(kind, shard), block_name(kind, name, first)
                block = self.reader.read(file, key, _slices(low - first, high - first))
                values[_slices(low - start, high - start)] = block
                filled += block.size
        if filled != values.size:
            raise self._damaged(f"its blocks do not cover {name}")
        return values

    def _blocks_near(self, name: str, rows: slice) -> list[Any]:
        """Return the blocks that may hold some of those rows, among a stack's thousands."""
        blocks, reach = self._sorted_blocks[name]
        stop = bisect.bisect_left(blocks, rows.stop, key=lambda block: block[1][0])
        return blocks[bisect.bisect_right(reach, rows.start) : stop]

    @cached_property
    def _sorted_blocks(self) -> dict[str, tuple[list[Any], list[int]]]:
        """Each tensor's blocks by their first row, and how far the blocks up to each one reach."""
        found = {}
        for name, tensor in self.manifest["tensors"].items():
            blocks = sorted(tensor["blocks"], key=lambda block: block[1][0])
            found[name] = blocks, list(itertools.accumulate((x[2][0] for x in blocks), max))
        return found

    def _entries(self, with_optimizer: bool) -> dict[str, Any]:
        files = self.manifest["files"].items()
        return {name: x for name, x in files if with_optimizer or not name.startswith("optimizer")}

    def _protect(self, manifest: Path) -> Callable[[], object]:
        """Take a shared lock, which `prune` respects. Returns the function that releases it."""
        try:
            descriptor = os.open(manifest, os.O_RDONLY)
        except OSError:
            return lambda: None
        with suppress(OSError):  # no run can be using a file system that has no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        return weakref.finalize(self, os.close, descriptor)

    def _damaged(self, why: str) -> Damaged:
        return Damaged(f"the checkpoint {self.source} is damaged: {why}")


def step_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08}"


def prune(path: Path) -> None:
    """Delete a checkpoint, unless something is reading it."""
    doomed = Path(f"{path}.partial")  # half gone under its own name, it would seem damaged
    with (path / MANIFEST).open("ab") as manifest:
        try:
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        path.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def checkpoints_in(folder: Path) -> list[Path]:
    """Those of a run, newest first; or the folder itself, if it is one."""
    if (folder / MANIFEST).exists():
        return [folder]
    found = (*folder.glob("checkpoints/step-*"), *folder.glob("step-*"))
    steps = {int(p.name[5:]): p for p in found if re.fullmatch(r"step-\d+", p.name)}
    lost_manifest = [folder] if any(folder.glob("weights-*.safetensors")) else []
    return [steps[step] for step in sorted(steps, reverse=True)] or lost_manifest


def newest_intact(folder: Path) -> Checkpoint | None:
    """The newest checkpoint in `folder` that passes the quick checks, or None if it has none."""
    while paths := checkpoints_in(_followed(folder)):
        try:
            found = _first_intact(paths)
        except InputError:
            if all(map(os.path.lexists, paths)):
                raise
            continue
        # If a newer one has gone, the run has pruned it after saving one that is newer still.
        if all(map(os.path.lexists, paths[: paths.index(found.source)])):
            found.candidates = paths
            return found
    return None


def _followed(folder: Path) -> Path:
    """The checkpoint that a link such as a run's `best` leads to, since the link may change."""
    if folder.is_symlink() and re.fullmatch(r"step-\d+", (target := folder.readlink()).name):
        return folder.parent / target
    return folder


def _first_intact(
    paths: Sequence[Path], world: Group | None = None, with_optimizer: bool = False
) -> Checkpoint:
    for path in paths:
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
    """The newest intact checkpoint at `source`, unless that is something else."""
    folder = expand(source)
    while names_best(folder) and not any(folder.glob("*")):
        if found := _recorded_best(folder.parent):
            return found.agreed(world) if world else found
    if not (paths := checkpoints_in(folder)) or (holds_model(folder) and paths == [folder]):
        return None
    if holds_model(folder) or (folder / ADAPTER_CONFIG).exists():
        raise InputError(
            f"{folder} holds both a model, in config.json and its safetensors, and a run, in "
            f"{paths[0]}; name that checkpoint, or move the run's files to a folder of their own"
        )
    found = newest_intact(folder)
    return found.agreed(world) if found and world else found


def _recorded_best(run: Path) -> Checkpoint | None:
    """The best checkpoint as the newest one records it. None if the run has just replaced it."""
    newest = newest_intact(run)
    if not (newest and (best := (newest.training or {}).get("best"))):
        raise InputError(
            f"{run} has recorded no best checkpoint; name the run itself, or train with "
            f"data.validation. If an earlier release validated it, run `polyshard train {run}` once"
        )
    found = newest_intact(path := step_path(run, best["step"]))
    if not found and checkpoints_in(run)[0] == newest.source:
        raise InputError(f"{path}, the best checkpoint, is not there any more; name another")
    return found


def find(
    places: Iterable[Source], is_wanted: Callable[[Store], bool], opener: Callable[[Source], Store]
) -> Store:
    """The wanted model among `places`, of which a run stands for each of its checkpoints.

    Otherwise it raises an error whose text is a predicate, such as "has other weights now".
    """
    problem = "is not there any more"
    for place in _each_checkpoint(places):
        try:
            if is_wanted(store := opener(place)):
                return store
            problem = "has other weights now"
        except InputError as error:
            problem = f"does not open ({error})"
    raise InputError(problem)


def _each_checkpoint(places: Iterable[Source]) -> Iterator[Source]:
    for place in places:
        paths: Sequence[Source] = checkpoints_in(expand(place))
        yield from paths or [place]


def open_base(source: Source) -> Store:
    base = open_checkpoint(source) or HuggingFaceModel(pin(source))
    is_peft = not holds_model(expand(source)) and fetch(base.source, ADAPTER_CONFIG, optional=True)
    if base.adapter or is_peft:
        raise InputError(f"{source} is an adapter itself; merge it with `polyshard export`")
    return base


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

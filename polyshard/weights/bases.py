"""The models that a run depends on: recording where they are, and keeping them in its folder."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from polyshard.console import log
from polyshard.core.errors import InputError
from polyshard.weights import durable
from polyshard.weights.hub import HubModel, Source, expand
from polyshard.weights.tensors import Store

BASES = "bases"  # a folder in a run or a saved model, whose entries are named by their digests
_ANNOUNCED = 1 << 28  # bytes. Copying a larger file takes long enough to be worth a line


@dataclass(frozen=True)
class Address:
    """Where a stored model was when a checkpoint was written, and the digest of all its weights."""

    source: str  # an absolute path, or a name on the hub
    relative: str | None  # the path from that checkpoint
    commit: str | None  # on the hub
    digest: str

    @classmethod
    def of(cls, store: Store, checkpoint: Path) -> Address:
        if isinstance(store.source, HubModel):
            return cls(store.source.name, None, store.source.commit, store.digest)
        path = expand(store.source).resolve()
        return cls(str(path), os.path.relpath(path, checkpoint.resolve()), None, store.digest)

    def places(self, checkpoint: Path) -> list[Source]:
        """The places that may hold the model now: its own, and any copy that has been kept."""
        if self.commit:
            return [HubModel(self.source, self.commit, self.commit)]
        here = checkpoint.resolve()
        paths = [Path(self.source), Path(os.path.normpath(here / (self.relative or self.source)))]
        keepers = here, here.parent.parent, checkpoint.absolute().parent.parent
        paths += [folder / BASES / self.digest for folder in keepers]
        return [path for path in dict.fromkeys(paths) if path.exists()]


def keep(store: Store, folder: Path, reopen: Callable[[Source], Store]) -> Store:
    """Give `folder` its own copy of a local model and of that model's base, and return the copy.

    A model on the hub is not copied, since its commit can be fetched again.
    """
    if store.base:
        keep(store.base, folder, reopen)
    if isinstance(store.source, HubModel):
        return store
    path = folder / BASES / store.digest
    if copy := _intact(path, store, reopen):
        return copy
    for leftover in (path, draft := path.with_suffix(".partial")):
        shutil.rmtree(leftover, ignore_errors=True)
    with durable.folder(path, draft):
        for name, content in store.files().items():
            _put(content, draft / name)
    if copy := _intact(path, store, reopen):
        return copy
    shutil.rmtree(path)
    raise InputError(f"{store.source} changed while it was being read; run the command again")


def remove_unused(folder: Path, digests: Collection[str]) -> None:
    """Remove the copies that an earlier start, with another model, has left in `folder`."""
    for path in folder.glob(f"{BASES}/*"):
        if re.fullmatch(r"[0-9a-f]{16}(\.partial)?", path.name) and path.name not in digests:
            shutil.rmtree(path)


def _intact(path: Path, store: Store, reopen: Callable[[Source], Store]) -> Store | None:
    try:
        return copy if path.exists() and (copy := reopen(path)).digest == store.digest else None
    except InputError:
        return None


def _put(content: Path | bytes, path: Path) -> None:
    """Weights are hard-linked where the file system allows it, and so take no room."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
        return
    if path.suffix == ".safetensors":  # other files get edited in place, which a link would share
        try:
            path.hardlink_to(content.resolve())
            return
        except OSError as error:
            if content.stat().st_size > _ANNOUNCED:
                log(f"copying {content}, which cannot be linked ({error.strerror})")
    shutil.copyfile(content, path)

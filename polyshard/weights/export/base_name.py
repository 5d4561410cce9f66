"""Naming an exported adapter's base so that another machine can find it."""

from __future__ import annotations

import getpass
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from polyshard.core.errors import InputError
from polyshard.storage.hub import HubModel, expand
from polyshard.weights.checkpoints.bases import is_kept
from polyshard.weights.checkpoints.reading import Checkpoint
from polyshard.weights.sources.store import Store

_IN_HUB_CACHE = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")


class BaseName(NamedTuple):
    """The name by which an exported adapter refers to its base."""

    name: str  # on the hub, or a path that begins with "./" or "../"
    revision: str | None = None
    place: str | None = None  # a local base's path, from the adapter's folder or from "~"


def name_base(base: Store, folder: Path) -> BaseName:
    """Name `base` for an adapter at `folder`, with no absolute path and without the user's name."""
    if isinstance(base.source, HubModel):
        return BaseName(base.source.name, base.source.commit)
    if isinstance(base, Checkpoint) or is_kept(base):
        if isinstance(base, Checkpoint):
            what = "a checkpoint, which PEFT cannot load"
            command = f"polyshard export {base.source} DIR --dtype fp32"
        else:  # an export would round a base in FP8, and so make another model of it
            what = "only in a run's folder now"
            command = f"cp -r {base.source} DIR"
        raise InputError(
            f"the adapter's base is {what}; first run `{command}`, and then add --base DIR to "
            "this command. Or leave out --adapter, to merge the two"
        )
    path = expand(base.source).resolve()
    folder = folder.resolve()
    here = Path.cwd()
    if cached := _IN_HUB_CACHE.fullmatch(path.as_posix()):
        return BaseName(cached[1].replace("--", "/"), cached[2])
    place = _relative(path, folder)
    if place is None:
        home = Path.home().resolve()
        from_home = _relative(path, home) if path.is_relative_to(home) else None
        beside = f"../{path.name}"
        return BaseName(beside, place=f"~{from_home[1:]}" if from_home else beside)
    # PEFT takes the name from the working directory, where the user is likely to load it.
    is_in_project = here.name and (path.is_relative_to(here) or folder.is_relative_to(here))
    from_here = _relative(path, here) if is_in_project else None
    return BaseName(from_here or place, place=place)


def _relative(path: Path, start: Path) -> str | None:
    """Return `path` relative to `start`, or None if a folder on the way has the user's name."""
    relative = Path(os.path.relpath(path, start))
    user = {Path.home().name}
    with suppress(KeyError, OSError):  # in a container, the user may have no name
        user.add(getpass.getuser())
    if user.intersection(relative.parent.parts):
        return None
    return relative.as_posix() if relative.parts[:1] == ("..",) else f"./{relative.as_posix()}"

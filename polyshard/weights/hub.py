"""Finding a model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from polyshard.core.errors import InputError

Source: TypeAlias = "str | os.PathLike[str]"


@dataclass(frozen=True)
class HubModel:
    """A source that is a repository on the hub, at one revision."""

    name: str
    revision: str  # as it was asked for
    commit: str | None = None  # what that was then, so that all its files are of one commit

    def __fspath__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name if self.revision == "main" else f"{self.name} at {self.revision!r}"


def pin(source: Source, revision: str | None = None) -> Source:
    """A name on the hub, with the commit that `revision` is now. A path has no revisions."""
    if not isinstance(revision, str | None) or revision == "":
        raise InputError(f"revision is {revision!r}; give a branch, a tag or a commit, in quotes")
    if isinstance(source, HubModel):
        return source
    if expand(source).exists():
        if revision not in (None, "main"):
            raise InputError(f"revision is {revision!r}, and {source} is on disk; leave it out")
        return source
    model = HubModel(os.fspath(source), revision or "main")
    config = fetch(model, "config.json", optional=True)
    return replace(model, commit=config.parent.name) if config else model  # in snapshots/COMMIT


def expand(path: Source) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, an unknown user is left for a plain error."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def fetch(source: Source, filename: str, *, optional: bool = False) -> Path | None:
    """The local path of one of the model's files, or None if it has no such file.

    Offline, an `optional` file that is not in the cache counts as absent.
    """
    folder = expand(source)
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if folder.exists():
        raise InputError(f"{source} is a file; give the folder that holds config.json")

    import huggingface_hub  # slow, and only needed here
    from huggingface_hub import errors

    revision = (source.commit or source.revision) if isinstance(source, HubModel) else None
    try:
        return Path(huggingface_hub.hf_hub_download(os.fspath(source), filename, revision=revision))
    except (
        errors.HFValidationError,
        errors.HfHubHTTPError,
        errors.EntryNotFoundError,
        OSError,
    ) as error:
        # A mirror answers a bare 404, which the client reports as a failure to connect.
        unanswered = isinstance(error, errors.LocalEntryNotFoundError)
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if isinstance(error, errors.EntryNotFoundError) and (
            optional or status == 404 or not unanswered
        ):
            return None
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"{source} is not a folder, and the Hugging Face hub did not give its {filename} "
            f"({reason}); give a folder with that file, or a name such as distilbert/distilgpt2"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}); repair or replace it") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object; repair or replace it")
    return content

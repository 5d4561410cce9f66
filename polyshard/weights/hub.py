"""Finding a model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, TypeAlias

from polyshard.core.errors import InputError

Source: TypeAlias = "str | os.PathLike[str]"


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

    try:
        return Path(huggingface_hub.hf_hub_download(os.fspath(source), filename))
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

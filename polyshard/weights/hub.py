"""Finding a model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from polyshard.core.errors import InputError


def fetch(source: str | os.PathLike[str], filename: str) -> Path | None:
    """The local path of one of the model's files, or None if it has no such file."""
    folder = Path(source).expanduser()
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
        unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not unreachable:
            return None
        if unreachable and huggingface_hub.try_to_load_from_cache(os.fspath(source), filename):
            return None  # offline, and the cache remembers that there is no such file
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

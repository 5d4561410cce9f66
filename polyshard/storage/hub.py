"""Finding a model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from polyshard.core.errors import InputError

Source: TypeAlias = "str | os.PathLike[str]"

ADAPTER_CONFIG = "adapter_config.json"

# Limits of a model's JSON files. The index of a model with 140,000 tensors has 14 MB.
LARGEST_JSON = 64 << 20  # bytes
DEEPEST = 100  # levels of nesting
_MOST_VALUES = 2_000_000
# Arguments of `from_pretrained` and of trainers, which have been saved among a model's settings.
_SECRET_KEY = r"(?i:\w{0,40}(?:(?:hf|hub|auth|access)_token|api_?key|password)|proxies|token)"
_HUB_TOKEN = re.compile(rb"hf_[A-Za-z0-9]{30,}")


class UnlistedError(InputError):
    """The hub did not say which files a repository has."""


@dataclass(frozen=True)
class HubModel:
    """A source that is a repository on the hub, at one revision."""

    name: str
    revision: str  # as it was asked for
    commit: str | None = None  # the revision's commit when pinned; all files come from it

    def __fspath__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name if self.revision == "main" else f"{self.name} at {self.revision!r}"


def pin(source: Source, revision: str | None = None) -> Source:
    """Resolve a name on the hub to the commit that `revision` is now. A path stays as it is."""
    if not isinstance(revision, str | None) or revision == "":
        raise InputError(f"revision is {revision!r}; give a branch, a tag or a commit, in quotes")
    if isinstance(source, HubModel):
        return source
    if is_on_disk(source):
        if revision not in (None, "main"):
            raise InputError(f"revision is {revision!r}, and {source} is on disk; leave it out")
        return source
    _check_not_in_run(expand(source))
    model = HubModel(os.fspath(source), revision or "main")
    config = fetch(model, "config.json", optional=True)
    config = config or fetch(model, ADAPTER_CONFIG, optional=True)
    return replace(model, commit=config.parent.name) if config else model  # in snapshots/COMMIT


def is_on_disk(source: Source) -> bool:
    return expand(source).exists() or names_best(expand(source))


def names_best(path: Path) -> bool:
    """Return whether `path` is a run's `best`, which counts even where no link could be made."""
    return path.name == "best" and (path.parent / "run.json").is_file()


def _check_not_in_run(missing: Path) -> None:
    """Refuse a missing checkpoint of a run, which is not a name to ask the hub for."""
    if (missing.parent.parent / "run.json").is_file() and missing.parent.name == "checkpoints":
        run = missing.parent.parent
        raise InputError(f"{run} has no {missing.name}; name {run} itself, for its newest one")


def expand(path: Source) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, leave an unknown user for a plain error later."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def fetch(source: Source, filename: str, *, optional: bool = False) -> Path | None:
    """Return the local path of one of the model's files, or None if it has no such file.

    Only the hub's "not found" means that a file is absent. With HF_HUB_OFFLINE set, so does an
    `optional` file that is not in the cache.
    """
    folder = expand(source)
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if folder.exists():
        raise InputError(f"{source} is a file; give the folder that holds config.json")

    import huggingface_hub as hub  # slow, and only needed here
    from huggingface_hub import errors

    name = os.fspath(source)
    model = source if isinstance(source, HubModel) else None
    revision = (model.commit or model.revision) if model else None
    try:
        if model and model.commit:  # what a commit lacks, it lacks for ever
            cached = hub.try_to_load_from_cache(name, filename, revision=revision)
            if cached is hub._CACHED_NO_EXIST:
                return None
        return Path(hub.hf_hub_download(name, filename, revision=revision))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        is_answer = not isinstance(error, errors.LocalEntryNotFoundError) or _status(error) == 404
        is_offline = optional and hub.constants.HF_HUB_OFFLINE
        if isinstance(error, errors.EntryNotFoundError) and (is_answer or is_offline):
            return None
        reason, fix = explain(
            error, "give a folder with that file, or a name such as distilbert/distilgpt2"
        )
        raise InputError(
            f"{source} is not a folder, and the Hugging Face hub did not give its {filename} "
            f"({reason}); {fix}"
        ) from None


def explain(error: Exception, if_unknown: str) -> tuple[str, str]:
    """Return why a request to the hub failed, and the fix: `if_unknown` for a wrong name."""
    from huggingface_hub import errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    reason = (str(cause or error).strip() or type(cause or error).__name__).splitlines()[0]
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated", f"accept its terms on its page, then {log_in}"
    if _status(error) in (401, 403):
        return reason, f"{if_unknown}; if it is private, {log_in}"
    if _status(error) == 404 or isinstance(error, errors.HFValidationError):
        return reason, if_unknown
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "it is not in the cache", f"unset HF_HUB_OFFLINE, or {if_unknown}"
    if isinstance(error, OSError) and error.errno and not cause:
        return reason, "set HF_HOME to a writable folder with room"
    fix = "try again, or set HF_HUB_OFFLINE=1 to use what has been downloaded"
    return f"the hub or the connection failed: {reason}", fix


def _status(error: Exception) -> int | None:
    """Return the HTTP status of an error or of its cause.

    The client reports some answers, such as a mirror's bare 404, as a failure to connect.
    """
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return getattr(response, "status_code", None)


def list_files(source: Source) -> dict[str, int]:
    """Return the size of each file at the top of a model's folder, or 0 if a mirror omits it."""
    if not isinstance(source, HubModel):
        return _sizes_in(expand(source))
    import huggingface_hub as hub

    try:  # unlike `list_repo_tree`, this takes a time-out and does not retry
        info = hub.model_info(
            source.name,
            revision=source.commit or source.revision,
            files_metadata=True,
            timeout=hub.constants.HF_HUB_ETAG_TIMEOUT,
        )
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise UnlistedError(
            f"the hub did not list the files of {source} ({explain(error, '')[0]}), so its licence "
            "and other side files may be missing; try again, or set HF_HUB_OFFLINE=1 to use what "
            "has been downloaded"
        ) from None
    return {x.rfilename: x.size or 0 for x in info.siblings or () if "/" not in x.rfilename}


def is_hub_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _sizes_in(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a file, or refuse it if it has more than `limit` bytes."""
    try:
        size = path.stat().st_size
        if size > limit:
            raise InputError(
                f"{path} has {size:,} bytes, and the limit is {limit:,}; repair or replace it"
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); make it readable") from None


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in one of a model's JSON files, without any access token."""
    text = read_bytes(path, LARGEST_JSON)
    too_deep = InputError(f"{path} nests deeper than the limit of {DEEPEST}; repair or replace it")
    if text.count(b",") > _MOST_VALUES:  # each takes some 100 bytes once it is parsed
        raise InputError(f"{path} has over {_MOST_VALUES:,} values; repair or replace it")
    try:
        content = json.loads(_HUB_TOKEN.sub(b"", text))
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{path} cannot be read as JSON ({error}); repair or replace it") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object; repair or replace it")
    if _depth(content) > DEEPEST:
        raise too_deep
    return dict(_drop_secret_keys(content, is_top=True))


def without_secrets(text: bytes) -> bytes:
    """Remove the hub's access tokens and, in JSON, secret keys. A file with none is unchanged."""
    text = _HUB_TOKEN.sub(b"", text)
    if text.count(b",") <= _MOST_VALUES:
        with suppress(ValueError, RecursionError):  # it need not be JSON
            content = json.loads(text)
            kept = _drop_secret_keys(content, is_top=True)
            if kept != content:
                return json.dumps(kept, indent=2).encode()
    return text


def _drop_secret_keys(value: Any, *, is_top: bool = False) -> Any:
    """Return a JSON value without its secrets. Below the top, a "token" may be a vocabulary's."""
    if isinstance(value, list):
        return [_drop_secret_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _drop_secret_keys(item)
        for key, item in value.items()
        if not (_is_secret(key, item) and (is_top or key != "token"))
    }


def _is_secret(key: str, value: object) -> bool:
    return isinstance(value, str | dict) and bool(re.fullmatch(_SECRET_KEY, key))


def _depth(content: object) -> int:
    level, depth = [content], 0
    while level := [value for value in level if isinstance(value, dict | list)]:
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth

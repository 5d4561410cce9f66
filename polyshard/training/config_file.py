"""Reading a run's settings from a TOML file, a dict or a run folder, and from overrides."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polyshard.core.errors import InputError
from polyshard.data.config import NO_PATH
from polyshard.data.formats.text import open_file
from polyshard.training.config import PATHS, RunConfig
from polyshard.training.history import History
from polyshard.training.origin import Origin
from polyshard.training.other_models import like_run

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LONGEST = 1 << 20  # characters
# Names, even where they read as a number: out=2024, or a commit such as 12e4567.
_NAMES = "out", "model.revision", *PATHS


def read_config(
    source: Path | Mapping[str, Any] | None, overrides: Sequence[str] = (), needs_data: bool = True
) -> RunConfig:
    """Read the config of a new run, whatever its `out` holds. The arguments are `read_values`'s."""
    values = read_values(source, overrides)
    if isinstance(source, Path) and source.is_dir():
        values = _like_run(History.read(source), values)
    if not needs_data and isinstance(data := values.setdefault("data", {}), dict):
        data.setdefault("path", NO_PATH)
    return parse_values(values)


def read_values(
    source: Path | Mapping[str, Any] | None, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the settings that a command gives, with `out` among them, and not yet validated.

    `source` is a TOML file, its content, or a run folder. `overrides` are `section.key=value`,
    where the value is TOML or else a bare string.
    """
    if not isinstance(source, Path):
        values = _overridden(as_toml(source or {}), overrides)
        return values if "out" in values else {"out": _default_out(values)} | values
    if not source.is_dir():
        return _overridden({"out": f"runs/{source.stem}"} | _read_toml(source), overrides)
    if not (history := History.read(source)).entries:
        raise InputError(
            f"{source} is a folder that holds no run; name a config file or a run's out, or to "
            f"start from a model, set model.from={source}"
        )
    values = _overridden({"out": str(source)}, overrides)
    is_new_run = os.path.realpath(str(values["out"])) != os.path.realpath(source)
    return _like_run(history, values) if is_new_run else values


def _like_run(history: History, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a new run like the stored one, down to the weights of its models."""
    values, inherited = history.fill_in(given)
    if "model.from" in inherited and (origin := Origin.recorded(history)):
        if not (commit := origin.address.commit):
            origin = origin.opened(f"a run like {history.folder} needs")
            values["model"]["from"] = str(origin.store and origin.store.source)
        elif "revision" not in given.get("model", {}):
            values["model"]["revision"] = commit
    if isinstance(train := values.get("train"), dict):
        stored = {key: x for key, x in train.items() if f"train.{key}" in inherited}
        train |= history.without_code(like_run(history, stored))
    return values


def parse_values(values: Mapping[str, Any]) -> RunConfig:
    unknown = values.keys() - RunConfig.model_fields.keys()
    if not unknown and not {"model", "data"} <= values.keys():
        raise InputError(
            "a run needs a model and data; name a config file, or set them, as with "
            "model.from=HuggingFaceTB/SmolLM2-135M-Instruct data.path=example://chats.jsonl"
        )
    return RunConfig.parse(values)


def refuse_layout(overrides: Sequence[str], instead: str) -> None:
    for override in overrides:
        if override.strip().startswith("parallel"):
            raise InputError(f"{override} would have no effect; {instead}")


def _overridden(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        name, equals, text = override.partition("=")
        *sections, key = name.strip().split(".")
        if not equals or not key:
            raise InputError(f"{override!r} is not an override; write it like train.steps=10")
        table = values
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(f"{override!r}: {section} is a value, not a section; set it whole")
        table[key] = _value(name.strip(), text)
    return values


def _value(name: str, text: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
    return text if name in _NAMES and not isinstance(value, str | list) else value


def _default_out(values: Mapping[str, Any]) -> str:
    """Return a folder named after the model and the data, so that the same command resumes."""
    model, data = (x if isinstance(x := values.get(key), dict) else {} for key in ("model", "data"))
    first = paths[0] if isinstance(paths := data.get("path"), list) and paths else paths
    path = Path(first if isinstance(first, str) else "rows")
    kind = Path(str(model.get("from") or model.get("type"))).name
    name = f"{kind}-{path.name.partition('.')[0].strip('*') or path.parent.name}"
    return "runs/" + re.sub(r"[^\w.-]+", "-", name).strip("-")


def _read_toml(path: Path) -> dict[str, Any]:
    with open_file(path) as file:
        text = next(file.chunks(_LONGEST + 1), "")
    if len(text) > _LONGEST:
        raise InputError(f"{path} is longer than {_LONGEST:,} characters; give the run's config")
    try:
        return dict(tomllib.loads(text))
    except RecursionError:
        raise InputError(f"{path} nests too deeply; a config needs three levels") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def as_toml(value: Any) -> Any:
    """Return a copy of what a program has given, in the types that a file would have given."""
    try:
        if isinstance(value, Mapping):
            return {key: as_toml(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [as_toml(item) for item in value]
    except RecursionError:
        raise InputError("a row or a setting is nested too deeply; flatten it") from None
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value

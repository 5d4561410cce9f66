"""Applying a spec's defaults, fixed values and aliases to the keys of a config."""

from collections.abc import Mapping
from typing import Any

from polyshard.core.errors import InputError
from polyshard.settings import Settings


def with_defaults(kind: type[Settings], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values`, with the default of each field of `kind` that they leave out."""
    return {name: field.default for name, field in kind.model_fields.items()} | dict(values)


def without_fixed(values: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys of `fixed`, and refuse any value but the one that is implemented."""
    for key, only in fixed.items():
        if values.get(key) not in (only, None, {}):
            works = "leave it out" if only is None else f"only {only!r} is"
            raise InputError(f"{key} is {values[key]!r}, which is not supported; {works}")
    return {key: value for key, value in values.items() if key not in fixed}


def without_aliases(values: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Rename each alias to its field, and refuse two names of one field that disagree."""
    values = dict(values)
    for alias in sorted(aliases.keys() & values.keys()):
        field = aliases[alias]
        value = values.pop(alias)
        if values.setdefault(field, value) != value:
            raise InputError(f"{alias} and {field} are one setting, and differ; keep one")
    return values

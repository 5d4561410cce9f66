"""The base of model specs and run configs: frozen, strictly typed, and with no unknown keys."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from polyshard.core.errors import InputError, suggest

Probability = Annotated[float, Field(ge=0, lt=1)]
S = TypeVar("S", bound="Settings")


def _builtin(value: Any) -> Any:
    """Turn NumPy's numbers into Python's, which alone pass strict validation."""
    if isinstance(value, list):
        return [_builtin(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def byte_size(name: str, size: int | str) -> int:
    """Parse a number of bytes, which may be written as 80GiB or 500 MB."""
    if isinstance(size, int) and size > 0:
        return size
    with suppress(ValueError):
        if isinstance(size, str) and size.strip()[-1:].isalpha():
            spelled = size.strip().lower().removesuffix("b") + "b"
            if found := TypeAdapter(ByteSize).validate_python(spelled):
                return int(found)
    raise InputError(f"{name} is {size!r}; give a size with its unit, such as 2GB or 80GiB")


class Settings(BaseModel):
    """A validated table of keys."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    @classmethod
    def known_keys(cls, values: Mapping[str, Any]) -> Collection[str]:
        """Return the keys that `values` may have."""
        return cls.model_fields

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values`, with other accepted spellings turned into the fields' own."""
        return dict(values)

    @classmethod
    def completed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the normalised `values`, with the defaults that depend on others among them."""
        return dict(values)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        values = cls.completed(cls.normalise({key: _builtin(x) for key, x in values.items()}))
        known = cls.known_keys(values)
        for key in values:
            if key not in known:
                raise ValueError(f"unknown key {key!r}; {suggest(key, known)}")
        return values

    @classmethod
    def parse(cls: type[S], values: Mapping[str, Any], section: str = "") -> S:
        """Validate, and report the first mistake in one line."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(str(part) for part in (section, *first["loc"]) if part != "")
            if first["type"] == "value_error":
                message = f"{name}: {first['ctx']['error']}".removeprefix(": ")
            elif first["type"] == "missing":
                message = f"{name} is missing; add it"
            elif first["type"] in ("model_type", "dict_type"):
                message = f"{name} is {first['input']!r}; it should be a table of keys"
            else:
                rule = re.sub(r"^\w+ should", "should", first["msg"])
                message = f"{name} is {first['input']!r}; it {rule[0].lower()}{rule[1:]}"
            raise InputError(message) from None

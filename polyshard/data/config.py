"""The [data] section of a run config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, PositiveInt, model_validator

from polyshard.core.errors import InputError, suggest
from polyshard.data.columns import NAMES
from polyshard.settings import Settings

Paths: TypeAlias = Annotated[list[str], Field(min_length=1)]


class DataConfig(Settings):
    path: Paths
    validation: Paths | None = None
    tokenizer: str | None = None
    seq_len: PositiveInt | None = None
    pack: bool | None = None
    overlong: Literal["truncate", "drop", "error"] | None = None
    columns: dict[str, str | int] = Field({})

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        paths = {k: [v] for k in ("path", "validation") if isinstance(v := values.get(k), str)}
        if [""] in paths.values():
            raise InputError("a path is empty; name a file, a folder or a glob")
        return {**values, **paths}

    @model_validator(mode="after")
    def _known_columns(self) -> DataConfig:
        for name, theirs in self.columns.items():
            if name not in NAMES:
                raise InputError(f"unknown column {name!r}; {suggest(name, NAMES)}")
            if isinstance(theirs, int) and theirs < 1:
                raise InputError(f"columns.{name} is {theirs}; count the columns from 1")
        return self

"""The [data] section of a run config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from polyshard.core.errors import InputError, suggest
from polyshard.data.layouts import RENAMEABLE
from polyshard.settings import Settings

Paths: TypeAlias = Annotated[list[str], Field(min_length=1)]
NO_PATH = "unused"  # stands for the data where a command, such as `plan`, needs none


class DataConfig(Settings):
    path: Paths
    weights: list[PositiveFloat] | None = None
    validation: Paths | None = None
    validation_split: Annotated[float, Field(ge=0, lt=1)] | None = None
    tokenizer: str | None = None
    chat_template: Annotated[str, Field(min_length=1)] | None = None
    split_special_tokens: bool = False
    seq_len: PositiveInt | None = None
    pack: bool | None = None
    overlong: Literal["truncate", "drop", "error"] | None = None
    columns: dict[str, str | int] = Field({})
    allow_change: bool = False

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        keys = ("path", "validation")
        paths = {key: [values[key]] for key in keys if isinstance(values.get(key), str)}
        if [""] in paths.values():
            raise InputError("a path is empty; name a file, a folder or a glob")
        if values.get("path") == []:
            raise InputError("path is an empty list; give at least one file or row")
        if values.get("validation") == []:  # TOML has no null with which to turn it off
            return {**values, **paths, "validation": None}
        return {**values, **paths}

    @model_validator(mode="after")
    def _known_columns(self) -> DataConfig:
        for name, theirs in self.columns.items():
            if name not in RENAMEABLE:
                raise InputError(f"unknown column {name!r}; {suggest(name, RENAMEABLE)}")
            if isinstance(theirs, int) and theirs < 1:
                raise InputError(f"columns.{name} is {theirs}; count the columns from 1")
        return self

    @model_validator(mode="after")
    def _keys_agree(self) -> DataConfig:
        if self.validation and self.validation_split:
            raise InputError("validation and validation_split are both set; keep one")
        if self.weights is not None and len(self.weights) != len(self.path):
            raise InputError(
                f"weights has {len(self.weights)} number(s) for {len(self.path)} path(s); give "
                "one for each"
            )
        return self

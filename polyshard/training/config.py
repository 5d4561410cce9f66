"""The run config: a TOML file, and overrides from the command line."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from polyshard.core.errors import InputError
from polyshard.core.settings import Probability, Settings
from polyshard.training.text import read_lines

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class DataConfig(Settings):
    path: str
    tokenizer: str | None = None
    seq_len: PositiveInt | None = None


class ParallelConfig(Settings):
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    dp: PositiveInt = 1
    schedule: Literal["1f1b", "gpipe"] = "1f1b"
    layers: list[NonNegativeInt] | None = None
    sequence: Literal[False] = False
    zero: Literal[0] = 0

    @property
    def degrees(self) -> dict[str, int]:
        return {"tp": self.tp, "pp": self.pp, "dp": self.dp}


class TrainConfig(Settings):
    steps: PositiveInt = 100
    batch_size: PositiveInt = 32
    micro_batch_size: PositiveInt = 4
    lr: NonNegativeFloat = 3e-4
    lr_schedule: Literal["constant", "cosine", "linear", "wsd"] = "cosine"
    warmup_steps: NonNegativeInt = 0
    betas: list[Probability] = Field([0.9, 0.95], min_length=2, max_length=2)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: NonNegativeFloat = 1.0
    label_smoothing: Probability = 0.0
    precision: Literal["fp32"] = "fp32"
    dropout: Literal["portable", "native"] = "portable"
    recompute: Literal[False] = False
    compile: Literal[False] = False

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        for key in sorted(values.keys() & {"save_every", "stop_after"}):
            raise InputError(f"{key} is not supported, as no checkpoints are written; remove it")
        return dict(values)


class RunConfig(Settings):
    backend: str = "torch"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    attention: str = "auto"
    out: str = Field(min_length=1)
    seed: int = 0
    model: dict[str, Any]
    data: DataConfig
    parallel: ParallelConfig = ParallelConfig()
    train: TrainConfig = TrainConfig()

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        for name in ("data", "parallel", "train"):
            section: Any = cls.model_fields[name].annotation
            for key in sorted(values.keys() & section.model_fields.keys()):
                raise InputError(f"unknown key {key!r}; it belongs in [{name}], as {name}.{key}")
        return dict(values)

    @model_validator(mode="after")
    def _every_replica_has_a_sample(self) -> RunConfig:
        if self.train.batch_size < self.parallel.dp:
            raise InputError(
                f"train.batch_size is {self.train.batch_size}, which leaves some of the "
                f"{self.parallel.dp} replicas without a sample; use {self.parallel.dp} or more"
            )
        return self


def read_config(path: Path, overrides: Sequence[str] = ()) -> RunConfig:
    """`overrides` are `section.key=value`, where the value is TOML or else a bare string."""
    try:
        values = tomllib.loads("".join(read_lines(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    values.setdefault("out", f"runs/{path.stem}")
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
    return RunConfig.parse(values)


def _value(name: str, text: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    is_path = name in ("out", "data.path", "data.tokenizer", "model.from")  # out=2024 is a folder
    return text if is_path and not isinstance(value, str) else value

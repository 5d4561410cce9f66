"""The run config: a TOML file, and overrides from the command line."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from polyshard.core.base.devices import check_device
from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.core.optim import rates
from polyshard.core.optim.adamw import AdamW
from polyshard.core.parallel.layout import BATCH_AXES, Layout
from polyshard.core.parallel.mesh import Mesh, join
from polyshard.data.config import DataConfig
from polyshard.data.text import open_file
from polyshard.settings import Probability, Settings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


_LONGEST = 1 << 20  # characters
# Names, even where they read as a number: out=2024, or a commit such as 12e4567.
_NAMES = ("out", "data.path", "data.validation", "data.tokenizer", "model.from", "model.revision")

Precision: TypeAlias = Literal["fp32", "bf16", "fp16"]


class Degrees(Settings):
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    dp: PositiveInt = 1

    @property
    def layout(self) -> Layout:
        return Layout(**self.model_dump(include={field.name for field in fields(Layout)}))


class Engine(Settings):
    backend: str = "torch"
    device: str = "auto"
    attention: str = "auto"
    kernels: Literal["auto", "plain"] = "auto"

    @model_validator(mode="after")
    def _known_device(self) -> Engine:
        check_device(self.device)
        return self

    def join(
        self, layout: Layout, job: Job | None = None, settings: Mapping[str, Any] | None = None
    ) -> Mesh:
        return join(self.backend, layout, self.device, self.attention, job, settings, self.kernels)


class ModelRequest(Engine, Degrees):
    """What the commands that run a stored model have in common."""

    model: str
    as_json: bool
    precision: Precision = "fp32"
    revision: str = "main"


class ParallelConfig(Degrees):
    schedule: Literal["1f1b", "gpipe", "interleaved"] = "1f1b"
    chunks: Annotated[int, Field(ge=2)] | None = None
    layers: list[NonNegativeInt] | None = None
    sequence: bool = False
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    timeout: Annotated[float, Field(gt=0, le=10**6)] = 1800

    @model_validator(mode="after")
    def _chunks_are_interleaved(self) -> ParallelConfig:
        if self.chunks and self.schedule != "interleaved":
            raise InputError('chunks has no effect; set schedule to "interleaved", or leave it out')
        return self

    @property
    def stages_a_rank(self) -> int:
        return (self.chunks or 2) if self.schedule == "interleaved" and self.pp > 1 else 1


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
    precision: Precision = "fp32"
    dropout: Literal["portable", "native"] = "portable"
    recompute: bool | NonNegativeInt = False
    compile: bool = False
    freeze: list[str] = Field([])
    save_every: NonNegativeInt = 50
    keep: PositiveInt = 3
    stop_after: PositiveInt | None = None
    eval_every: PositiveInt | None = None
    tensorboard: bool = False

    @field_validator("recompute", mode="before")
    @classmethod
    def _all_or_some(cls, value: Any) -> Any:
        if not isinstance(value, int) or value < 0:
            raise InputError(f"is {value!r}; give true, or a number of layers a stage, such as 2")
        return value

    @field_validator("freeze", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def learning_rate(self, step: int) -> float:
        return rates.learning_rate(self.lr_schedule, self.lr, step, self.warmup_steps, self.steps)

    def make_optimizer(self) -> AdamW:
        return AdamW((self.betas[0], self.betas[1]), self.eps, self.weight_decay)


class RunConfig(Engine):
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
    def _sections_fit(self) -> RunConfig:
        if self.train.eval_every and not self.data.validation:
            raise InputError("train.eval_every has no effect; name a file as data.validation")
        replicas = math.prod(self.parallel.layout.degrees[axis] for axis in BATCH_AXES)
        if self.train.batch_size < replicas:
            raise InputError(
                f"train.batch_size is {self.train.batch_size}, which leaves some of the "
                f"{replicas} replicas without a sample; use {replicas} or more"
            )
        return self


def read_config(path: Path, overrides: Sequence[str] = (), needs_data: bool = True) -> RunConfig:
    """`overrides` are `section.key=value`, where the value is TOML or else a bare string."""
    with open_file(path) as file:
        text = next(file.chunks(_LONGEST + 1), "")
    if len(text) > _LONGEST:
        raise InputError(f"{path} is longer than {_LONGEST:,} characters; give the run's config")
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} nests too deeply; a config needs three levels") from None
    except ValueError as error:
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
    if not needs_data and isinstance(data := values.setdefault("data", {}), dict):
        data.setdefault("path", "unused")
    return RunConfig.parse(values)


def refuse_layout(overrides: Sequence[str], instead: str) -> None:
    for override in overrides:
        if override.strip().startswith("parallel"):
            raise InputError(f"{override} would have no effect; {instead}")


def _value(name: str, text: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
    return text if name in _NAMES and not isinstance(value, str | list) else value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat

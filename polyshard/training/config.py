"""The run config: a TOML file, and overrides from the command line."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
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
from polyshard.core.nn.dpo import DPO
from polyshard.core.nn.objectives import NextToken
from polyshard.core.optim import rates
from polyshard.core.optim.optimizer import Optimizer
from polyshard.core.parallel.layout import BATCH_AXES, Layout
from polyshard.core.parallel.mesh import Mesh, join
from polyshard.data.config import DataConfig
from polyshard.data.formats.text import open_file
from polyshard.models.adapters import LoraConfig
from polyshard.settings import Probability, Settings
from polyshard.training.choices import find_objective, find_optimizer

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


_LONGEST = 1 << 20  # characters
# Names, even where they read as a number: out=2024, or a commit such as 12e4567.
_NAMES = ["out", "model.from", "model.revision"]
_NAMES += ["data.path", "data.validation", "data.tokenizer", "data.chat_template"]
_ALTERNATIVES = ("steps", "epochs"), ("warmup_steps", "warmup_ratio")
_LEAST_EPS = 1.2e-38  # the smallest normal fp32 number

Precision: TypeAlias = Literal["auto", "fp32", "bf16", "fp16"]


class Degrees(Settings):
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    dp: PositiveInt = 1
    cp: PositiveInt = 1
    ep: PositiveInt = 1

    @model_validator(mode="after")
    def _degrees_fit(self) -> Degrees:
        Layout(dp=self.dp, cp=self.cp, ep=self.ep)
        return self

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
    precision: Precision = "auto"
    revision: str = "main"


class ParallelConfig(Degrees):
    schedule: Literal["1f1b", "gpipe", "interleaved", "zero-bubble"] = "1f1b"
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
    epochs: Annotated[float, Field(gt=0, le=10**9)] | None = None
    batch_size: PositiveInt = 32
    micro_batch_size: PositiveInt = 4
    objective: str = NextToken.name
    dpo_beta: PositiveFloat = DPO.beta
    balance_loss: NonNegativeFloat = 0.0
    balance_bias_rate: NonNegativeFloat = 0.0
    optimizer: str = "adamw"
    lr: NonNegativeFloat = 3e-4
    lr_schedule: Literal["constant", "cosine", "linear", "wsd"] = "cosine"
    min_lr: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    betas: list[Probability] = Field([0.9, 0.95], min_length=2, max_length=2)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: NonNegativeFloat = 1.0
    label_smoothing: Probability = 0.0
    precision: Precision = "auto"
    dropout: Literal["portable", "native"] = "portable"
    recompute: bool | NonNegativeInt = False
    compile: bool = False
    freeze: list[str] = Field([])
    save_every: NonNegativeInt = 50
    keep: PositiveInt = 3
    stop_after: PositiveInt | None = None
    eval_every: PositiveInt | None = None
    tensorboard: bool = False
    report_to: list[Literal["wandb", "mlflow"]] = Field([])
    profile: list[PositiveInt] = Field([], max_length=2)

    @field_validator("recompute", mode="before")
    @classmethod
    def _all_or_some(cls, value: Any) -> Any:
        if not isinstance(value, int) or value < 0:
            raise InputError(f"is {value!r}; give true, or a number of layers a stage, such as 2")
        return value

    @field_validator("freeze", "report_to", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _keys_agree(self) -> TrainConfig:
        for usual, other in _ALTERNATIVES:
            if usual in self.model_fields_set and getattr(self, other) is not None:
                raise InputError(f"{usual} and {other} are both set; keep one")
        if self.min_lr > self.lr:
            raise InputError(f"min_lr is {self.min_lr:g}, above lr; use {self.lr:g} or less")
        if self.min_lr and self.lr_schedule == "constant":
            raise InputError('min_lr has no effect on lr_schedule "constant"; leave it out')
        if self.eps < _LEAST_EPS:
            raise InputError(f"eps is {self.eps:g}, which is 0 in fp32; use one such as 1e-8")
        find_optimizer(self.optimizer)
        if self.has_pairs and self.label_smoothing:
            raise InputError(
                f"label_smoothing has no effect on objective {self.objective!r}; leave it out"
            )
        if not self.has_pairs and self.dpo_beta != DPO.beta:
            raise InputError('dpo_beta has no effect; set objective to "dpo", or leave it out')
        if self.profile != sorted(self.profile):
            raise InputError(f"profile is {self.profile}; give the first step, then the last")
        return self

    def for_samples(self, count: int) -> TrainConfig:
        """With `steps` and `warmup_steps` worked out, for a data set of `count` samples."""
        steps = _ceil(self.epochs * count / self.batch_size) if self.epochs else self.steps
        warmup = _ceil(self.warmup_ratio * steps) if self.warmup_ratio else self.warmup_steps
        if self.profile and self.profile[0] > steps:
            raise InputError(
                f"train.profile is {self.profile}, after the last step; use {steps} or less"
            )
        return self.model_copy(update={"steps": steps, "warmup_steps": warmup})

    def learning_rate(self, step: int) -> float:
        span = self.warmup_steps, self.steps
        return rates.learning_rate(self.lr_schedule, self.lr, step, *span, self.min_lr)

    @property
    def has_pairs(self) -> bool:
        """Whether each sample is a preference pair."""
        return issubclass(find_objective(self.objective), DPO)

    def make_objective(self) -> NextToken | DPO:
        return find_objective(self.objective).from_config(self)

    def make_optimizer(self) -> Optimizer:
        return find_optimizer(self.optimizer).from_config(self)


def _ceil(steps: float) -> int:
    return max(1, math.ceil(round(steps, 9)))  # 0.07 * 100 is a little over 7


class RunConfig(Engine):
    out: str = Field(min_length=1)
    seed: int = 0
    model: dict[str, Any]
    lora: LoraConfig | None = None
    data: DataConfig
    parallel: ParallelConfig = ParallelConfig()
    train: TrainConfig = TrainConfig()

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        sections: list[type[Settings]] = [DataConfig, ParallelConfig, TrainConfig, LoraConfig]
        for name, section in zip(("data", "parallel", "train", "lora"), sections, strict=True):
            for key in sorted(values.keys() & section.model_fields.keys()):
                raise InputError(f"unknown key {key!r}; it belongs in [{name}], as {name}.{key}")
        return dict(values)

    @model_validator(mode="after")
    def _sections_fit(self) -> RunConfig:
        if self.train.eval_every and not (self.data.validation or self.data.validation_split):
            raise InputError(
                "train.eval_every has no effect; set data.validation or data.validation_split"
            )
        replicas = math.prod(self.parallel.layout.degrees[axis] for axis in BATCH_AXES)
        if self.train.batch_size < replicas:
            raise InputError(
                f"train.batch_size is {self.train.batch_size}, which leaves some of the "
                f"{replicas} replicas without a sample; use {replicas} or more"
            )
        return self

    def with_default_precision(self, precision: str) -> RunConfig:
        """This config with `precision` in place of "auto". Any other precision stays."""
        if self.train.precision != "auto":
            return self
        train = self.train.model_copy(update={"precision": precision})
        return self.model_copy(update={"train": train})


def read_config(
    source: Path | Mapping[str, Any] | None, overrides: Sequence[str] = (), needs_data: bool = True
) -> RunConfig:
    """`source` is a TOML file, or its content.

    `overrides` are `section.key=value`, where the value is TOML or else a bare string.
    """
    if isinstance(source, Path):
        values: dict[str, Any] = {"out": f"runs/{source.stem}"} | _read_toml(source)
    else:
        values = _as_toml(source or {})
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
    if not isinstance(source, Path) and not {"model", "data"} <= values.keys():
        raise InputError(
            "a run needs a model and data; name a config file, or set them, as with "
            "model.from=HuggingFaceTB/SmolLM2-135M-Instruct data.path=example://chats.jsonl"
        )
    config = RunConfig.parse({"out": "runs"} | values)
    return config if "out" in values else config.model_copy(update={"out": _default_out(config)})


def _default_out(config: RunConfig) -> str:
    """Named after the model and the data, so that the same command resumes."""
    model, data = config.model.get("from") or config.model.get("type"), Path(config.data.path[0])
    name = f"{Path(str(model)).name}-{data.name.partition('.')[0].strip('*') or data.parent.name}"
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


def _as_toml(value: Any) -> Any:
    """A copy of what a program has given, in the types that a file would have given."""
    if isinstance(value, Mapping):
        return {key: _as_toml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_toml(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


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

"""The sections of a run's config, and their defaults."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from polyshard.console import show_logs
from polyshard.core.configurable import Configurable
from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.core.machine.devices import check_device
from polyshard.core.optim import rates
from polyshard.core.optim.optimizer import Optimizer
from polyshard.core.parallel.layout import BATCH_AXES, Layout
from polyshard.core.parallel.mesh import Mesh, join
from polyshard.data.config import DataConfig
from polyshard.lora.config import LoraConfig
from polyshard.objectives.built_in import OBJECTIVES, RECORDED_BY_EVERY_RUN
from polyshard.objectives.objective import Objective
from polyshard.settings import Probability, Settings
from polyshard.training.choices import OBJECTIVE, OPTIMIZER, ROLES, Choice, choose, identity_of
from polyshard.training.own_settings import OwnSettings, own_settings
from polyshard.training.trl_keys import refuse_trl_keys

# The keys that name files, whose places may differ between hosts and between commands.
PATHS = "model.from", "data.path", "data.validation", "data.tokenizer", "data.chat_template"
_ALTERNATIVES = ("steps", "epochs"), ("warmup_steps", "warmup_ratio")
_LEAST_EPS = 1.2e-38  # the smallest normal fp32 number

# An objective or an optimizer, which holds a `Choice` and is recorded as its name.
_Chosen: TypeAlias = Annotated[Any, PlainSerializer(str)]
Precision: TypeAlias = Literal["auto", "fp32", "bf16", "fp16"]


class Degrees(Settings):
    """The number of ranks along each axis of parallelism."""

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
    """The framework, device and kernels that a command computes with."""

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

    def show_logs(self, mesh: Mesh) -> None:
        """Have rank 0 print the log. One rank on a CPU has no choice of kernels worth reporting."""
        is_quiet = mesh.size == 1 and not mesh.backend.on_gpu and self.attention == "auto"
        if mesh.rank == 0:
            show_logs(logging.WARNING if is_quiet else logging.INFO)


class ModelRequest(Engine, Degrees):
    """The options that all commands which run a stored model have."""

    model: str
    precision: Precision = "auto"
    revision: str = "main"
    base: str | None = None


class ParallelConfig(Degrees):
    """The keys of [parallel]."""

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
    """The keys of [train]: these fields, and the settings of its objective and its optimizer."""

    model_config = ConfigDict(extra="allow")  # `known_keys` says which

    steps: PositiveInt = 100
    epochs: Annotated[float, Field(gt=0, le=10**9)] | None = None
    batch_size: PositiveInt = 32
    micro_batch_size: PositiveInt = 4
    objective: _Chosen = OBJECTIVE.default
    balance_loss: NonNegativeFloat = 0.0
    balance_bias_rate: NonNegativeFloat = 0.0
    optimizer: _Chosen = OPTIMIZER.default
    lr: NonNegativeFloat = 3e-4
    lr_schedule: Literal["constant", "cosine", "linear", "wsd"] = "cosine"
    min_lr: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    betas: list[Probability] = Field([0.9, 0.95], min_length=2, max_length=2)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: NonNegativeFloat = 1.0
    precision: Precision = "auto"
    dropout: Literal["portable", "native"] = "portable"
    recompute: bool | NonNegativeInt = False
    compile: bool = False
    freeze: list[str] = Field([])
    save_every: NonNegativeInt = 50
    keep: PositiveInt = 3
    keep_base: bool = True
    stop_after: PositiveInt | None = None
    eval_every: PositiveInt | None = None
    patience: NonNegativeInt = 0
    tensorboard: bool = False
    report_to: list[Literal["wandb", "mlflow"]] = Field([])
    profile: list[PositiveInt] = Field([], max_length=2)

    @classmethod
    def settings_declared_by(cls, kind: type[Configurable]) -> OwnSettings:
        return own_settings(kind, tuple(cls.model_fields))

    @classmethod
    def known_keys(cls, values: Mapping[str, Any]) -> Collection[str]:
        return {*cls.model_fields, *(key for own in cls._chosen(values) for key in own.defaults)}

    @classmethod
    def completed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Resolve the objective and the optimizer, and add the values of all their settings."""
        values = dict(values)
        for role in ROLES:
            values[role.key] = choose(role, values.get(role.key, role.default))
        of_objective, of_optimizer = cls._chosen(values)
        both = sorted(of_objective.defaults.keys() & of_optimizer.defaults.keys())
        if both:
            raise InputError(f"the objective and the optimizer both declare {both[0]}; rename one")
        for own in (of_objective, of_optimizer):
            parsed = own.parse(values)
            functions = {key: parsed[key] for key in own.function_keys(values)}
            values |= json.loads(json.dumps(parsed)) | functions  # as the run will record them
        known = cls.known_keys(values)
        for key, owners in cls.built_in_settings().items():
            if key not in values or key in known:
                continue
            if (key, values.pop(key)) not in list(RECORDED_BY_EVERY_RUN.items()):
                raise InputError(
                    f"{key} has no effect on objective {str(values['objective'])!r}; set objective "
                    f"to {' or '.join(map(json.dumps, owners))}, or leave it out"
                )
        return values

    @classmethod
    def built_in_settings(cls) -> dict[str, list[str]]:
        """Map each setting of a built-in objective to the names of those that have it."""
        owners: dict[str, list[str]] = {}
        for name, kind in OBJECTIVES.items():
            for key in cls.settings_declared_by(kind).defaults:
                owners.setdefault(key, []).append(name)
        return owners

    @classmethod
    def _chosen(cls, values: Mapping[str, Any]) -> list[OwnSettings]:
        choices = (choose(role, values.get(role.key, role.default)) for role in ROLES)
        return [cls.settings_declared_by(choice.kind) for choice in choices]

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
        self.make_objective().check()
        self.make_optimizer()
        if self.profile != sorted(self.profile):
            raise InputError(f"profile is {self.profile}; give the first step, then the last")
        return self

    def with_defaults(self, defaults: Mapping[str, Any]) -> TrainConfig:
        """Return this section with other `defaults` for the keys that have not been set."""
        given = {key: value for key, value in self if key in self.model_fields_set}
        if "steps" in given:
            given.setdefault("epochs", None)
        return TrainConfig.parse({**defaults, **given}, "train")

    def for_samples(self, count: int) -> TrainConfig:
        """Return this section with `steps` and `warmup_steps` worked out for `count` samples."""
        steps = self.steps
        if self.epochs:
            batches = _ceil(self.epochs * count / self.batch_size)
            steps = batches * self.make_objective().steps_per_batch
        warmup = _ceil(self.warmup_ratio * steps) if self.warmup_ratio else self.warmup_steps
        if self.profile and self.profile[0] > steps:
            raise InputError(
                f"train.profile is {self.profile}, after the last step; use {steps} or less"
            )
        validations = math.ceil(steps / (self.save_every or steps))
        if self.patience >= validations and not self.eval_every:
            raise InputError(
                f"train.patience is {self.patience}, and the {steps} step(s) have only "
                f"{validations} validation(s); set train.eval_every, say to {max(1, steps // 20)}"
            )
        return self.model_copy(update={"steps": steps, "warmup_steps": warmup})

    def learning_rate(self, step: int) -> float:
        span = self.warmup_steps, self.steps
        return rates.learning_rate(self.lr_schedule, self.lr, step, *span, self.min_lr)

    @property
    def identity(self) -> dict[str, Any]:
        """The keys that a resumed run may not change. Most are left out if at their defaults."""
        identity: dict[str, Any] = {"batch_size": self.batch_size}
        if self.freeze:
            identity["freeze"] = sorted(self.freeze)
        for role in ROLES:
            if getattr(self, role.key) != role.default:
                identity[role.key] = identity_of(role, getattr(self, role.key))
        values, defaults = dict(self), self.settings_declared_by(self.objective.kind).defaults
        for key in self.objective.kind.identity_keys:
            if values[key] != defaults[key]:
                identity[key] = values[key]
        return identity

    def defaults(self) -> dict[str, Any]:
        """Return the default of every key, under this section's objective and optimizer."""
        chosen = {role.key: getattr(self, role.key) for role in ROLES}
        defaults = {name: field.get_default() for name, field in TrainConfig.model_fields.items()}
        for own in self._chosen(chosen):
            defaults |= own.defaults
        return defaults

    def settings_of(self, kind: type[Configurable]) -> dict[str, Any]:
        """Return the values of the settings that a class declares, by their attributes."""
        own = self.settings_declared_by(kind)
        values = own.parse(dict(self))
        return {name: values[key] for name, key in own.keys.items()}

    def make_objective(self) -> Objective:
        objective: Objective = self._make(self.objective)
        return objective

    def make_optimizer(self) -> Optimizer:
        optimizer: Optimizer = self._make(self.optimizer)
        return optimizer

    def _make(self, choice: Choice) -> Any:
        """Call a class's `from_config`, and refuse a setting that this has ignored."""
        watched = _Watched(self)
        made = choice.kind.from_config(watched)
        changed = self.settings_declared_by(choice.kind).changed(dict(self))
        ignored = sorted(changed.keys() - watched._read - RECORDED_BY_EVERY_RUN.keys())
        if ignored and "settings_of" not in watched._read:
            raise InputError(
                f"{ignored[0]} has no effect, since {choice.kind.__name__}.from_config does not "
                "read it; have that call super().from_config(train), or leave the key out"
            )
        return made


class _Watched:
    """A [train] section that notes which of its attributes are read."""

    def __init__(self, train: TrainConfig) -> None:
        self._train = train
        self._read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as `copy` and `pickle` ask for, before `_train` is set
            raise AttributeError(name)
        self._read.add(name)
        return getattr(self._train, name)


def _ceil(steps: float) -> int:
    return max(1, math.ceil(round(steps, 9)))  # 0.07 * 100 is a little over 7


class RunConfig(Engine):
    """A whole run config: its top-level keys and its sections."""

    out: str = Field(min_length=1)
    seed: int = 0
    model: dict[str, Any]
    lora: LoraConfig | None = None
    data: DataConfig
    parallel: ParallelConfig = ParallelConfig()
    train: TrainConfig = TrainConfig()

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        sections: dict[str, type[Settings]] = {"data": DataConfig, "parallel": ParallelConfig}
        sections |= {"train": TrainConfig, "lora": LoraConfig}
        for name, section in sections.items():
            if key := min(values.keys() & section.model_fields.keys(), default=None):
                raise InputError(f"unknown key {key!r}; it belongs in [{name}], as {name}.{key}")
        known = {
            name: set(section.model_fields) for name, section in ({"": cls} | sections).items()
        }
        if isinstance(values.get("train"), Mapping):
            known["train"].update(TrainConfig.built_in_settings())
            with suppress(InputError):  # a bad objective or optimizer is reported with its section
                known["train"].update(TrainConfig.known_keys(values["train"]))
        refuse_trl_keys(values, known)
        return {**values, "lora": None} if values.get("lora") is False else dict(values)

    @model_validator(mode="after")
    def _sections_fit(self) -> RunConfig:
        idle = [key for key in ("eval_every", "patience") if getattr(self.train, key)]
        if idle and not (self.data.validation or self.data.validation_split):
            raise InputError(
                f"train.{idle[0]} has no effect; set data.validation or data.validation_split"
            )
        replicas = math.prod(self.parallel.layout.degrees[axis] for axis in BATCH_AXES)
        if self.train.batch_size < replicas:
            raise InputError(
                f"train.batch_size is {self.train.batch_size}, which leaves some of the "
                f"{replicas} replicas without a sample; use {replicas} or more"
            )
        return self

    def with_default_precision(self, precision: str) -> RunConfig:
        """Return this config with `precision` in place of "auto". Any other precision stays."""
        if self.train.precision != "auto":
            return self
        train = self.train.model_copy(update={"precision": precision})
        return self.model_copy(update={"train": train})


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested tables as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat

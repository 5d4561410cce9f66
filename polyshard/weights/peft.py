"""PEFT's folder for a LoRA adapter: adapter_config.json and adapter_model.safetensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.nn.lora import FACTORS, Adapter
from polyshard.models import Spec
from polyshard.models.adapters import ALL_LINEAR, Modules
from polyshard.settings import Probability, Settings
from polyshard.weights.checkpoint import open_base
from polyshard.weights.hub import ADAPTER_CONFIG, Source, expand, fetch, pin, read_json
from polyshard.weights.huggingface import HuggingFaceModel, holds_model
from polyshard.weights.tensors import GENERATION, Header, Store, read_headers, read_slice

WEIGHTS = "adapter_model.safetensors"

_PREFIX = "base_model.model."
_OF_EMBEDDING = ".lora_embedding_A", ".lora_embedding_B"  # its `FACTORS`
# These change nothing in a saved adapter.
_HARMLESS = {"auto_mapping", "peft_version", "inference_mode", "fan_in_fan_out", "megatron_core"}
_HARMLESS |= {"qalora_group_size", "eva_config", "runtime_config"}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"),
    "bias": ("none", None),
    "init_lora_weights": (
        True,
        False,
        None,
        "gaussian",
        "eva",
        "orthogonal",
    ),  # others alter the base
}
_MERGE = "merge it into its base with PEFT's merge_and_unload, and give the result"


class _Config(Settings):
    """The fields that are implemented, with PEFT's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: PositiveFloat = 8
    lora_dropout: Probability = 0.0
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = Field({})
    alpha_pattern: dict[str, PositiveFloat] = Field({})
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    modules_to_save: list[str] = Field([])
    ensure_weight_tying: bool = False

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        for key, value in values.items():
            is_unset = value is None or value is False  # as every variant is by default
            is_known = key in cls.model_fields or key in _HARMLESS
            if not (
                value in _ALLOWED[key]
                if key in _ALLOWED
                else is_known or is_unset or value in ({}, [])
            ):
                raise InputError(f"{key} is {value!r}, which is not supported; {_MERGE}")
        return {key: x for key, x in values.items() if key in cls.model_fields and x is not None}

    @model_validator(mode="after")
    def _expressions_compile(self) -> _Config:
        for key in (
            "target_modules",
            "exclude_modules",
            "layers_pattern",
            "rank_pattern",
            "alpha_pattern",
        ):
            value = getattr(self, key)
            is_literal = isinstance(value, list) and key != "layers_pattern"
            for pattern in () if is_literal else _listed(value):
                try:
                    re.compile(pattern)
                except re.error as error:
                    raise InputError(
                        f"{key} has {pattern!r}, which is no regular expression ({error}); fix it"
                    ) from None
        return self

    def targets(self, path: str) -> bool:
        """Whether PEFT adapts that module."""
        named, layers = self.target_modules, _listed(self.layers_to_transform)
        if _matches(self.exclude_modules, path) or not (
            named == ALL_LINEAR or _matches(named, path)
        ):
            return False
        if not layers or isinstance(named, str) or path in _listed(named):
            return True
        lists = _listed(self.layers_pattern) or [r"[^.]+\.[^.]+"]
        found = next(
            filter(None, (re.search(rf"(^|\.){x}\.(?P<n>\d+)\.", path) for x in lists)), None
        )
        return bool(found and int(found["n"]) in layers)


def _listed(value: Any) -> list[Any]:
    return [] if value in (None, "") else list(value) if isinstance(value, list | dict) else [value]


def _matches(names: list[str] | str | None, path: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, path))
    return any(f".{path}".endswith(f".{name}") for name in names or ())


def _for(path: str, patterns: Mapping[str, Any], default: Any) -> Any:
    return next((x for key, x in patterns.items() if re.match(rf"(.*\.)?({key})$", path)), default)


class PeftAdapter(Store):
    """Its tensors are given under the names that they have in a model with that adapter."""

    def __init__(self, source: Source, path: Path) -> None:
        self.source, values = source, read_json(path)
        try:
            self.config = _Config.parse(values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if (file := fetch(source, WEIGHTS)) is None:
            raise InputError(
                f"{source} has no {WEIGHTS}; pickled weights are never loaded, so save the adapter "
                "again with save_pretrained"
            )
        self.file, self._stored = file, read_headers(file)

    @cached_property
    def base(self) -> Store:
        folder, name = expand(self.source), self.config.base_model_name_or_path
        if holds_model(folder):
            return HuggingFaceModel(self.source)
        fix = (
            f"set base_model_name_or_path in its {ADAPTER_CONFIG} to the base's folder or hub name"
        )
        if not name:
            raise InputError(f"{self.source} does not name its base; {fix}")
        places = (place for place in (expand(name), folder / name) if place.exists())
        try:
            base = open_base(next(places, None) or pin(name, self.config.revision))
            base.fields()
        except InputError as error:
            raise InputError(
                f"the base of {self.source} does not open: {error}; or {fix}"
            ) from None
        return base

    def fields(self) -> tuple[type[Spec], dict[str, Any]]:
        spec, tables = self._modules.spec_with(self.adapter), self._tables
        rows = [x.shape[0] for name, x in self.headers.items() if name in tables and x.shape]
        rows += [
            self.headers[f"{path}{FACTORS[0]}"].shape[-1]
            for path in self._modules.embeddings
            if path in self.adapter.ranks
        ]
        fields = spec.model_dump() | {"vocab_size": max(rows, default=spec.vocab_size)}
        is_own = fetch(self.source, GENERATION, optional=True)
        if is_own and (ends := self.generation_config.get("eos_token_id")) is not None:
            fields["eos_token_id"] = ends
        return type(spec), fields

    @cached_property
    def headers(self) -> dict[str, Header]:
        return {name: self._stored[key] for name, key in self._keys.items()}

    def read(self, name: str, index: tuple[slice, ...]) -> Array:
        return read_slice(self.file, self._keys[name], index)

    @cached_property
    def adapter(self) -> Adapter:
        config, modules = self.config, self._modules
        targets = [
            name.removesuffix(FACTORS[0]) for name in self._keys if name.endswith(FACTORS[0])
        ]
        self._check_targets(targets)
        tables = {*modules.embeddings, *modules.heads} & {*targets, *self._whole}
        if config.ensure_weight_tying and modules.spec.tie_word_embeddings and tables:
            raise InputError(
                f"{self.source}: ensure_weight_tying is true, which is not supported; {_MERGE}"
            )
        ranks = {path: _for(path, config.rank_pattern, config.r) for path in targets}
        alphas = {
            path: float(_for(path, config.alpha_pattern, config.lora_alpha)) for path in targets
        }
        return Adapter(ranks, alphas, config.lora_dropout, config.use_rslora, self._whole)

    def _check_targets(self, stored: list[str]) -> None:
        config, modules = self.config, self._modules
        for path in sorted(set(stored) - set(modules.adaptable)):
            raise InputError(
                f"{self.source} adapts {path}, which cannot be done to its base "
                f"{self.base.source}; check base_model_name_or_path, or {_MERGE}"
            )
        if not stored:
            raise InputError(f"{self.file} has no lora_A tensor; save the adapter again")
        if config.target_modules is None:
            return
        named = modules.linear if config.target_modules == ALL_LINEAR else modules.adaptable
        wanted = {path for path in named if path not in self._whole and config.targets(path)}
        for path in sorted(set(stored) ^ wanted):
            raise InputError(
                f"{self.source}: {ADAPTER_CONFIG} and {WEIGHTS} disagree on whether {path} is "
                "adapted; use the config that these weights were saved with"
            )

    @cached_property
    def _modules(self) -> Modules:
        return Modules(self.base.spec())

    @cached_property
    def _tables(self) -> list[str]:
        return [f"{path}.weight" for path in (*self._modules.embeddings, *self._modules.heads)]

    @cached_property
    def _whole(self) -> tuple[str, ...]:
        modules = self._modules  # PEFT passes over a name that matches nothing
        names = [name for name in self.config.modules_to_save if modules.inside(name)]
        return modules.trained_whole(names, f"{self.source}: modules_to_save")

    @cached_property
    def _keys(self) -> dict[str, str]:
        """From our name for a tensor to the file's. It may also hold some of a resized base."""
        own, of_base = dict[str, str](), dict[str, str]()
        for key in self._stored:
            name = key.removeprefix(_PREFIX)
            for theirs, ours in zip(_OF_EMBEDDING, FACTORS, strict=True):
                name = name.replace(theirs, ours)
            name, wrapped = re.subn(r"\.(base_layer|original_module)\.", ".", name)
            name = name.replace(".modules_to_save.", ".")
            is_own = name.endswith(FACTORS) or name.rpartition(".")[0] in self._whole
            (own if is_own and not wrapped else of_base)[name] = key
        if self._modules.spec.tie_word_embeddings:  # there, either serves for both
            found = [of_base[name] for name in self._tables if name in of_base]
            of_base |= dict.fromkeys(self._tables, found[0]) if found else {}
        for path in self._whole:
            if not any(name.rpartition(".")[0] == path for name in own):
                raise InputError(
                    f"{self.source}: modules_to_save has {path}, which {WEIGHTS} lacks; use the "
                    "config that these weights were saved with"
                )
        return of_base | own


def peft_key(name: str, modules: Modules, adapter: Adapter) -> str:
    """PEFT's name for a tensor of a model with `adapter`."""
    for theirs, ours in zip(_OF_EMBEDDING, FACTORS, strict=True):
        if name.removesuffix(ours) in modules.embeddings:
            return _PREFIX + name.replace(ours, theirs)
    path, _, leaf = name.rpartition(".")
    return f"{_PREFIX}{path}.base_layer.{leaf}" if path in adapter.ranks else _PREFIX + name


def peft_config(
    adapter: Adapter, modules: Modules, base: str, revision: str | None
) -> dict[str, Any]:
    """The most common rank and alpha are the defaults, and the patterns list the others."""
    summary, spec = modules.summary(adapter), modules.spec
    r, alpha = (Counter(x.values()).most_common(1)[0][0] for x in (adapter.ranks, adapter.alphas))
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if spec.has_encoder else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "fan_in_fan_out": bool(modules.transposed & adapter.ranks.keys()),
        "r": r,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": adapter.dropout,
        "use_rslora": adapter.rslora,
        "rank_pattern": {path: x for path, x in adapter.ranks.items() if x != r},
        "alpha_pattern": {path: x for path, x in adapter.alphas.items() if x != alpha},
        "target_modules": summary["targets"],
        "modules_to_save": summary["also_train"] or None,
    }

"""Reading and writing PEFT's adapter_config.json."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from polyshard.core.errors import InputError
from polyshard.core.nn.lora import Adapter
from polyshard.core.paths import leaf, parent
from polyshard.models.adapters import ALL_LINEAR, Modules
from polyshard.settings import Probability, Settings

# These change nothing in a saved adapter.
_HARMLESS = {"auto_mapping", "peft_version", "inference_mode", "fan_in_fan_out", "megatron_core"}
_HARMLESS |= {"qalora_group_size", "eva_config", "runtime_config"}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"),
    "bias": ("none", None),
    # The other ways to begin alter the base.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
_EXPRESSIONS = ["target_modules", "exclude_modules", "layers_pattern"]
_EXPRESSIONS += ["rank_pattern", "alpha_pattern"]
_OF_EXPERTS = "gate_up_proj", "gate_proj", "up_proj", "down_proj"
MERGE = "merge it into its base with PEFT's merge_and_unload, and give the result"


class PeftConfig(Settings):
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
    target_parameters: list[str] = Field([])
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
                raise InputError(f"{key} is {value!r}, which is not supported; {MERGE}")
        return {key: x for key, x in values.items() if key in cls.model_fields and x is not None}

    @model_validator(mode="after")
    def _expressions_compile(self) -> PeftConfig:
        for key in _EXPRESSIONS:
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

    def rank(self, path: str) -> int:
        return int(_for(self._as_named(path), self.rank_pattern, self.r))

    def alpha(self, path: str) -> float:
        return float(_for(self._as_named(path), self.alpha_pattern, self.lora_alpha))

    def _as_named(self, path: str) -> str:
        return f"{path}.weight" if self.targets_parameter(f"{path}.weight") else path

    def targets_parameter(self, name: str) -> bool:
        return _matches(self.target_parameters, name)

    def targets(self, path: str) -> bool:
        """Whether PEFT adapts that module."""
        named, layers = self.target_modules, _listed(self.layers_to_transform)
        is_named = named == ALL_LINEAR or _matches(named, path)
        if not is_named or _matches(self.exclude_modules, path):
            return False
        if not layers or isinstance(named, str) or path in _listed(named):
            return True
        lists = _listed(self.layers_pattern) or [r"[^.]+\.[^.]+"]
        found = [m for x in lists if (m := re.search(rf"(^|\.){x}\.(?P<n>\d+)\.", path))]
        return bool(found and int(found[0]["n"]) in layers)


def _listed(value: Any) -> list[Any]:
    return [] if value in (None, "") else list(value) if isinstance(value, list | dict) else [value]


def _matches(names: list[str] | str | None, path: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, path))
    return any(f".{path}".endswith(f".{name}") for name in names or ())


def _for(path: str, patterns: Mapping[str, Any], default: Any) -> Any:
    return next((x for key, x in patterns.items() if re.match(rf"(.*\.)?({key})$", path)), default)


def as_peft_config(
    adapter: Adapter, modules: Modules, base: str, revision: str | None
) -> dict[str, Any]:
    """The most common rank and alpha are the defaults, and the patterns list the others."""
    spec = modules.spec
    r, alpha = (Counter(x.values()).most_common(1)[0][0] for x in (adapter.ranks, adapter.alphas))
    # In a mixture, PEFT takes a module that is named like an expert's matrix for one. Named by its
    # weight it is found, and gets the same keys.
    as_parameters = {
        path: path if path in modules.stacks else f"{path}.weight"
        for path in adapter.ranks
        if modules.stacks and (path in modules.routers or leaf(path) in _OF_EXPERTS)
    }
    named = {path: as_parameters.get(path, path) for path in adapter.ranks}
    outermost = {x for x in adapter.also_train if parent(x) not in adapter.also_train}
    whole = modules.short_names(outermost - modules.stacks.keys(), by_letters=True)
    whole += sorted({parent(x) for x in adapter.also_train if x in modules.stacks})
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if spec.has_encoder else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "fan_in_fan_out": bool(modules.transposed & adapter.ranks.keys()),
        "r": r,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0 if as_parameters else adapter.dropout,  # or PEFT would refuse it
        "use_rslora": adapter.rslora,
        "rank_pattern": {named[path]: x for path, x in adapter.ranks.items() if x != r},
        "alpha_pattern": {named[path]: x for path, x in adapter.alphas.items() if x != alpha},
        "target_modules": modules.short_names(adapter.ranks.keys() - as_parameters.keys()),
        "modules_to_save": whole or None,
    } | ({"target_parameters": list(as_parameters.values())} if as_parameters else {})

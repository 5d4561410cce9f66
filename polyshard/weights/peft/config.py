"""Reading PEFT's adapter_config.json."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from packaging.version import InvalidVersion, Version
from pydantic import Field, NonNegativeInt, PositiveFloat

from polyshard.core.errors import InputError
from polyshard.core.paths import suffixes
from polyshard.lora.config import Rank
from polyshard.lora.patterns import Matcher
from polyshard.lora.targets import ALL_LINEAR
from polyshard.settings import Probability, Settings
from polyshard.weights.sources.text_names import TextNames

MERGE = "merge it into its base with PEFT's merge_and_unload, and give the result"

# The three tables below have every key of this release's LoraConfig that is not a field here.
_NEWEST_KNOWN = Version("0.21.3")
# These change nothing in a saved adapter.
_HARMLESS = {"auto_mapping", "inference_mode", "fan_in_fan_out", "megatron_core", "runtime_config"}
_HARMLESS |= {"qalora_group_size", "eva_config", "corda_config", "lora_ga_config"}
# Each of these, if it is set, makes the adapter something other than LoRA.
_VARIANTS = {"use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"}
_VARIANTS |= {"alora_invocation_tokens", "arrow_config", "kasa_config", "loftq_config"}
_VARIANTS |= {"megatron_config", "monteclora_config", "velora_config"}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS"),
    "bias": ("none", None),
    # The other initialisations alter the base.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
# Training tools add notes of their own to the config, under keys that begin with these.
_TRAINER_PREFIXES = "_", "unsloth", "axolotl", "llamafactory", "swift", "trl"


class PeftConfig(Settings):
    """The fields of PEFT's LoraConfig that are implemented here, with PEFT's defaults."""

    peft_version: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Rank = 8
    lora_alpha: PositiveFloat = 8
    lora_dropout: Probability = 0.0
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = Field({})
    alpha_pattern: dict[str, PositiveFloat] = Field({})
    target_modules: list[str] | str | None = None
    target_parameters: list[str] = Field([])
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    modules_to_save: list[str] = Field([])
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = Field([])
    ensure_weight_tying: bool = False

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Refuse unsupported settings, and return the implemented ones.

        Unknown keys are ignored, as PEFT ignores them, unless a later release of PEFT wrote the
        config. Then they may select a new variant of LoRA.
        """
        version = _version(values.get("peft_version"))
        is_later = version is not None and version > _NEWEST_KNOWN
        known = {*cls.model_fields, *_HARMLESS, *_ALLOWED}
        for key, value in values.items():
            is_set = not (value is None or value is False or value in ({}, []))
            if (key in _ALLOWED and value not in _ALLOWED[key]) or (key in _VARIANTS and is_set):
                raise InputError(f"{key} is {value!r}, which is not supported; {MERGE}")
            if is_later and is_set and key not in known and not key.startswith(_TRAINER_PREFIXES):
                raise InputError(
                    f"{key} is {value!r}, which is not supported; {MERGE}. If it is only a note, "
                    f"and not a setting that PEFT {version} has added, remove it"
                )
        return {key: x for key, x in values.items() if key in cls.model_fields and x is not None}

    @property
    def version(self) -> Version | None:
        """The release of PEFT that wrote the config. Releases before 0.18 do not record it."""
        return _version(self.peft_version)


def _version(text: object) -> Version | None:
    try:  # a development version is followed by its commit
        return None if text is None else Version(str(text).partition("@")[0])
    except InvalidVersion:
        return None


class Rules:
    """PEFT's rules for which modules a config adapts, and with what rank and alpha.

    Its methods take our paths, and match them under the `names` that PEFT's model had.
    """

    def __init__(self, config: PeftConfig, names: TextNames) -> None:
        self.config = config
        self._theirs = names.theirs
        self._matcher = Matcher()
        self._parameters = set(config.target_parameters)
        self._named = set(_listed(config.target_modules))
        self._excluded = set(_listed(config.exclude_modules))
        self._layers = set(_listed(config.layers_to_transform))

    def ranks(self, names: Collection[str]) -> dict[str, int]:
        return self._by_pattern("rank_pattern", self.config.r, names)

    def alphas(self, names: Collection[str]) -> dict[str, float]:
        found = self._by_pattern("alpha_pattern", self.config.lora_alpha, names)
        return {name: float(alpha) for name, alpha in found.items()}

    def targets_parameter(self, name: str) -> bool:
        return not self._parameters.isdisjoint(suffixes(self._theirs(name)))

    def targets(self, path: str) -> bool:
        """Return whether `target_modules` and the keys that narrow it select that module."""
        named, path = self.config.target_modules, self._theirs(path)
        if named != ALL_LINEAR and not self._selects("target_modules", self._named, path):
            return False
        if self._selects("exclude_modules", self._excluded, path):
            return False
        if not self._layers or isinstance(named, str) or path in self._named:
            return True
        form = r"(?:|.*?\.)(?:{})\.(?P<layer>\d+)\..*"
        for pattern in _listed(self.config.layers_pattern) or [r"[^.]+\.[^.]+"]:
            if found := self._matcher.fullmatch("layers_pattern", pattern, path, form):
                return int(found["layer"]) in self._layers
        return False

    def _selects(self, key: str, names: set[str], path: str) -> bool:
        pattern = getattr(self.config, key)
        if isinstance(pattern, str):
            return bool(self._matcher.fullmatch(key, pattern, path))
        return not names.isdisjoint(suffixes(path))

    def _by_pattern(self, key: str, default: Any, names: Collection[str]) -> dict[str, Any]:
        """Give each name the value of the first pattern that matches its end."""
        patterns = list(getattr(self.config, key).items())
        if not patterns:
            return dict.fromkeys(names, default)
        ends: dict[str, list[str]] = {}
        for name in names:
            theirs = self._theirs(name)
            for end in (*suffixes(theirs), f"^{theirs}"):
                ends.setdefault(end, []).append(name)
        found: dict[str, Any] = {}
        for pattern, value in patterns:
            # Some tools write a pattern for every module, so a plain name is only looked up.
            matched = ends.get(re.sub(r"\\(?=\.)|\$$", "", pattern)) or [
                name
                for name in names
                if self._matcher.fullmatch(key, pattern, self._theirs(name), r"(.*\.)?({})")
            ]
            for name in matched:
                found.setdefault(name, value)
        return {name: found.get(name, default) for name in names}


def _listed(value: Any) -> list[Any]:
    if value in (None, ""):
        return []
    return value if isinstance(value, list) else [value]

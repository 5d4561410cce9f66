"""The [lora] section, and the adapter that it describes for a model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, field_validator

from polyshard.console import warn_once
from polyshard.core.errors import InputError
from polyshard.lora.adapter import Adapter
from polyshard.lora.targets import ALL_LINEAR, Modules
from polyshard.models.spec import Spec
from polyshard.settings import Probability, Settings

Rank = Annotated[int, Field(gt=0, le=16384)]

# Our key for each of PEFT's that differs.
_OUR_KEYS = {
    "target_modules": "targets",
    "modules_to_save": "also_train",
    "use_rslora": "rslora",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "quantise": "quantize",
    **dict.fromkeys(
        ["load_in_4bit", "bnb_4bit_quant_type", "quantization_config"],
        'quantize, and is set to "nf4"',
    ),
}


class LoraConfig(Settings):
    """The keys of [lora]."""

    r: Rank = 8
    alpha: PositiveFloat = 16
    dropout: Probability = 0.0
    targets: list[str] | str = ALL_LINEAR
    rslora: bool = False
    also_train: list[str] = Field([])
    quantize: Literal["none", "nf4"] = "none"

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        if key := min(values.keys() & _OUR_KEYS, default=None):
            raise InputError(f"unknown key {key!r}; here that is called {_OUR_KEYS[key]}")
        return dict(values)

    @field_validator("targets", "also_train", mode="before")
    @classmethod
    def _names(cls, value: Any, info: Any) -> Any:
        if isinstance(value, str):
            return value if info.field_name == "targets" else [value]
        is_collection = isinstance(value, list | tuple | set | frozenset)
        if not is_collection or not all(name and isinstance(name, str) for name in value):
            raise InputError(f'is {value!r}; give names of modules, such as ["q_proj", "lm_head"]')
        return sorted(value)

    @field_validator("quantize", mode="before")
    @classmethod
    def _none_by_name(cls, value: Any) -> Any:
        return "none" if value is None else value

    def resolve(self, spec: Spec, in_four_bits: Mapping[str, str] = {}) -> Adapter:
        """Return the new adapter that these keys describe for `spec`.

        `in_four_bits` has the format of each weight that the base's files hold in 4 bits.
        """
        modules = Modules(spec)
        named = modules.trained_whole(self.also_train, "lora.also_train")
        whole = tuple(dict.fromkeys([*named, *modules.task_head]))
        targets = modules.targeted(self.targets, whole, "lora.targets")
        if self.dropout and modules.stacks.keys() & targets:
            warn_once(
                "lora.dropout does not act on the routed experts' adapters; PEFT has none there"
            )
        ranks, alphas = dict.fromkeys(targets, self.r), dict.fromkeys(targets, float(self.alpha))
        quantised = modules.quantised(whole, in_four_bits) if self.quantize == "nf4" else ()
        return Adapter(ranks, alphas, self.dropout, self.rslora, whole, quantised)

    def continuing(
        self, stored: Adapter, spec: Spec, source: object, in_four_bits: Mapping[str, str] = {}
    ) -> Adapter:
        """Return `stored`, with which the given keys must agree, but for dropout and quantize."""
        given, modules = self.model_fields_set, Modules(spec)
        whole = modules.trained_whole(self.also_train, "lora.also_train")
        stored_whole = modules.whole_layers(stored)
        targets = modules.targeted(self.targets, stored_whole, "lora.targets")
        agrees = {
            "r": set(stored.ranks.values()) == {self.r},
            "alpha": set(stored.alphas.values()) == {self.alpha},
            "targets": set(targets) == set(stored.ranks),
            "rslora": self.rslora == stored.rslora,
            "also_train": {*whole, *modules.task_head} == {*stored_whole, *modules.task_head},
        }
        differing = [key for key in agrees if key in given and not agrees[key]]
        if differing:
            key = differing[0]
            raise InputError(
                f"lora.{key} is {getattr(self, key)!r}, and the adapter of {source} has "
                f"{modules.summary(stored)[key]!r}; leave it out to train that adapter on, or "
                "merge it with `polyshard export` and start a new one from the result"
            )
        if self.quantize == "nf4" and not stored.quantised:
            stored = replace(stored, quantised=modules.quantised(stored_whole, in_four_bits))
        elif self.quantize == "none" and "quantize" in given:
            stored = replace(stored, quantised=())
        return replace(stored, dropout=self.dropout) if "dropout" in given else stored

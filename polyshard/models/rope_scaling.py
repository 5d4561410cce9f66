"""The settings that stretch RoPE over a longer context: linear and llama3."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt, model_serializer, model_validator

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.settings import Settings

_NEEDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


class RopeScaling(Settings):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(values)
        older = values.pop("type", None)
        kind = values.setdefault("rope_type", older or "default")
        if older not in (None, kind):
            raise InputError(f"type is {older!r} and rope_type {kind!r}; keep one")
        if kind not in list(_NEEDS):
            raise InputError(
                f"rope_type {kind!r} is not supported; choose from {', '.join(_NEEDS)}"
            )
        if (share := values.pop("partial_rotary_factor", 1.0)) != 1.0:
            raise InputError(
                f"partial_rotary_factor is {share}, which is not supported; only 1.0 is"
            )
        return values

    @model_validator(mode="after")
    def _complete(self) -> RopeScaling:
        given, needed = self.model_fields_set - {"rope_type"}, _NEEDS[self.rope_type]
        if missing := needed - given:
            raise InputError(f"rope_type {self.rope_type!r} needs {', '.join(sorted(missing))}")
        if "factor" in given - needed and self.factor != 1:
            raise InputError(f"factor is {self.factor} with no effect; set rope_type to 'linear'")
        if self.high_freq_factor <= self.low_freq_factor:
            raise InputError("high_freq_factor must be larger than low_freq_factor, as in 4 and 1")
        return self

    @model_serializer
    def _in_use(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ["rope_type", *sorted(_NEEDS[self.rope_type])]}

    def stretch(self, frequencies: Array) -> Array:
        if self.rope_type != "llama3":
            return frequencies / self.factor
        # Features that turn often within the original context stay; slow ones are interpolated.
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        stretched: Array = frequencies * (kept + (1 - kept) / self.factor)
        return stretched


def unfold_rope_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn transformers 5's `rope_parameters` into the `rope_theta` and `rope_scaling` it joins."""
    values = dict(values)
    joined = values.pop("rope_parameters", None)
    if joined is not None and values.get("rope_scaling") not in (None, joined):
        raise InputError("rope_scaling and rope_parameters are both given and differ; keep one")
    scaling = values.get("rope_scaling") if joined is None else joined
    if isinstance(scaling, Mapping):
        scaling = dict(scaling)
        theta = scaling.pop("rope_theta", None)
        if theta is not None and values.setdefault("rope_theta", theta) != theta:
            raise InputError(f"rope_theta is both {values['rope_theta']} and {theta}; keep one")
    if scaling is not None:
        values["rope_scaling"] = scaling
    return values

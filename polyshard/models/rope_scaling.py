"""The settings that stretch RoPE over a longer context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_serializer,
    model_validator,
)

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.settings import Settings

ORIGINAL = "original_max_position_embeddings"
NEEDED_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", ORIGINAL},
    "yarn": {"factor", ORIGINAL},
    "longrope": {"factor", "short_factor", "long_factor", ORIGINAL},
    "proportional": {"factor", "partial_rotary_factor"},
}
OPTIONAL_KEYS = {
    "yarn": {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
    "longrope": {"attention_factor"},
}


class RopeScaling(Settings):
    """A config's `rope_scaling` table, and the frequencies and gain that follow from it."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = (
        "default"
    )
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt = 8192
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    mscale: NonNegativeFloat = 0.0
    mscale_all_dim: NonNegativeFloat = 0.0
    attention_factor: PositiveFloat | None = None
    short_factor: list[PositiveFloat] = Field([])
    long_factor: list[PositiveFloat] = Field([])
    partial_rotary_factor: float = Field(1.0, ge=0, le=1)  # the share of the pairs that turn

    def stretch(self, frequencies: Array) -> Array:
        """Return the scaled frequencies. Longrope has two rows, for short and long documents."""
        if self.rope_type == "longrope":
            return np.asarray(frequencies / np.array([self.short_factor, self.long_factor]))
        if self.rope_type in ("default", "linear", "proportional"):
            turning = int(self.partial_rotary_factor * len(frequencies))
            return np.where(np.arange(len(frequencies)) < turning, frequencies / self.factor, 0)
        # Features that turn often within the original context stay; slow ones are interpolated.
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        if self.rope_type == "llama3":
            kept: Array = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        else:
            kept = 1 - self._yarn_ramp(turns)
        stretched: Array = frequencies * (kept + (1 - kept) / self.factor)
        return stretched

    def _yarn_ramp(self, turns: Array) -> Array:
        """Return each feature's interpolated share: 0 at beta_fast turns, and 1 at beta_slow."""
        count = len(turns)
        decay = math.log(turns[0] / turns[-1]) / max(count - 1, 1) or 1  # from one to the next
        low, high = (math.log(turns[0] / beta) / decay for beta in (self.beta_fast, self.beta_slow))
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * count - 1)
        return np.clip((np.arange(count) - low) / (high - low or 0.001), 0, 1)

    @property
    def gain(self) -> float:
        """The factor that multiplies the cosines and sines."""
        log = max(math.log(self.factor), 0)
        if self.attention_factor or self.rope_type not in OPTIONAL_KEYS:
            return self.attention_factor or 1
        if self.rope_type == "longrope":
            return math.sqrt(1 + log / math.log(max(self.original_max_position_embeddings, 2)))
        if self.mscale and self.mscale_all_dim:
            return (1 + 0.1 * self.mscale * log) / (1 + 0.1 * self.mscale_all_dim * log)
        return 1 + 0.1 * log

    @property
    def switch(self) -> int | None:
        """The length beyond which a document has other frequencies, if there is one."""
        return self.original_max_position_embeddings if self.rope_type == "longrope" else None

    def reach(self, positions: int) -> int:
        """Return the length to which this scaling stretches a model with so many `positions`."""
        if self.rope_type == "default":
            return positions
        unscaled = self.original_max_position_embeddings
        if self.rope_type in ("linear", "proportional"):
            unscaled = positions
        return round(min(unscaled * self.factor, 2**31))

    def check_pairs(self, pairs: int) -> None:
        """Refuse longrope's factors unless each pair of rotated features has one."""
        if self.switch and not len(self.short_factor) == len(self.long_factor) == pairs:
            raise InputError(
                f"short_factor has {len(self.short_factor)} entries and long_factor "
                f"{len(self.long_factor)}; give each {pairs}, one for each pair of rotated features"
            )

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        # A null is a key left out, but transformers takes this one for false.
        off = {"truncate": False} if values.get("truncate", True) is None else {}
        values = {key: value for key, value in values.items() if value is not None} | off
        older = values.pop("type", None)
        kind = values.setdefault("rope_type", older or "default")
        if older not in (None, kind):
            raise InputError(f"type is {older!r} and rope_type {kind!r}; keep one")
        if kind not in list(NEEDED_KEYS):
            raise InputError(
                f"rope_type {kind!r} is not supported; choose from {', '.join(NEEDED_KEYS)}"
            )
        if kind == "proportional":
            return {"factor": 1.0, "partial_rotary_factor": 1.0} | values
        return values

    @classmethod
    def unused(cls, table: Mapping[str, Any]) -> list[str]:
        """Return the keys that the table's type does not read. Any type accepts llama3's."""
        table = cls.normalise(table)
        kind = table.pop("rope_type")
        return sorted(
            table.keys()
            - NEEDED_KEYS[kind]
            - OPTIONAL_KEYS.get(kind, set())
            - NEEDED_KEYS["llama3"]
        )

    @model_validator(mode="after")
    def _complete(self) -> RopeScaling:
        kind = self.rope_type
        given = self.model_fields_set - {"rope_type"}
        if missing := NEEDED_KEYS[kind] - given:
            raise InputError(f"rope_type {kind!r} needs {', '.join(sorted(missing))}")
        if "factor" in given - NEEDED_KEYS[kind] and self.factor != 1:
            raise InputError(f"factor is {self.factor} with no effect; set rope_type to 'linear'")
        unused = self.unused({key: getattr(self, key) for key in self.model_fields_set})
        if unused:
            raise InputError(f"{unused[0]} has no effect if rope_type is {kind!r}; leave it out")
        if self.high_freq_factor <= self.low_freq_factor:
            raise InputError("high_freq_factor must be larger than low_freq_factor, as in 4 and 1")
        return self

    @model_serializer
    def _in_use(self) -> dict[str, Any]:
        options = OPTIONAL_KEYS.get(self.rope_type, set()) & self.model_fields_set
        keys = NEEDED_KEYS[self.rope_type] | options
        if self.rope_type == "proportional" and self.factor == 1:
            keys.remove("factor")  # transformers reads it, but warns that it does not know it
        return {key: getattr(self, key) for key in ["rope_type", *sorted(keys)]}

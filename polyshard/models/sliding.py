"""The fields by which transformers says which of a decoder's layers have a sliding window."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import PositiveInt, model_validator

from polyshard.core.errors import InputError
from polyshard.models.decoder import DecoderSpec

# From a stored list with an entry for each layer to the fields that otherwise decide it.
_RULES = {
    "no_rope_layers": {"no_rope_layer_interval"},
    "layer_types": {"use_sliding_window", "max_window_layers", "sliding_window_pattern"}
    | {"no_rope_layer_interval", "no_rope_layers"},
}


class SlidingSpec(DecoderSpec):
    """A decoder in which `layer_types`, or else `slides`, says which layers have the window."""

    sliding_window: PositiveInt | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def slides(self, index: int) -> bool:
        return self.sliding_window is not None

    def window_of(self, index: int) -> int | None:
        types = self.layer_types
        slides = self.slides(index) if types is None else types[index] == "sliding_attention"
        if slides and self.sliding_window is None:
            raise InputError(f"layer {index} slides; set sliding_window to a number of tokens")
        return self.sliding_window if slides else None

    def huggingface_config(self) -> dict[str, Any]:
        config = super().huggingface_config()
        if self.layer_types is None:  # even a null makes transformers take mistral for ministral
            del config["layer_types"]
        return config

    @classmethod
    def overridden(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """A rule that the user changes replaces the stored list, which would win over it."""
        changed = {key for key, value in given.items() if stored.get(key) != value}
        kept = {key: value for key, value in stored.items() if not changed & _RULES.get(key, set())}
        return super().overridden(kept, given)

    @model_validator(mode="after")
    def _layers_fit(self) -> SlidingSpec:
        count = self.num_hidden_layers
        if self.layer_types is not None and len(self.layer_types) != count:
            raise InputError(
                f"layer_types has {len(self.layer_types)} entries; give {count}, one for each layer"
            )
        for index in range(count):  # each may refuse
            self.window_of(index)
            self.rope_of(index)
        return self

"""The fields by which transformers says which of a decoder's layers have a sliding window."""

from __future__ import annotations

from typing import Literal

from pydantic import PositiveInt, model_validator

from polyshard.core.errors import InputError
from polyshard.models.decoder import DecoderSpec


class SlidingSpec(DecoderSpec):
    """A decoder in which `layer_types`, or else `slides`, says which layers have the window."""

    sliding_window: PositiveInt | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def slides(self, index: int) -> bool:
        """Return whether a layer has the window, if there is no `layer_types` to say."""
        return self.sliding_window is not None

    def window_of(self, index: int) -> int | None:
        if self.layer_types is None:
            slides = self.slides(index)
        else:
            slides = self.layer_types[index] == "sliding_attention"
        if slides and self.sliding_window is None:
            raise InputError(f"layer {index} slides; set sliding_window to a number of tokens")
        return self.sliding_window if slides else None

    @model_validator(mode="after")
    def _layers_fit(self) -> SlidingSpec:
        self.check_layer_types(self.layer_types)
        for index in range(self.num_hidden_layers):  # called only for the errors that they raise
            self.window_of(index)
            self.rope_of(index)
        return self

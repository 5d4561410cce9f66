"""The field by which transformers says that RoPE turns only the first features of each head."""

from typing import Annotated, TypeAlias

from pydantic import Field

from polyshard.models.decoder import DecoderSpec

RotaryFactor: TypeAlias = Annotated[float, Field(gt=0, le=1)]


class PartialRopeSpec(DecoderSpec):
    """A decoder in which RoPE turns the share `partial_rotary_factor` of each head."""

    partial_rotary_factor: RotaryFactor = 1.0

    @property
    def rotary_width(self) -> int:
        return int(self.head_width * self.partial_rotary_factor)

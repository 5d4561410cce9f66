"""The result of calling a model, and the tensors that it reports as hidden states."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Exposed
from polyshard.core.pipeline.placement import Block


@dataclass(frozen=True)
class Output:
    """The result of a call. Logits of tokens are never held whole beside a loss.

    As in transformers, it can be indexed by a field's name, or among the fields that are set.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None  # [batch, length, outputs], zeros at padding; or [batch, outputs]
    hidden_states: tuple[Tensor, ...] | None = None
    decoder_hidden_states: tuple[Tensor, ...] | None = None
    encoder_last_hidden_state: Tensor | None = None
    encoder_hidden_states: tuple[Tensor, ...] | None = None

    def __getitem__(self, key: str | int | slice) -> Any:
        held = {name: x for name, x in vars(self).items() if x is not None}
        return held[key] if isinstance(key, str) else tuple(held.values())[key]

    def __contains__(self, name: str) -> bool:
        return vars(self).get(name) is not None


def hidden_states(blocks: Sequence[Block], stream: str) -> list[Exposed]:
    """Name the values of `stream` that transformers reports: each layer's input, then the last."""
    writers = [block for block in blocks if stream in block.outputs]
    inputs = [before for before, block in pairwise(writers) if block.is_layer]
    return [Exposed(block.path, stream) for block in (*inputs, *writers[-1:])]

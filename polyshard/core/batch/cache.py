"""The state that a model's layers keep between the steps of a generation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from polyshard.core.attention.call import Sequences
from polyshard.core.backend import Array
from polyshard.core.errors import InputError

State = TypeVar("State", covariant=True)


class Stateful(Protocol[State]):
    """A layer that keeps something while decoding, such as attention's keys and values."""

    @property
    def new_state(self) -> Callable[..., State]:
        """A method that takes a `Cache`, and returns the layer's empty state for its slots."""


class Cache:
    """A slot of up to `capacity` tokens for each sequence, and each layer's state for all slots.

    The cache does not look into a state. Each layer makes its own, and reads and writes it.
    """

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots, self.capacity = slots, capacity
        self.filled = [0] * slots  # the tokens that each slot has seen
        self.states: dict[Stateful[Any], Any] = {}

    def forget(self) -> None:
        """Empty every slot, and keep the states' memory."""
        self.filled = [0] * self.slots

    def advance(self, slots: Sequence[int], lengths: Sequence[int]) -> CachePass:
        """Begin a forward pass that adds `lengths[i]` tokens to `slots[i]`."""
        rows = []
        for slot, length in zip(slots, lengths, strict=True):
            rows.append(slot * self.capacity + self.filled[slot] + np.arange(length))
            self.filled[slot] += length
        keys = tuple(self.filled[slot] for slot in slots)
        sequences = Sequences(tuple(lengths), keys, slots=tuple(slots), capacity=self.capacity)
        indices = {"cache_rows": np.concatenate(rows), "last_rows": np.cumsum(lengths) - 1}
        return CachePass(self, tuple(slots), sequences, indices)


@dataclass(frozen=True)
class CachePass:
    """One forward pass's use of a cache."""

    cache: Cache
    slots: tuple[int, ...]  # of the batch's sequences, in their order
    sequences: Sequences
    # Each new token's row among all slots' tokens, and each sequence's last row in the batch.
    indices: dict[str, Array]

    def state_of(self, layer: Stateful[State], *details: Any) -> State:
        """Return the layer's state. At its first use, the layer makes it from `details`."""
        states = self.cache.states
        if layer not in states:
            if self.sequences.keys != self.sequences.queries:
                raise InputError(
                    f"a {type(layer).__name__} was put into the model during a generation, and has "
                    "not seen the earlier tokens; replace only its weights, or generate again"
                )
            states[layer] = layer.new_state(self.cache, *details)
        state: State = states[layer]
        return state

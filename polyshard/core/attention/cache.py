"""Keys and values kept between the steps of a generation."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from polyshard.core.attention.call import Sequences
from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.base.indices import on_device


class Cache:
    """A slot of `capacity` tokens for each sequence, in every layer and for this rank's KV heads.

    A layer's tensors are allocated whole at its first use, and from then on written in place.
    """

    def __init__(self, ops: Backend, slots: int, capacity: int) -> None:
        self.ops, self.capacity = ops, capacity
        self.filled = [0] * slots
        self.layers: dict[Hashable, list[Tensor]] = {}
        self._constant: dict[Hashable, tuple[Mapping[int, int], Sequence[Tensor]]] = {}

    def advance(self, slots: Sequence[int], lengths: Sequence[int]) -> tuple[Sequences, Array]:
        """Make room for `lengths[i]` more tokens in `slots[i]`. Also returns their rows."""
        rows = []
        for slot, length in zip(slots, lengths, strict=True):
            rows.append(slot * self.capacity + self.filled[slot] + np.arange(length))
            self.filled[slot] += length
        keys = tuple(self.filled[slot] for slot in slots)
        sequences = Sequences(tuple(lengths), keys, slots=tuple(slots), capacity=self.capacity)
        return sequences, np.concatenate(rows)

    def write(self, layer: Hashable, rows: Array, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        """Store this pass's keys and values, and return all of the layer's."""
        if layer not in self.layers:
            shape = [len(self.filled) * self.capacity, *k.shape[1:]]
            self.layers[layer] = [self.ops.zeros(shape, k), self.ops.zeros(shape, v)]
        pairs, index = zip(self.layers[layer], (k, v), strict=True), on_device(self.ops, rows, k)
        return [self.ops.put_rows(held, index, new) for held, new in pairs]

    def once(
        self, layer: Hashable, lengths: Mapping[int, int], project: Callable[[], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        """Keys and values that no step changes, end to end, for the slots in `lengths`.

        The first pass has every slot, and makes them. Later ones drop those that have ended.
        """
        ops = self.ops
        held, tensors = self._constant.get(layer) or (lengths, project())
        if held != lengths:
            kept = np.repeat([slot in lengths for slot in held], list(held.values()))
            rows = ops.tensor(np.flatnonzero(kept))
            tensors = [
                ops.take_rows(x.reshape([len(kept), -1]), rows).reshape([-1, *x.shape[1:]])
                for x in tensors
            ]
        self._constant[layer] = lengths, tensors
        return tensors

"""Keys and values kept between the steps of a generation."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from polyshard.core.attention.call import Bounds, Sequences
from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.indices import on_device, stage


class Cache:
    """A slot of `capacity` tokens for each sequence, in every layer and for this rank's KV heads.

    A layer's tensors are allocated whole at its first use, and from then on written in place.
    In a layer with a sliding window, a slot is a ring of that many tokens instead.
    """

    def __init__(self, ops: Backend, slots: int, capacity: int) -> None:
        self.ops, self.capacity = ops, capacity
        self.filled = [0] * slots
        self.layers: dict[Hashable, list[Tensor]] = {}
        self.replays: dict[str, Callable[..., Tensor]] = {}  # of `Backend.replayed`, by block
        self._constant: dict[Hashable, tuple[Mapping[int, int], Sequence[Tensor]]] = {}
        self._rings: dict[int, _Ring] = {}  # of the current pass, by their windows

    def advance(self, slots: Sequence[int], lengths: Sequence[int]) -> tuple[Sequences, Array]:
        """Make room for `lengths[i]` more tokens in `slots[i]`. Also returns their rows."""
        rows, self._rings = [], {}
        for slot, length in zip(slots, lengths, strict=True):
            rows.append(slot * self.capacity + self.filled[slot] + np.arange(length))
            self.filled[slot] += length
        keys = tuple(self.filled[slot] for slot in slots)
        sequences = Sequences(tuple(lengths), keys, slots=tuple(slots), capacity=self.capacity)
        return sequences, np.concatenate(rows)

    def write(self, layer: Hashable, rows: Array, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        """Store this pass's keys and values, and return all of the layer's.

        Where one tensor is both, as in latent attention, it is stored once.
        """
        pairs = self._pairs(layer, self.capacity, *([k] if k is v else [k, v]))
        index = on_device(self.ops, rows, k)
        stored = [self.ops.put_rows(held, index, new) for held, new in pairs]
        return stored[0], stored[-1]

    def slide(
        self, layer: Hashable, sequences: Sequences, window: int, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor, Sequences]:
        """Like `write`, but keep only each slot's last `window` tokens.

        Returns the keys and values that this pass can see, and how they are laid out.
        """
        if window not in self._rings:
            self._rings[window] = _Ring(self.ops, sequences, window, len(self.filled), k)
        ring = self._rings[window]
        k, v = (ring.exchange(held, new) for held, new in self._pairs(layer, window, k, v))
        return k, v, ring.sequences

    def _pairs(self, layer: Hashable, capacity: int, *new: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The layer's stored keys with the new ones, and likewise its values."""
        if layer not in self.layers:
            rows = len(self.filled) * capacity
            self.layers[layer] = [self.ops.zeros([rows, *x.shape[1:]], x) for x in new]
        return list(zip(self.layers[layer], new, strict=True))

    def once(
        self, layer: Hashable, lengths: Mapping[int, int], project: Callable[[], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        """Keys and values that no step changes, end to end, for the slots in `lengths`.

        The first pass has every slot, and makes them. Later ones drop those that have ended.
        """
        held, tensors = self._constant.get(layer) or (lengths, project())
        if held != lengths:
            kept = np.repeat([slot in lengths for slot in held], list(held.values()))
            rows = self.ops.tensor(np.flatnonzero(kept))
            tensors = [_take(self.ops, x, rows) for x in tensors]
        self._constant[layer] = lengths, tensors
        return tensors


class _Ring:
    """One pass's rows in slots that hold position p at p % window, worked out once for all layers.

    A lone query sees its whole ring, in whatever order, so decoding needs no mask and no copy. A
    chunk of a prompt would overwrite keys that its first queries still see, so it gets a copy.
    """

    def __init__(
        self, ops: Backend, sequences: Sequences, window: int, slots: int, like: Tensor
    ) -> None:
        assert sequences.slots is not None
        rows, kept, seen, start, self.in_place = [], [], [], 0, True
        for slot, count, stop in zip(
            sequences.slots, sequences.queries, sequences.keys, strict=True
        ):
            first, new = stop - count, start + np.arange(count)
            old = np.arange(max(first - window + 1, 0), first)
            rows.append(slot * window + np.arange(first, stop)[-window:] % window)
            kept.append(new[-window:])
            seen.append(np.concatenate([slot * window + old % window, slots * window + new]))
            self.in_place &= count == 1 or stop <= window
            start += count
        if self.in_place:
            keys = tuple(min(count, window) for count in sequences.keys)
            sequences = replace(sequences, keys=keys, capacity=window, staged=None)
        else:
            sequences = Sequences(sequences.queries, tuple(map(len, seen)))
        arrays = [*map(np.concatenate, (rows, kept, seen)), *sequences.bounds()]
        self.rows, self.kept, self.seen, *bounds = stage(ops, arrays, like)
        self.ops, self.sequences = ops, replace(sequences, staged=Bounds(*bounds))

    def exchange(self, held: Tensor, new: Tensor) -> Tensor:
        """Store `new` in `held`, and return what the pass attends to."""
        ops = self.ops
        if self.in_place:
            return ops.put_rows(held, self.rows.tensor, new)
        seen = _take(ops, ops.concat([held, new], 0), self.seen.tensor)
        ops.put_rows(held, self.rows.tensor, _take(ops, new, self.kept.tensor))
        return seen


def _take(ops: Backend, x: Tensor, rows: Tensor) -> Tensor:
    return ops.take_rows(x.reshape([x.shape[0], -1]), rows).reshape([-1, *x.shape[1:]])

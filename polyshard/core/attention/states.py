"""The states that attention keeps while decoding, for this rank's KV heads.

Their tensors are allocated whole at the first use, and from then on written in place.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from polyshard.core.attention.call import Bounds, Sequences
from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.indices import on_device, stage


class _Stored:
    """Tensors with `capacity` rows for each of `slots` sequences."""

    def __init__(self, ops: Backend, slots: int, capacity: int) -> None:
        self.ops, self.slots, self.capacity = ops, slots, capacity
        self.tensors: list[Tensor] = []

    def _beside_stored(self, *new: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pair each of this pass's tensors with the one that it is stored in."""
        if not self.tensors:
            rows = self.slots * self.capacity
            self.tensors = [self.ops.zeros([rows, *x.shape[1:]], x) for x in new]
        return list(zip(self.tensors, new, strict=True))


class KeyValues(_Stored):
    """Every key and value that a layer has seen."""

    def write(self, rows: Array, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store this pass's keys and values at `rows`, and return all of the layer's.

        Where one tensor is both, as in latent attention, it is stored once.
        """
        pairs = self._beside_stored(k) if k is v else self._beside_stored(k, v)
        index = on_device(self.ops, rows, k)
        stored = [self.ops.put_rows(held, index, new) for held, new in pairs]
        return stored[0], stored[-1]


class Ring(_Stored):
    """The last `capacity` keys and values of each sequence, for a layer with a sliding window."""

    def write(self, plan: RingPlan, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store this pass's keys and values, and return those that it can see."""
        k, v = (plan.exchange(held, new) for held, new in self._beside_stored(k, v))
        return k, v


class RingPlan:
    """One pass's rows in rings that hold position p at p % window. All such layers share it.

    A lone query sees its whole ring, in whatever order, so decoding needs no mask and no copy. A
    chunk of a prompt would overwrite keys that its first queries still see, so it gets a copy.
    """

    def __init__(self, ring: Ring, sequences: Sequences, like: Tensor) -> None:
        assert sequences.slots is not None
        window = ring.capacity
        rows, kept, seen = [], [], []
        start = 0
        self.in_place = True
        for slot, count, stop in zip(
            sequences.slots, sequences.queries, sequences.keys, strict=True
        ):
            first = stop - count
            new = start + np.arange(count)
            old = np.arange(max(first - window + 1, 0), first)
            rows.append(slot * window + np.arange(first, stop)[-window:] % window)
            kept.append(new[-window:])
            seen.append(np.concatenate([slot * window + old % window, ring.slots * window + new]))
            self.in_place &= count == 1 or stop <= window
            start += count
        if self.in_place:
            keys = tuple(min(count, window) for count in sequences.keys)
            sequences = replace(sequences, keys=keys, capacity=window, staged=None)
        else:
            sequences = Sequences(sequences.queries, tuple(map(len, seen)))
        arrays = [*map(np.concatenate, (rows, kept, seen)), *sequences.bounds()]
        self.ops = ring.ops
        self.rows, self.kept, self.seen, *bounds = stage(self.ops, arrays, like)
        self.sequences = replace(sequences, staged=Bounds(*bounds))  # how the pass's keys lie

    def exchange(self, held: Tensor, new: Tensor) -> Tensor:
        """Store `new` in `held`, and return what the pass attends to."""
        ops = self.ops
        if self.in_place:
            return ops.put_rows(held, self.rows.tensor, new)
        seen = _take(ops, ops.concat([held, new], 0), self.seen.tensor)
        ops.put_rows(held, self.rows.tensor, _take(ops, new, self.kept.tensor))
        return seen


class SourceKeyValues:
    """Cross-attention's keys and values, which no step changes. They lie end to end."""

    def __init__(self, ops: Backend) -> None:
        self.ops = ops
        self.lengths: Mapping[int, int] = {}  # of each slot's source
        self.tensors: Sequence[Tensor] = ()

    def read(
        self, lengths: Mapping[int, int], project: Callable[[], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        """Return the keys and values of the slots in `lengths`.

        The first pass has every slot, and calls `project`. Later ones drop those that have ended.
        """
        if not self.tensors:
            self.tensors = project()
        elif lengths != self.lengths:
            kept = np.repeat([slot in lengths for slot in self.lengths], [*self.lengths.values()])
            rows = self.ops.tensor(np.flatnonzero(kept))
            self.tensors = [_take(self.ops, x, rows) for x in self.tensors]
        self.lengths = lengths
        return self.tensors


def _take(ops: Backend, x: Tensor, rows: Tensor) -> Tensor:
    return ops.take_rows(x.reshape([x.shape[0], -1]), rows).reshape([-1, *x.shape[1:]])

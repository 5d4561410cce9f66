"""The states of fixed size that recurrent layers keep while decoding, in a row for each slot."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.machine import heap

# The rows that belong to no slot: one for those that only pad a step, and one that stays zero.
_PADDING, _ZEROS = 0, 1


class SlotRows:
    """The row of each slot, which is the same in the tensors of all layers.

    A new or forked slot's row is filled only by `settle`, so that one copy serves a whole pass.
    """

    def __init__(self, ops: Backend) -> None:
        self.ops = ops
        self.rows: dict[int, int] = {}  # by slot
        self.free: list[int] = []
        self.used = self.capacity = 2  # the rows that have been given out, and that layers have
        self.layers: list[FixedState] = []
        self._sources: dict[int, int] = {}  # of the rows that are yet to be filled

    @property
    def tensors(self) -> list[Tensor]:
        return [x for layer in self.layers for x in layer.tensors]

    @property
    def must_grow(self) -> bool:
        """Whether `settle` will move some tensors."""
        return bool(self.layers) and self.used > self.capacity

    def begin(self, slot: int) -> None:
        """Give a new slot a state of zeros."""
        self._add(slot, _ZEROS)

    def fork(self, source: int, target: int) -> None:
        row = self.rows[source]
        self._add(target, self._sources.get(row, row))

    def release(self, slot: int) -> None:
        self.free.append(self.rows.pop(slot))

    def settle(self) -> None:
        """Make room for the slots that were added, and fill their rows."""
        if self.used > self.capacity:
            self._grow(max(self.used, self.capacity * 5 // 4))
        moves, self._sources = self._sources, {}
        if moves and self.layers:
            arrays = [np.array(list(rows)) for rows in (moves.keys(), moves.values())]
            targets, sources = self.ops.tensors(arrays, self.tensors[0])
            for x in self.tensors:
                self.ops.put_rows(x, targets, self.ops.take_rows(x, sources))

    def of(self, slots: Sequence[int], count: int) -> Array:
        """Return the slots' rows, padded to `count`."""
        return np.array([self.rows[slot] for slot in slots] + [_PADDING] * (count - len(slots)))

    def saved(self, slots: Sequence[int]) -> Callable[[], None]:
        """Copy the slots' states, and return a function that puts them back."""
        ops, tensors = self.ops, self.tensors
        rows = ops.tensor(self.of(slots, len(slots)), tensors[0]) if tensors else None
        copies = [ops.take_rows(x, rows) for x in tensors]

        def restore() -> None:
            for x, copy in zip(tensors, copies, strict=True):
                ops.put_rows(x, rows, copy)

        return restore

    def _add(self, slot: int, source: int) -> None:
        if not self.free:
            self.free.append(self.used)
            self.used += 1
        self.rows[slot] = row = self.free.pop()
        self._sources[row] = source

    @heap.without_growing()
    def _grow(self, capacity: int) -> None:
        ops, more = self.ops, capacity - self.capacity
        for layer in self.layers:
            for i, x in enumerate(layer.tensors):
                layer.tensors[i] = ops.concat([x, ops.zeros([more, x.shape[1]], x)], 0)
        self.capacity = capacity


class FixedState:
    """One layer's matrices, each of the width and the type given for it. They change in place."""

    def __init__(self, table: SlotRows, columns: Sequence[tuple[int, Tensor]]) -> None:
        with heap.without_growing():
            self.tensors = [table.ops.zeros([table.capacity, n], like) for n, like in columns]
        table.layers.append(self)

    def fork(self, source: int, target: int) -> None:
        """Do nothing, since the table does it for all its layers."""

    def release(self, slot: int) -> None:
        """Do nothing, since the table does it for all its layers."""

"""The keys and values that attention keeps while decoding, in pages that sequences may share.

A *slot* is a number that stands for one sequence. Layers that keep the same tokens share one
`PageTable`, and each of them has its own `KeyValues` with a row for each place in those pages.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.kernels.paged import PAGE
from polyshard.core.machine import heap

_FEW_TOKENS = 1024  # for which any page table may as well have room
_NO_PAGES = np.zeros(0, np.int32)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PageTable:
    """The pages of each slot. With a `window`, a slot gives up those that no query can see again.

    Slots share the pages of a common beginning, and one copies a shared page before it writes
    there. Page 0 belongs to no slot: the rows that only pad a decoding step use it.
    """

    def __init__(self, ops: Backend, window: int | None) -> None:
        self.ops, self.window = ops, window
        self.pages: dict[int, Array] = {}  # by slot
        self.counts: dict[int, int] = {}  # of the tokens in those pages
        self.users = [1]  # the number of slots that hold each page
        self.free: list[int] = []
        self.most_pages = 1  # that any slot has held
        self.capacity = 0  # the pages for which the layers have rows
        self.layers: list[KeyValues] = []

    def fork(self, source: int, target: int) -> None:
        self.pages[target], self.counts[target] = self.pages[source], self.counts[source]
        for page in self.pages[source].tolist():
            self.users[page] += 1

    def release(self, slot: int) -> None:
        self._give_up(self.pages.pop(slot, _NO_PAGES))
        self.counts.pop(slot, None)

    def extend(self, slots: Iterable[int], lengths: Iterable[int]) -> list[tuple[int, int]]:
        """Give each slot places for more tokens, and return the pages that `copy` must copy."""
        copies = []
        for slot, length in zip(slots, lengths, strict=True):
            pages, count = self.pages.get(slot, _NO_PAGES), self.counts.get(slot, 0)
            if self.window and (unseen := (count + 1 - self.window) // PAGE) > 0:
                self._give_up(pages[:unseen])
                pages, count = pages[unseen:], count - unseen * PAGE
            if count % PAGE and self.users[shared := int(pages[-1])] > 1:
                self.users[shared] -= 1
                pages = self._with_new_pages(pages[:-1], 1)
                copies.append((shared, int(pages[-1])))
            if more := pages_for(count + length) - len(pages):
                pages = self._with_new_pages(pages, more)
            self.pages[slot], self.counts[slot] = pages, count + length
        return copies

    @heap.without_growing()
    def grow(self, capacity: int) -> None:
        """Give every layer rows for that many pages, one tensor at a time."""
        more = (capacity - self.capacity) * PAGE
        for layer in self.layers:
            for i, x in enumerate(layer.tensors):
                layer.tensors[i] = self.ops.concat([x, self.ops.zeros([more, *x.shape[1:]], x)], 0)
        self.capacity = capacity

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy the first page of each pair to the second, in every layer."""
        tensors = [x for layer in self.layers for x in layer.tensors]
        if pairs and tensors:
            sources, targets = self.ops.tensors([*map(_rows, np.array(pairs).T)], tensors[0])
            for x in tensors:
                self.ops.put_rows(x, targets, take(self.ops, x, sources))

    def rows(self, slot: int) -> Array:
        """Return the row of each token that a slot holds."""
        return _rows(self.pages[slot])[: self.counts[slot]]

    def width(self, longest: int) -> int:
        """Return a power of two of pages that serves any slot now.

        It has room to grow towards `longest` tokens, since each new width is a new shape of step.
        """
        pages = max(pages_for(min(longest, _FEW_TOKENS)), self.most_pages)
        if self.window:
            pages = min(pages, pages_for(self.window + PAGE))
        return 1 << (pages - 1).bit_length()

    def for_step(self, slots: Sequence[int], rows: int, width: int) -> list[Array]:
        """Return the table and counts of `Pages`, and each slot's last row, padded to `rows`."""
        table, counts = np.zeros([rows, width], np.int32), np.ones(rows, np.int32)
        for i, slot in enumerate(slots):
            pages = self.pages[slot]
            table[i, : len(pages)], counts[i] = pages, self.counts[slot]
        page, place = np.divmod(counts - 1, PAGE)
        return [table, counts, table[np.arange(rows), page].astype(np.int64) * PAGE + place]

    def _with_new_pages(self, pages: Array, count: int) -> Array:
        if (short := count - len(self.free)) > 0:
            self.free[:0] = reversed(range(len(self.users), len(self.users) + short))
            self.users += [0] * short
        new = [self.free.pop() for _ in range(count)]
        for page in new:
            self.users[page] = 1
        self.most_pages = max(self.most_pages, len(pages) + count)
        return np.concatenate([pages, np.array(new, np.int32)])

    def _give_up(self, pages: Array) -> None:
        for page in reversed(pages.tolist()):
            self.users[page] -= 1
            if not self.users[page]:
                self.free.append(page)


class KeyValues:
    """One layer's keys and values, for this rank's KV heads. They are written in place."""

    def __init__(self, table: PageTable) -> None:
        self.table = table
        self.tensors: list[Tensor] = []
        table.layers.append(self)

    def fork(self, source: int, target: int) -> None:
        """Do nothing, since the table does it for all its layers."""

    def release(self, slot: int) -> None:
        """Do nothing, since the table does it for all its layers."""

    def write(self, rows: Tensor, k: Tensor, v: Tensor) -> None:
        """Store keys and values at `rows`. One tensor that is both is stored once."""
        ops, new = self.table.ops, [k] if k is v else [k, v]
        if not self.tensors:
            with heap.without_growing():
                size = self.table.capacity * PAGE
                self.tensors = [ops.zeros([size, *x.shape[1:]], x) for x in new]
        for held, x in zip(self.tensors, new, strict=True):
            ops.put_rows(held, rows, x)

    def read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return a copy of the keys and values at `rows`."""
        taken = [take(self.table.ops, x, rows) for x in self.tensors]
        return taken[0], taken[-1]


def take(ops: Backend, x: Tensor, rows: Tensor) -> Tensor:
    """Return `x[rows]`, for a tensor of any number of dimensions."""
    return ops.take_rows(x.reshape([x.shape[0], -1]), rows).reshape([-1, *x.shape[1:]])


def _rows(pages: Array) -> Array:
    return np.ravel(pages.astype(np.int64)[:, None] * PAGE + np.arange(PAGE))

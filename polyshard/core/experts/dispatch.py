"""Expert parallelism: sending tokens to their experts' ranks, sorted by expert, and back again.

No token is dropped and no expert has a capacity, so the messages' sizes follow the data. The host
waits for them once in a layer.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.group import Group
from polyshard.core.kernels.grouped import Segments
from polyshard.core.parallel.mappings import Mapping
from polyshard.core.parallel.sharding import Split


class Dispatch:
    """One pass's messages between tokens and experts.

    `chosen` is [tokens, k]. Each of its entries becomes a row, and `segments` groups those.
    """

    def __init__(self, ep: Group, experts: Split, chosen: Tensor) -> None:
        self.ep, self.ops, self.k = ep, ep.backend, chosen.shape[1]
        ops = self.ops
        order = ops.argsort(chosen.reshape([1, -1]))
        self._order, self._places = order.reshape([-1]), ops.argsort(order).reshape([-1])
        counts = ops.histogram(chosen.reshape([-1]), experts.size)
        if ep.size == 1:
            self.segments = Segments(ops, counts)
            return
        table, held = ops.numpy(ep.all_gather(counts)), experts.ranges[ep.rank]
        arriving = table[:, held.start : held.stop]
        self._sent = [int(table[ep.rank, its.start : its.stop].sum()) for its in experts.ranges]
        self._received = arriving.sum(1).tolist()
        # A rank that gets nothing works on one row of zeros, so its passes are like the others'.
        self._is_idle = not arriving.any()
        sizes = np.eye(1, len(held), dtype=np.int64)[0] if self._is_idle else arriving.sum(0)
        arrays = [sizes] if self._is_idle else [sizes, *_regrouping(arriving)]
        counts, *self._regrouped = ops.tensors(arrays, chosen)
        self.segments = Segments(ops, counts, sizes)

    def scatter(self, x: Tensor) -> Tensor:
        """Turn a row for each token, or for each of its choices, into this rank's experts' rows."""
        copies = self._order.shape[0] // x.shape[0]
        return self.ops.apply(
            Mapping(partial(self._to_experts, copies), partial(self._to_tokens, copies)), x
        )

    def combine(self, y: Tensor) -> Tensor:
        """Send the experts' rows back, and sum those of each token."""
        return self.ops.apply(
            Mapping(partial(self._to_tokens, self.k), partial(self._to_experts, self.k)), y
        )

    def _to_experts(self, copies: int, x: Tensor) -> Tensor:
        ops = self.ops
        rows = ops.take_rows(x, self._order // copies)
        if self.ep.size == 1:
            return rows
        rows = self.ep.all_to_all(rows, self._sent, self._received)
        if self._is_idle:
            return ops.zeros([1, x.shape[1]], x)
        return ops.take_rows(rows, self._regrouped[0])

    def _to_tokens(self, copies: int, y: Tensor) -> Tensor:
        ops, width = self.ops, y.shape[1]
        if self.ep.size > 1:
            y = ops.zeros([0, width], y) if self._is_idle else ops.take_rows(y, self._regrouped[1])
            y = self.ep.all_to_all(y, self._received, self._sent)
        y = ops.take_rows(y, self._places)
        return y if copies == 1 else ops.sum(y.reshape([-1, copies, width]), 1).reshape([-1, width])


def _regrouping(arriving: Array) -> tuple[Array, Array]:
    """Return the order by expert of rows that arrive by rank first, and the inverse order."""
    ranks, experts = arriving.shape
    ids = np.tile(np.arange(experts, dtype=np.int16), ranks)  # which NumPy sorts in linear time
    order = ids.repeat(arriving.reshape(-1)).argsort(kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return order, places

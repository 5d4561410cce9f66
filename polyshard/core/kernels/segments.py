"""The groups of a grouped matmul: consecutive rows, each group with a matrix of its own."""

from __future__ import annotations

import itertools
from functools import cached_property

from polyshard.core.tensors import Array, Tensor, TensorOps


class Segments:
    """`counts` has the number of rows in each group, which may be 0. Some group has a row."""

    def __init__(self, ops: TensorOps, counts: Tensor, on_host: Array | None = None) -> None:
        self.ops, self.counts, self._on_host = ops, counts, on_host

    def __len__(self) -> int:
        return int(self.counts.shape[0])

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        """Where each starts and stops. The host waits for these once, if no kernel spares it."""
        counts = self.ops.numpy(self.counts) if self._on_host is None else self._on_host
        return list(itertools.pairwise([0, *counts.cumsum().tolist()]))

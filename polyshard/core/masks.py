"""Dropout masks from addresses.

The host hashes one odd 32-bit key for each row and one for each column of a mask. The device
keeps an element if the wrapping product of its two keys clears a threshold. That is
multiply-shift hashing: two integer operations that all frameworks compute to the same bits.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor


@dataclass(frozen=True)
class AttentionDropout:
    """The mask of one call's attention weights."""

    p: float
    queries: Array  # hashes, [..., queries, heads]
    keys: Array  # hashes, [..., keys]
    native_seed: int | None  # set if a kernel may draw a mask of its own instead

    def of(self, count: int, queries: slice, keys: slice) -> AttentionDropout:
        """The mask of `count` sequences of one shape, which have those queries and keys."""
        return AttentionDropout(
            self.p,
            self.queries[queries].reshape(count, -1, self.queries.shape[-1]),
            self.keys[keys].reshape(count, -1),
            None if self.native_seed is None else self.native_seed + queries.start,
        )


def factors(ops: Backend, rows: Array, columns: Array, p: float, like: Tensor) -> Tensor:
    """0 or 1 / (1 - p) for each pair of a row hash and a column hash, which broadcast."""
    a, b = (ops.tensor(keys.astype(np.int32) | np.int32(1), like) for keys in (rows, columns))
    threshold = ops.tensor(np.array([int(p * 2**32) - 2**31], np.int32), like)
    return ops.cast(a * b >= threshold, like) * (1 / (1 - p))

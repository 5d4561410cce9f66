"""Dropout masks that are made from hashes.

The host hashes one odd 32-bit key for each row and one for each column of a mask. The device
keeps an element if the wrapping product of its two keys clears a threshold. That is
multiply-shift hashing: two integer operations that all frameworks compute to the same bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polyshard.core.tensors import Array, Tensor, TensorOps


@dataclass(frozen=True)
class AttentionDropout:
    """The mask of one call's attention weights."""

    p: float
    queries: Array  # hashes, [..., queries, heads]
    keys: Array  # hashes, [..., keys]
    native_seed: int | None  # set if a kernel may draw a mask of its own instead

    def of(self, count: int, queries: slice, keys: slice) -> AttentionDropout:
        """Return the mask of `count` sequences of one shape, which have those queries and keys."""
        return AttentionDropout(
            self.p,
            self.queries[queries].reshape(count, -1, self.queries.shape[-1]),
            self.keys[keys].reshape(count, -1),
            None if self.native_seed is None else self.native_seed + queries.start,
        )


class Keys(NamedTuple):
    """A mask on the device: an element is kept where `rows * columns >= threshold`."""

    rows: Tensor
    columns: Tensor
    threshold: Tensor


def send_keys(ops: TensorOps, rows: Array, columns: Array, p: float, like: Tensor) -> Keys:
    """Send a mask to the device in one copy, from hashes of rows and columns that broadcast."""
    arrays = [odd_keys(rows), odd_keys(columns), np.array([threshold(p)], np.int32)]
    return Keys(*ops.tensors(arrays, like))


def odd_keys(hashes: Array) -> Array:
    return hashes.astype(np.int32) | np.int32(1)


def threshold(p: float) -> int:
    """Return the int32 value that a share `p` of all products falls below."""
    return int(p * 2**32) - 2**31

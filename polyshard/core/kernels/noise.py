"""The kernels that turn hashes into dropout masks and into uniform noise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polyshard.core.kernels.declaration import ROWS, WIDTH, Inputs, kernel
from polyshard.core.random import addressed
from polyshard.core.random.dropout_masks import Keys, send_keys
from polyshard.core.tensors import Array, Tensor, TensorOps


def _check_dropout_mask(ops: Any, new: Inputs) -> Sequence[Tensor]:
    x, hashes = new.leaf(ROWS, WIDTH), addressed.splitmix64(0, np.arange(ROWS + WIDTH))
    keys = send_keys(ops, hashes[:ROWS, None], hashes[None, ROWS:], 0.25, x)
    return new.with_gradients(ops.dropout_mask(keys, 0.25, x)(x))


def _check_uniform(ops: Any, new: Inputs) -> Sequence[Tensor]:
    return [ops.uniform(addressed.splitmix64(0, np.arange(3)), 5003, ops.tensor(np.zeros(1)))]


class NoiseKernels(TensorOps):
    has_bit_shifts = False  # and the other bitwise operators, on int64

    @kernel(_check_dropout_mask)
    def dropout_mask(self, keys: Keys, p: float, like: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that applies one mask of portable dropout to tensors such as `like`."""
        factors = self.cast(keys.rows * keys.columns >= keys.threshold, like) * (1 / (1 - p))
        return lambda x: x * factors

    @kernel(_check_uniform)
    def uniform(self, streams: Array, count: int, like: Tensor) -> Tensor:
        """Return each stream's first `count` uniform numbers, in the type of `like`."""
        if self.has_bit_shifts:
            return addressed.uniform_on_device(self, streams, count, like)
        bits = addressed.splitmix64(streams[:, None], np.arange(count))
        return self.tensor(addressed.uniform(bits), like)

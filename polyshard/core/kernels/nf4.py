"""Dequantising a matrix from the packed rows that core/nf4.py describes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from polyshard.core import nf4
from polyshard.core.kernels.declaration import ROWS, WIDTH, Inputs, kernel
from polyshard.core.tensors import Tensor, TensorOps


def _check(ops: Any, new: Inputs) -> Sequence[Tensor]:
    results = []
    for columns in (2 * WIDTH, WIDTH + 3, 5):
        indices, scales = nf4.quantise(new.rng.normal(size=ROWS * columns).astype(np.float32))
        scales[::3] *= -1
        starts, is_shifted = np.arange(ROWS) * columns, columns % nf4.BLOCK > 0
        packed = nf4.pack(indices.reshape(ROWS, -1), scales, starts, is_shifted=is_shifted)
        results.append(ops.dequantise(ops.tensor(packed), columns, new(1)))
    return results


class Nf4Kernels(TensorOps):
    @kernel(_check)
    def dequantise(self, packed: Tensor, columns: int, like: Tensor) -> Tensor:
        """Return the matrix of `columns` that NF4 rows hold, in the type of `like`.

        Each value is its code times its scale in fp32, and is then rounded. It needs no gradient.
        This form looks bytes up in tables, since not every framework has bit operations.
        """
        rows, groups = packed.shape[0], nf4.groups_in(columns)
        pairs, halves = self._nf4_tables
        sizes = [groups * nf4.BLOCK // 2, packed.shape[1] - groups * nf4.BLOCK // 2]
        codes, rest = self.split(self.cast(packed, self._int32), sizes, 1)

        words = rest.reshape([-1, 4])
        low, high = (words[:, at] + words[:, at + 1] * 256 for at in (0, 2))
        parts = self.take_rows(halves, high)
        floats = (parts[:, 0] + parts[:, 1] * self.cast(low, parts)).reshape([rows, -1, 1])

        scales = floats[:, :groups]
        if floats.shape[1] > groups:
            places = self.cast(self.arange(nf4.BLOCK, floats), floats).reshape([1, 1, -1])
            is_in_next = self.cast(places + floats[:, groups + 1 :] >= nf4.BLOCK, floats)
            scales = scales * (1 - is_in_next) + floats[:, 1 : groups + 1] * is_in_next
        values = self.take_rows(pairs, codes.reshape([-1])).reshape([rows, groups, -1]) * scales
        values = values.reshape([rows, -1])
        return self.cast(values[:, :columns] if columns % nf4.BLOCK else values, like)

    @cached_property
    def _nf4_tables(self) -> tuple[Tensor, Tensor]:
        """Each byte's codes; and each upper half of an fp32, with the worth of its lowest bit."""
        bits = np.arange(1 << 16, dtype=np.uint32) << 16
        upper = bits.view(np.float32)
        with np.errstate(invalid="ignore"):
            halves = np.stack([upper, (bits + 1).view(np.float32) - upper], 1)
        return self.tensor(nf4.PAIRS), self.tensor(halves)

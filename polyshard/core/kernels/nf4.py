"""Dequantising the packed rows that core/nf4.py describes, and multiplying by them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from polyshard.core import nf4
from polyshard.core.kernels.declaration import ROWS, WIDTH, Inputs, kernel
from polyshard.core.kernels.grouped import Segments
from polyshard.core.tensors import Array, Tensor, TensorOps

_STACK_PART = 1 << 23  # values; a CPU's heap reuses a block of this size, and its cache holds it


def matrices_at_once(rows: int, columns: int) -> int:
    """Return the number of a stack's matrices that a CPU dequantises at a time."""
    return max(1, _STACK_PART // (rows * columns))


def _packed(ops: Any, new: Inputs, rows: int, columns: int) -> Tensor:
    indices, scales = nf4.quantise(new.rng.normal(size=rows * columns).astype(np.float32))
    scales[::3] *= -1
    starts, is_shifted = np.arange(rows) * columns, columns % nf4.BLOCK > 0
    return ops.tensor(nf4.pack(indices.reshape(rows, -1), scales, starts, is_shifted=is_shifted))


def _check_dequantise(ops: Any, new: Inputs) -> Sequence[Tensor]:
    widths = 2 * WIDTH, WIDTH + 3, 5
    return [ops.dequantise(_packed(ops, new, ROWS, width), width, new(1)) for width in widths]


def _check_matmul(ops: Any, new: Inputs) -> Sequence[Tensor]:
    results = []
    for rows, width, tb in itertools.product([3, ROWS], [2 * WIDTH, WIDTH + 3], [True, False]):
        x = new(rows, width if tb else 27)
        results.append(ops.nf4_matmul(x, _packed(ops, new, 27, width), width, tb))
    return results


def _check_grouped_matmul(ops: Any, new: Inputs) -> Sequence[Tensor]:
    results = []
    for rows, width, tb in itertools.product([3, ROWS], [2 * WIDTH, WIDTH + 3], [True, False]):
        x, stack = new(rows, width if tb else 27), _packed(ops, new, 5 * 27, width)
        segments = Segments(ops, ops.tensor(np.array([0, rows - 1, 0, 1, 0])))
        results.append(ops.nf4_grouped_matmul(x, stack, width, segments, tb))
    return results


class Nf4Kernels(TensorOps):
    """The kernels of matrices in NF4, none of which needs a gradient."""

    linear: Callable[..., Tensor]
    grouped_matmul: Callable[..., Tensor]

    @kernel(_check_matmul)
    def nf4_matmul(self, x: Tensor, packed: Tensor, columns: int, tb: bool) -> Tensor:
        """Multiply `x` by the matrix that `dequantise` gives, or with `tb` by its transpose."""
        matrix = self.dequantise(packed, columns, x)
        return self.linear(x, matrix) if tb else self.matmul(x, matrix)

    @kernel(_check_grouped_matmul)
    def nf4_grouped_matmul(
        self, x: Tensor, packed: Tensor, columns: int, segments: Segments, tb: bool
    ) -> Tensor:
        """Return the `grouped_matmul` of `x` with the stack that `dequantise` gives."""
        return self.grouped_matmul(x, self.dequantise(packed, columns, x), segments, tb)

    @kernel(_check_dequantise)
    def dequantise(self, packed: Tensor, columns: int, like: Tensor) -> Tensor:
        """Return the matrix of `columns` that NF4 rows hold, in the type of `like`.

        Each value is its code times its scale in fp32, and is then rounded.
        This form looks bytes up in tables, since not every framework has bit operations.
        """
        rows, groups = packed.shape[0], nf4.groups_in(columns)
        pairs, halves = self._nf4_tables(packed)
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

    def _nf4_tables(self, packed: Tensor) -> list[Tensor]:
        """Return each byte's two codes and `_upper_halves`, on the device of `packed`."""
        device = str(getattr(packed, "device", ""))  # which changes if a user moves the model
        if device not in self._nf4_tables_by_device:
            fp32 = self.cast(packed[:1], self.tensor(nf4.CODES))
            tables = [self.tensor(table, fp32) for table in (nf4.PAIRS, _upper_halves())]
            self._nf4_tables_by_device[device] = tables
        return self._nf4_tables_by_device[device]

    @cached_property
    def _nf4_tables_by_device(self) -> dict[str, list[Tensor]]:
        return {}


def _upper_halves() -> Array:
    """Return a table from which an fp32 is rebuilt exactly, as `row[0] + row[1] * lower_half`.

    A row's number is the upper 16 bits.
    """
    bits = np.arange(1 << 16, dtype=np.uint32) << 16
    upper = bits.view(np.float32)
    with np.errstate(invalid="ignore"):
        return np.stack([upper, (bits + 1).view(np.float32) - upper], 1)

"""Concatenation and zero padding that make no copy where there is nothing to add."""

from __future__ import annotations

from collections.abc import Sequence

from polyshard.core.tensors import Tensor, TensorOps


def joined(ops: TensorOps, xs: Sequence[Tensor], dim: int) -> Tensor:
    return ops.concat(xs, dim) if len(xs) > 1 else xs[0]


def padded(ops: TensorOps, x: Tensor, dim: int, size: int, before: int = 0) -> Tensor:
    """`x` with `before` zeros ahead of it along `dim`, and enough after it to have that `size`."""

    def zeros(count: int) -> list[Tensor]:
        shape = list(x.shape)
        shape[dim] = count
        return [ops.zeros(shape, x)] if count else []

    return joined(ops, [*zeros(before), x, *zeros(size - before - x.shape[dim])], dim)

"""Concatenation and zero padding that make no copy where there is nothing to add."""

from __future__ import annotations

from collections.abc import Sequence

from polyshard.core.tensors import Tensor, TensorOps


def joined(ops: TensorOps, xs: Sequence[Tensor], dim: int) -> Tensor:
    """Concatenate `xs`, or return the only one of them."""
    return ops.concat(xs, dim) if len(xs) > 1 else xs[0]


def padded(ops: TensorOps, x: Tensor, dim: int, size: int, before: int = 0) -> Tensor:
    """Pad `x` along `dim` to `size`, with `before` zeros ahead of it and the rest after it."""

    def zeros(count: int) -> list[Tensor]:
        shape = list(x.shape)
        shape[dim] = count
        return [ops.zeros(shape, x)] if count else []

    return joined(ops, [*zeros(before), x, *zeros(size - before - x.shape[dim])], dim)

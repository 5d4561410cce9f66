"""Collectives on tensors that are only shapes. They count the bytes that a rank would send."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polyshard.core.group import Group
from polyshard.core.shapes.tensor import ShapeTensor


def ring(ranks: int) -> float:
    """The share of a whole tensor that each rank sends in a ring's all-gather or reduce-scatter."""
    return (ranks - 1) / ranks


class ShapeGroup(Group):
    def all_reduce(self, x: ShapeTensor) -> ShapeTensor:
        x.ledger.sent += 2 * x.nbytes * ring(self.size)
        return x

    def all_gather(self, x: ShapeTensor) -> ShapeTensor:
        x.ledger.sent += self.size * x.nbytes * ring(self.size)
        return x.new([self.size, *x.shape])

    def begin_reduce_scatter(self, x: ShapeTensor) -> Callable[[], ShapeTensor]:
        x.ledger.sent += x.nbytes * ring(self.size)
        return lambda: x.new(x.shape[1:])

    def send(self, x: ShapeTensor, peer: int) -> None:
        x.ledger.sent += x.nbytes

    def recv(self, shape: Sequence[int], like: ShapeTensor, peer: int) -> ShapeTensor:
        return like.new(shape)

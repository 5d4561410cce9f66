"""Tensors with no values, and a ledger of the bytes that they would hold and send."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyshard.core.backend import Function
from polyshard.core.group import Group


@dataclass
class Ledger:
    """One backend's state. All figures but FLOPs are in bytes."""

    live: int = 0
    peak: int = 0
    sent: float = 0
    dispatched: float = 0  # sent by all-to-all, and not part of `sent`
    made: int = 0  # in all
    flops: float = 0  # of matmuls and attention
    owed_flops: float = 0  # that the framework's own backward pass will add
    is_recording: bool = True


class Storage:
    """Bytes that count as live while a tensor, a view of it or an autograd graph holds them."""

    def __init__(self, ledger: Ledger, nbytes: int) -> None:
        self.ledger, self.nbytes = ledger, nbytes
        ledger.live += nbytes
        ledger.made += nbytes
        ledger.peak = max(ledger.peak, ledger.live)

    def __del__(self) -> None:
        self.ledger.live -= self.nbytes


@dataclass(eq=False)
class Node:
    """A tensor's place in the autograd graph. A leaf has no parents."""

    grad: ShapeTensor  # takes no memory
    parents: Sequence[Node] = ()
    saved: Sequence[ShapeTensor] = ()
    function: Function | None = None
    is_reached: bool = False  # of a leaf: whether it has a gradient


class ShapeTensor:
    def __init__(
        self, ledger: Ledger, shape: Sequence[int], dtype: Any, storage: Storage | None = None
    ) -> None:
        self.ledger, self.shape, self.dtype = ledger, tuple(map(int, shape)), np.dtype(dtype)
        self.ndim, self.nbytes = len(shape), math.prod(self.shape) * self.dtype.itemsize
        self.storage = storage or Storage(ledger, self.nbytes)
        self.node: Node | None = None
        self.values: Any = 1  # what it reads as. Only counts of tokens, which shapes follow, differ

    def new(self, shape: Sequence[int] | None = None, dtype: Any = None) -> ShapeTensor:
        return type(self)(self.ledger, self.shape if shape is None else shape, dtype or self.dtype)

    def view(self, shape: Sequence[int]) -> ShapeTensor:
        return type(self)(self.ledger, shape, self.dtype, self.storage).made_from(self)

    def detached(self) -> ShapeTensor:
        return type(self)(self.ledger, self.shape, self.dtype, self.storage)

    def weightless(self) -> ShapeTensor:
        return type(self)(self.ledger, self.shape, self.dtype, Storage(self.ledger, 0))

    def made_from(
        self, *inputs: Any, saved: Sequence[ShapeTensor] = (), function: Function | None = None
    ) -> ShapeTensor:
        """Return this tensor, recorded as the result of `inputs` if any needs a gradient."""
        parents = [x.node for x in inputs if isinstance(x, ShapeTensor) and x.node]
        if parents and self.ledger.is_recording:
            self.node = Node(self.weightless(), parents, [x.detached() for x in saved], function)
        return self

    def reshape(self, shape: Sequence[int]) -> ShapeTensor:
        rest = math.prod(self.shape) // abs(math.prod(shape))
        shape = [rest if size == -1 else size for size in shape]
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        return self.view(shape)

    def __getitem__(self, index: Any) -> ShapeTensor:
        return self.view(np.broadcast_to(False, self.shape)[index].shape)

    def _broadcast(self, other: Any, dtype: Any = None) -> ShapeTensor:
        types = [x.dtype for x in (self, other) if isinstance(x, ShapeTensor)]
        widest = max(types, key=lambda each: (each.kind not in "biu", each.itemsize))
        shape = np.broadcast_shapes(self.shape, getattr(other, "shape", ()))
        return self.new(shape, dtype or widest)

    def __add__(self, other: Any) -> ShapeTensor:
        return self._broadcast(other).made_from(self, other)

    def __iadd__(self, other: Any) -> ShapeTensor:
        return self.made_from(self, other)

    def __mul__(self, other: Any) -> ShapeTensor:
        saved = (self, other) if isinstance(other, ShapeTensor) else ()
        return self._broadcast(other).made_from(self, other, saved=saved)

    def __neg__(self) -> ShapeTensor:
        return self.new().made_from(self)

    def __lt__(self, other: Any) -> ShapeTensor:
        return self._broadcast(other, bool)

    __radd__ = __sub__ = __rsub__ = __add__
    __rmul__ = __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __mul__
    __pow__ = __rpow__ = __mul__
    __le__ = __gt__ = __ge__ = __lt__


def ring(ranks: int) -> float:
    """Return the share of a tensor that a rank sends in a ring's all-gather or reduce-scatter."""
    return (ranks - 1) / ranks


class ShapeGroup(Group):
    def all_reduce(self, x: ShapeTensor) -> ShapeTensor:
        if x.dtype.itemsize < 8:  # wider ones are a few counts or sums, and not activations
            x.ledger.sent += 2 * x.nbytes * ring(self.size)
        return x

    def all_gather(self, x: ShapeTensor) -> ShapeTensor:
        if x.dtype.kind != "i":  # integers are only a few counts
            x.ledger.sent += self.size * x.nbytes * ring(self.size)
        gathered = x.new([self.size, *x.shape])
        gathered.values = x.values
        return gathered

    def all_to_all(
        self, x: ShapeTensor, sent: Sequence[int], received: Sequence[int]
    ) -> ShapeTensor:
        x.ledger.dispatched += x.nbytes * (1 - sent[self.rank] / max(sum(sent), 1))
        return x.new([sum(received), x.shape[1]])

    def begin_reduce_scatter(self, x: ShapeTensor) -> Callable[[], ShapeTensor]:
        x.ledger.sent += x.nbytes * ring(self.size)
        return lambda: x.new(x.shape[1:])

    def send(self, x: ShapeTensor, peer: int) -> None:
        x.ledger.sent += x.nbytes

    def recv(self, shape: Sequence[int], like: ShapeTensor, peer: int) -> ShapeTensor:
        return like.new(shape)

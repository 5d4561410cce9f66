"""A linear layer's backward pass in two halves: its input's gradient now, and its weight's later.

The previous pipeline stage waits only for the first, so the zero-bubble schedule moves the second
to where a rank would be idle. Until then the layer's input and its output's gradient are kept.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from polyshard.core.backend import Backend, Tensor


class Product(Protocol):
    """A matmul with a weight, and its two gradients. None is recorded by autograd."""

    @property
    def output(self) -> Callable[..., Tensor]:
        """(x, weight, and a bias if there is one) -> the product."""

    def input_grad(self, grad: Tensor, weight: Tensor) -> Tensor: ...

    def weight_grad(self, grad: Tensor, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Matmul:
    ops: Backend

    def output(self, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        return self.ops.linear(x, weight, *bias)

    def input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return self.ops.matmul(grad, weight)

    def weight_grad(self, grad: Tensor, x: Tensor) -> Tensor:
        return self.ops.matmul(grad, x, ta=True)


class Deferred(NamedTuple):
    """A weight's gradient that has yet to be computed. `weight` may come from a parameter."""

    weight: Tensor
    compute: Callable[..., Tensor]
    operands: tuple[Tensor, ...]

    def run(self, ops: Backend) -> None:
        """Give the gradient to autograd, which leaves it with the parameter like any other."""
        root = ops.apply(_Source(ops, partial(self.compute, *self.operands)), self.weight)
        ops.backward([root], [ops.zeros([1], root)])


class SplitBackward:
    """One model's switch. Layers that run while it is on leave their weights' gradients to it."""

    def __init__(self, ops: Backend) -> None:
        self.ops, self.is_on = ops, False
        self.deferred: list[Deferred] = []

    @contextmanager
    def on(self) -> Iterator[None]:
        self.is_on = True
        try:
            yield
        finally:
            self.is_on, self.deferred = False, []

    def take(self) -> list[Deferred]:
        """What backward passes have deferred since the last call."""
        deferred, self.deferred = self.deferred, []
        return deferred

    def applies(self, x: Tensor, weight: Tensor) -> bool:
        ops = self.ops
        if not (self.is_on and ops.is_recording() and x.ndim == 2):
            return False
        return ops.requires_grad(x) and ops.requires_grad(weight)  # or there is only one half

    def multiply(self, product: Product, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        return self.ops.uncompiled(self.ops.apply)(_InputHalf(self, product, weight), x, *bias)


@dataclass(frozen=True)
class _InputHalf:
    """Autograd does not see the weight."""

    split: SplitBackward
    product: Product
    weight: Tensor

    def forward(self, x: Tensor, *bias: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return self.product.output(x, self.split.ops.detach(self.weight), *bias), (x, *bias)

    def backward(self, grad: Tensor, x: Tensor, *bias: Tensor) -> Sequence[Tensor]:
        ops = self.split.ops
        grad, x, weight = map(ops.detach, (grad, x, self.weight))
        self.split.deferred.append(Deferred(self.weight, self.product.weight_grad, (grad, x)))
        sums = [ops.cast(ops.sum(grad, 0).reshape([-1]), each) for each in bias]
        return self.product.input_grad(grad, weight), *sums


@dataclass(frozen=True)
class _Source:
    ops: Backend
    compute: Callable[[], Tensor]

    def forward(self, weight: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return self.ops.zeros([1], weight), ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        return (self.ops.cast(self.compute(), grad),)

"""A linear layer's backward pass in two halves: its input's gradient now, and its weight's later.

The previous pipeline stage waits only for the first, so the zero-bubble schedule moves the second
to where a rank would be idle. Until then the layer's input and its output's gradient are kept.

Taken out of autograd's hands, the second half can also add straight into the step's fp32 sum of the
weight's gradients. That spares a 16-bit gradient, and a pass over memory to add it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

from polyshard.core.backend import Backend, Tensor

# (A parameter's name, a, b): adds `a.T @ b` to the sum of that parameter's gradients.
AddOuter: TypeAlias = Callable[[str, Tensor, Tensor], None]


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
    add_to_sum: Callable[..., None] | None = None  # takes the operands, in place of `compute`

    def run(self, ops: Backend) -> None:
        """Add the gradient to its sum, or else have autograd leave it with the parameter."""
        if self.add_to_sum:
            self.add_to_sum(*self.operands)
            return
        root = ops.apply(_Source(ops, partial(self.compute, *self.operands)), self.weight)
        ops.backward([root], [ops.zeros([1], root)])


class SplitBackward:
    """One model's switch. Layers that run while it is on leave their weights' gradients to it."""

    def __init__(self, ops: Backend) -> None:
        self.ops, self.is_on = ops, False
        self.deferred: list[Deferred] = []
        self._add_outer: AddOuter | None = None

    @contextmanager
    def on(self) -> Iterator[None]:
        self.is_on = True
        try:
            yield
        finally:
            self.is_on, self.deferred = False, []

    @contextmanager
    def summing(self, add_outer: AddOuter | None) -> Iterator[None]:
        """Inside it, linear layers hand the operands of their weights' gradients to `add_outer`."""
        self._add_outer = add_outer
        try:
            yield
        finally:
            self._add_outer = None

    def take(self) -> list[Deferred]:
        """What backward passes have deferred since the last call."""
        deferred, self.deferred = self.deferred, []
        return deferred

    def applies(self, x: Tensor, weight: Tensor) -> bool:
        """Whether the gradient of this weight is to be deferred."""
        return self.is_on and self._has_two_halves(x, weight)

    def _has_two_halves(self, x: Tensor, weight: Tensor) -> bool:
        ops = self.ops
        is_recorded = ops.is_recording() and x.ndim == 2
        return is_recorded and ops.requires_grad(x) and ops.requires_grad(weight)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, name: str | None) -> Tensor:
        """`Backend.linear`. `name` is that of the parameter, if `weight` is one."""
        add_to_sum = partial(self._add_outer, name) if self._add_outer and name else None
        if not ((self.is_on or add_to_sum) and self._has_two_halves(x, weight)):
            return self.ops.linear(x, weight, bias)
        half = _InputHalf(self, Matmul(self.ops), weight, add_to_sum)
        inputs = (x,) if bias is None else (x, bias)
        return self.ops.uncompiled(self.ops.apply)(half, *inputs)

    def multiply(self, product: Product, x: Tensor, weight: Tensor) -> Tensor:
        return self.ops.uncompiled(self.ops.apply)(_InputHalf(self, product, weight), x)


@dataclass(frozen=True)
class _InputHalf:
    """The product as a function of its input and bias alone. Autograd does not see the weight."""

    split: SplitBackward
    product: Product
    weight: Tensor
    add_to_sum: Callable[..., None] | None = None

    def forward(self, x: Tensor, *bias: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return self.product.output(x, self.split.ops.detach(self.weight), *bias), (x, *bias)

    def backward(self, grad: Tensor, x: Tensor, *bias: Tensor) -> Sequence[Tensor]:
        ops = self.split.ops
        grad, x, weight = map(ops.detach, (grad, x, self.weight))
        second_half = Deferred(self.weight, self.product.weight_grad, (grad, x), self.add_to_sum)
        if self.split.is_on:
            self.split.deferred.append(second_half)
        else:
            second_half.run(ops)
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

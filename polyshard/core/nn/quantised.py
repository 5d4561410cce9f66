"""A projection whose frozen matrix is held in NF4, and is dequantised for each matmul."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from polyshard.core.backend import Tensor
from polyshard.core.nn.layers import Projection
from polyshard.core.nn.products import Matmul, Operation, Wrapper
from polyshard.core.parallel.mappings import Mapping


def hold_in_nf4(layer: Projection) -> None:
    """Replace a layer's weight by an unfilled one of packed rows, unless it has one already."""
    sharding = layer.shardings["weight"]
    if not sharding.in_nf4:
        layer.product = Nf4Product(layer, columns=layer.weight.shape[1])
        layer.shardings["weight"] = replace(sharding, in_nf4=True)
        layer.weight = layer.allocate("weight")


class Nf4Product(Wrapper):
    """The product with packed rows, which it dequantises to the type of the other operand."""

    def __init__(self, layer: Projection, columns: int) -> None:
        super().__init__(layer.product)
        self.ops, self.columns = layer.ops, columns

    def __call__(
        self, operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        assert isinstance(operation, Matmul)
        return self.inner(_Dequantising(self, operation), x, weight, bias)

    def matrix(self, weight: Tensor, like: Tensor) -> Tensor:
        return self.ops.dequantise(self.inner.matrix(weight, like), self.columns, like)

    def operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return x, self.matrix(weight, x)


@dataclass(frozen=True)
class _Dequantising(Operation):
    """A matmul as a linear map of its input. It keeps neither that nor the dequantised matrix."""

    product: Nf4Product
    matmul: Matmul

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ops, multiply = self.product.ops, partial(self._multiply, weight)
        linear = Mapping(partial(multiply, tb=True), partial(multiply, tb=False))
        y = ops.apply(linear, x)
        return y if bias is None else y + ops.cast(bias, y)

    def _multiply(self, packed: Tensor, x: Tensor, tb: bool) -> Tensor:
        ops, columns, segments = self.product.ops, self.product.columns, self.matmul.segments
        if segments is None:
            return ops.nf4_matmul(x, packed, columns, tb)
        return ops.nf4_grouped_matmul(x, packed, columns, segments, tb)

"""The matmuls of a backend on a CPU, by the C kernel where the framework's own BLAS is slower.

The choice depends on the processor and the shapes alone. One made by timing would change results
from run to run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from polyshard.backends.cpu import kernels, training_kernels
from polyshard.backends.cpu.calling import HAS_WIDE_VECTORS, CallsC, Computed
from polyshard.backends.cpu.program import Launch
from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.kernels.grouped import Segments
from polyshard.core.machine.devices import cpu_has

_FEW_ROWS = 16  # up to here, a product's time goes into reading the weight
# Below these, a launch costs more than it saves.
_LEAST_WORK = 1 << 24  # multiply-adds
_LEAST_WEIGHT = 1 << 16  # values, in a product with few rows


class CpuProducts(CallsC):
    """Dense and grouped matmuls in C. Those that C leaves go to the next base class."""

    # MKL leaves AMD's AVX-512 unused, and is slow there to pack a long, transposed operand.
    has_slow_blas: ClassVar[bool] = cpu_has("AuthenticAMD")

    @property
    def multiplies_in_c(self) -> bool:
        """Whether large matmuls go to C, when nothing is in the way."""
        return HAS_WIDE_VECTORS and self.has_slow_blas and not (self.on_gpu or self.is_plain)

    @property
    def has_mixed_matmul(self) -> bool:
        return (self.multiplies_in_c and not self.obstacle_to_c()) or super().has_mixed_matmul

    def matmul(self, a: Tensor, b: Tensor, *, ta: bool = False, tb: bool = False) -> Tensor:
        y = self._product(a, b, ta=ta, tb=tb)
        return super().matmul(a, b, ta=ta, tb=tb) if y is None else y  # type: ignore[safe-super]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self._product(x, weight, ta=False, tb=True, bias=bias)
        return super().linear(x, weight, bias) if y is None else y

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        y = self._product(x, weight, ta=False, tb=True, total=total)
        return super().add_linear(total, x, weight) if y is None else y

    def add_outer(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return total if self._added_outer(total, a, b) else super().add_outer(total, a, b)

    def sum_outer(self, total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        if total is not None:
            return total if self._added_outer(total, a, b) else super().sum_outer(total, a, b)
        if self._suits_c(a, b, ta=True):
            out = self.filled_in_c(_outer, [a.shape[1], b.shape[1]], self.in_fp32, a, b)
            if out is not None:
                return out
        return super().sum_outer(total, a, b)

    def grouped_matmul(self, x: Tensor, stack: Tensor, segments: Segments, tb: bool) -> Tensor:
        def launch(out: Array, x: Array, stack: Array) -> Launch | None:
            matrices = _matrices(stack, len(segments))
            matrices = matrices.swapaxes(1, 2) if tb else matrices
            return training_kernels.grouped_matmul(out, x, matrices, segments.bounds)

        if self.multiplies_in_c and not self.obstacle_to_c():
            width = stack.shape[0] // len(segments) if tb else stack.shape[1]
            if (out := self.filled_in_c(launch, [x.shape[0], width], x, x, stack)) is not None:
                return out
        return super().grouped_matmul(x, stack, segments, tb)

    def grouped_outer(self, a: Tensor, b: Tensor, segments: Segments) -> Tensor:
        def launch(out: Array, a: Array, b: Array) -> Launch | None:
            matrices = _matrices(out, len(segments))
            return training_kernels.grouped_outer(matrices, a, b, segments.bounds)

        if self.multiplies_in_c and not self.obstacle_to_c():
            shape = [len(segments) * a.shape[1], b.shape[1]]
            if (out := self.filled_in_c(launch, shape, a, a, b)) is not None:
                return out
        return super().grouped_outer(a, b, segments)

    def _suits_c(self, a: Tensor, b: Tensor, *, ta: bool) -> bool:
        if not self.multiplies_in_c or self.obstacle_to_c() or not 2 <= a.ndim == b.ndim <= 3:
            return False
        rows, weight = a.shape[-1 if ta else -2], math.prod(b.shape)
        return bool(weight >= _LEAST_WEIGHT if rows <= _FEW_ROWS else rows * weight >= _LEAST_WORK)

    def _added_outer(self, total: Tensor, a: Tensor, b: Tensor) -> bool:
        if not self._suits_c(a, b, ta=True):
            return False
        self.finish_queued_work()  # which may yet read `total`
        return self.run_in_c(_outer, total, a, b, total)

    def _product(
        self,
        a: Tensor,
        b: Tensor,
        *,
        ta: bool,
        tb: bool,
        bias: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor | None:
        """Return `a @ b + bias + total` with its gradient, or None if the framework should."""

        def launch(out: Array, a: Array, b: Array, *terms: Array | None) -> Launch | None:
            if any(x is not None and x.dtype != a.dtype for x in terms):
                return None
            a, b = a.swapaxes(-1, -2) if ta else a, b.swapaxes(-1, -2) if tb else b
            if a.ndim == 3:  # only `matmul` takes stacks, and it has no other terms
                return training_kernels.batched_matmul(out, a, b)
            by_dots = kernels.linear(out, a, b.T, *terms) if len(a) <= _FEW_ROWS else None
            return by_dots or training_kernels.matmul(out, a, b, *terms)

        if not self._suits_c(a, b, ta=ta):
            return None
        operands = a, b, bias, total
        shape = [*a.shape[:-2], a.shape[-1 if ta else -2], b.shape[-2 if tb else -1]]
        out = self.filled_in_c(launch, shape, a, *operands)
        if out is None or not self.is_recording():
            return out
        wanted = [x is not None and self.requires_grad(x) for x in operands]
        if not any(wanted):
            return out
        saved = [x for x, is_needed in ((b, wanted[0]), (a, wanted[1])) if is_needed]
        backward = _ProductGradients(self, ta, tb, wanted)
        function = Computed([(out, saved)], backward, has_second_derivative=True)
        inputs = [x for x, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
        return self.apply(function, *inputs)


@dataclass(frozen=True)
class _ProductGradients:
    """The backward pass of `a @ b + bias + total`, for those of the four that are `wanted`."""

    ops: Backend
    ta: bool
    tb: bool
    wanted: Sequence[bool]

    def __call__(self, grad: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        matmul, ta, tb, grads = self.ops.matmul, self.ta, self.tb, []
        if self.wanted[0]:
            b = saved[0]
            grads.append(matmul(b, grad, ta=tb, tb=True) if ta else matmul(grad, b, tb=not tb))
        if self.wanted[1]:
            a = saved[-1]
            grads.append(matmul(grad, a, ta=True, tb=ta) if tb else matmul(a, grad, ta=not ta))
        if self.wanted[2]:
            grads.append(self.ops.sum(grad, 0).reshape([-1]))
        if self.wanted[3]:
            grads.append(grad)
        return grads


def _outer(out: Array, a: Array, b: Array, total: Array | None = None) -> Launch | None:
    return training_kernels.matmul(out, a.T, b, None, total)


def _matrices(stack: Array, count: int) -> Array:
    """Return a view of the matrices that lie one below another in `stack`."""
    return stack.reshape(count, -1, stack.shape[1])  # splitting an axis never copies

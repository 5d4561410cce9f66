"""A backend whose tensors are only shapes. Running a block on it shows what the block costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from polyshard.core.attention.call import Call
from polyshard.core.attention.kernel import Kernel, Needs
from polyshard.core.backend import Array, Backend, Function, Shape
from polyshard.core.base.kernels import Softmax
from polyshard.core.group import Group, Solo
from polyshard.core.job import Job
from polyshard.core.shapes.mesh import Blueprint

ITEM_SIZES = {"fp32": 4, "bf16": 2, "fp16": 2}


@dataclass
class Ledger:
    live: int = 0  # bytes of all tensors
    peak: int = 0
    saved: list[Sketch] = field(default_factory=list)  # what autograd would keep alive
    sent: float = 0  # bytes


class Sketch:
    def __init__(self, ops: Sketcher, shape: Sequence[int], dtype: int, base: Any = None) -> None:
        """`dtype` is the size of an item. With a `base` it is a view, and takes no memory."""
        self.ops, self.shape, self.dtype, self.base = ops, tuple(map(int, shape)), dtype, base
        self.ndim, self.nbytes = len(shape), math.prod(self.shape) * dtype
        if base is None:
            ops.ledger.live += self.nbytes
            ops.ledger.peak = max(ops.ledger.peak, ops.ledger.live)

    def __del__(self) -> None:
        if self.base is None:
            self.ops.ledger.live -= self.nbytes

    def like(self, shape: Sequence[int] | None = None, *, view: bool = False) -> Sketch:
        return Sketch(
            self.ops, self.shape if shape is None else shape, self.dtype, self if view else None
        )

    def reshape(self, shape: Sequence[int]) -> Sketch:
        rest = math.prod(self.shape) // abs(math.prod(shape))
        return self.like([rest if size == -1 else size for size in shape], view=True)

    def __getitem__(self, index: Any) -> Sketch:
        return self.like(np.broadcast_to(False, self.shape)[index].shape, view=True)

    def __add__(self, other: Any) -> Sketch:
        return self.like(np.broadcast_shapes(self.shape, getattr(other, "shape", ())))

    def __iadd__(self, other: Any) -> Sketch:
        return self

    def __mul__(self, other: Any) -> Sketch:
        if isinstance(other, Sketch):
            self.ops.save(self, other)
        return self.__add__(other)

    def __neg__(self) -> Sketch:
        return self.like()

    __radd__ = __sub__ = __rsub__ = __ge__ = __gt__ = __le__ = __lt__ = __add__
    __rmul__ = __truediv__ = __rtruediv__ = __pow__ = __mul__


class Sketcher(Blueprint):
    linear, rms_norm, rope = Backend.linear, Backend.rms_norm, Backend.rope
    constant, accumulate = Backend.constant, Backend.accumulate
    is_plain = False

    class Module:
        training = True

        def __call__(self, *inputs: Any) -> Any:
            return cast(Any, self).forward(*inputs)

    def __init__(self, job: Job, on_gpu: bool, is_fused: bool) -> None:
        super().__init__(job)
        self.is_fused = is_fused
        self.on_gpu, self.ledger, self.recording = on_gpu, Ledger(), True
        self.backward_passes: list[tuple[Function, Sketch, Sequence[Sketch]]] = []
        self.gelu = self.gelu_tanh = self.relu = self.silu = self.exp = self._unary
        self.log = self.rsqrt = self.softmax = self._unary

    def save(self, *xs: Sketch) -> None:
        if self.recording:
            self.ledger.saved += xs

    def new_group(self, ranks: Sequence[int]) -> Group:
        return _Counting(cast(Backend, self), ranks)

    def attention_kernels(self) -> Sequence[Kernel]:
        return (_Fused(cast(Backend, self)),)

    def parameter(self, shape: Shape, precision: str) -> Any:
        return Sketch(self, shape, ITEM_SIZES[precision], base=self)

    def uncompiled(self, function: Any) -> Any:
        return function

    def apply(self, function: Function, *inputs: Sketch) -> Sketch:
        self.recording = False
        output, saved = function.forward(*inputs)
        self.recording = True
        self.save(*saved)
        self.backward_passes.append(
            (function, Sketch(self, output.shape, output.dtype, self), saved)
        )
        return cast(Sketch, output)

    def is_recording(self) -> bool:
        return True

    def requires_grad(self, x: Sketch) -> bool:
        return True

    def detach(self, x: Sketch) -> Sketch:
        return x

    def host(self, x: Array) -> Array:
        return x

    def tensor(self, values: Array, like: Sketch) -> Sketch:
        return Sketch(
            self, values.shape, like.dtype if values.dtype.kind == "f" else values.itemsize
        )

    def tensors(self, arrays: Sequence[Array], like: Sketch) -> list[Sketch]:
        return [self.tensor(array, like) for array in arrays]

    def arange(self, count: int, like: Sketch) -> Sketch:
        return Sketch(self, [count], 8)

    def zeros(self, shape: Sequence[int], like: Sketch) -> Sketch:
        return like.like(shape)

    def cast(self, x: Sketch, like: Sketch) -> Sketch:
        return x if x.dtype == like.dtype else like.like(x.shape)

    def widen(self, x: Sketch) -> Sketch:
        return x if x.dtype == 4 else Sketch(self, x.shape, 4)

    def concat(self, xs: Sequence[Sketch], dim: int) -> Sketch:
        return xs[0].like(_resized(xs[0], dim, sum(x.shape[dim] for x in xs)))

    def split(self, x: Sketch, sizes: Sequence[int], dim: int) -> list[Sketch]:
        return [x.like(_resized(x, dim, size), view=True) for size in sizes]

    def permute(self, x: Sketch, dims: Sequence[int]) -> Sketch:
        return x.like([x.shape[dim] for dim in dims], view=True)

    def take_rows(self, x: Sketch, index: Sketch) -> Sketch:
        return x.like([*index.shape, *x.shape[1:]])

    def put_rows(self, x: Sketch, index: Sketch, rows: Sketch) -> Sketch:
        return x

    def sum(self, x: Sketch, dim: int) -> Sketch:
        return x.like(_resized(x, dim, 1))

    max = sum

    def matmul(self, a: Sketch, b: Sketch, *, ta: bool = False, tb: bool = False) -> Sketch:
        self.save(a, b)
        rows = [*a.shape[:-2], a.shape[-1]] if ta else a.shape[:-1]
        return a.like([*rows, b.shape[-2 if tb else -1]])

    def add_outer(self, total: Sketch, a: Sketch, b: Sketch) -> Sketch:
        return total

    def sum_outer(self, total: Sketch | None, a: Sketch, b: Sketch) -> Any:
        if not self.is_fused:
            return Backend.sum_outer(cast(Backend, self), total, a, b)
        return total or Sketch(self, [a.shape[1], b.shape[1]], 4)

    def scale(self, x: Sketch, factor: Sketch, like: Sketch) -> Any:
        if self.is_fused:
            return like.like(x.shape)
        return Backend.scale(cast(Backend, self), x, factor, like)

    def dropout_mask(self, *arguments: Any) -> Any:
        return (
            Sketch.like if self.is_fused else Backend.dropout_mask(cast(Backend, self), *arguments)
        )

    def cross_entropy(self, logits: Sketch, targets: Sketch, softmax: Softmax, wanted: bool) -> Any:
        if not self.is_fused:
            return Backend.cross_entropy(cast(Backend, self), logits, targets, softmax, wanted)
        losses = Sketch(self, [logits.shape[0], 1], 4)
        return softmax.combine(losses, losses)[0] if softmax.combine else losses, logits.like()

    def layer_norm(self, x: Sketch, *rest: Any) -> Sketch:
        return self._unary(x)

    dropout = layer_norm

    def swiglu(self, x: Sketch) -> Sketch:
        self.save(x)
        return x.like(_resized(x, -1, x.shape[-1] // 2))

    def _unary(self, x: Sketch) -> Sketch:
        self.save(x)
        return x.like()


def _resized(x: Sketch, dim: int, size: int) -> list[int]:
    return [size if i == dim % x.ndim else old for i, old in enumerate(x.shape)]


class _Fused(Kernel):
    """Like every real kernel, it keeps its inputs and its output, and no scores."""

    name = "sketch"

    def limits(self, needs: Needs) -> dict[str, bool]:
        return {}

    def __call__(self, call: Call) -> Sketch:
        cast(Sketcher, self.ops).save(call.q, call.k, call.v, out := call.q.like())
        return cast(Sketch, out)


def ring(ranks: int) -> float:
    """The share of a whole tensor that each rank sends in a ring's gather or scatter."""
    return (ranks - 1) / ranks


class _Counting(Solo):
    def _count(self, nbytes: float) -> None:
        cast(Sketcher, self.backend).ledger.sent += nbytes * ring(self.size)

    def all_reduce(self, x: Sketch) -> Sketch:
        self._count(2 * x.nbytes)
        return x

    def all_gather(self, x: Sketch) -> Sketch:
        self._count(self.size * x.nbytes)
        return x.like([self.size, *x.shape])

    def begin_reduce_scatter(self, x: Sketch) -> Any:
        self._count(x.nbytes)
        return lambda: x.like(x.shape[1:])

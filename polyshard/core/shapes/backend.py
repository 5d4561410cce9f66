"""The contract on tensors that are only shapes.

Building a model on it checks a layout, and shows what any rank would hold, before a process starts.
Running a block on it shows the memory, the traffic and the FLOPs that the block costs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import ml_dtypes  # noqa: F401  (gives NumPy its bfloat16)
import numpy as np

from polyshard.core.attention.blockwise import Blockwise
from polyshard.core.attention.call import Call
from polyshard.core.attention.kernel import WIDEST_FLASH_HEAD, Kernel
from polyshard.core.backend import DTYPES, Array, Backend, Function, Shape, Tensor
from polyshard.core.group import Group
from polyshard.core.job import Job
from polyshard.core.kernels.cross_entropy import SoftmaxOptions
from polyshard.core.kernels.divergence import DivergenceOptions
from polyshard.core.kernels.documents import CHUNK, Documents
from polyshard.core.kernels.grouped import Segments
from polyshard.core.kernels.nf4 import matrices_at_once
from polyshard.core.kernels.recurrence import Operands
from polyshard.core.parallel.layout import Layout
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.random.dropout_masks import Keys
from polyshard.core.shapes.tensor import Ledger, Node, ShapeGroup, ShapeTensor, Storage


def shape_mesh(
    layout: Layout | None = None, rank: int = 0, device: str = "cuda", is_fused: bool = False
) -> Mesh:
    """Return the mesh of one rank of `layout`, on the shape backend."""
    layout = layout or Layout()
    return Mesh.of(ShapeBackend(Job(rank, layout.size), device, is_fused), layout)


class ShapeModule:
    training = True

    def __call__(self: Any, *inputs: Any, **named: Any) -> Any:
        return self.forward(*inputs, **named)

    def named_children(self) -> list[tuple[str, ShapeModule]]:
        return [item for item in vars(self).items() if isinstance(item[1], ShapeModule)]

    def named_parameters(self) -> Iterator[tuple[str, ShapeTensor]]:
        yield from (item for item in vars(self).items() if isinstance(item[1], ShapeTensor))
        for prefix, child in self.named_children():
            yield from ((f"{prefix}.{name}", x) for name, x in child.named_parameters())

    def eval(self) -> None:
        self.training = False
        for _, child in self.named_children():
            child.eval()


class ShapeBackend(Backend):
    """A backend whose ledger counts memory and work. Parameters and their gradients take no memory
    there, and every value reads as 1.

    Experts are taken to get equal shares of the tokens.
    """

    name = "shapes"
    Module: ClassVar[type] = ShapeModule
    tensor_class: ClassVar[type[ShapeTensor]] = ShapeTensor

    def __init__(self, job: Job, device: str, is_fused: bool = False) -> None:
        super().__init__(job, device)
        self.is_fused, self.ledger = is_fused, Ledger()

    def version(self) -> str:
        return "1"

    def gpus(self) -> list[str]:
        return ["shapes"]

    def precisions(self) -> list[str]:
        return list(DTYPES)

    def new_group(self, ranks: Sequence[int]) -> Group:
        return ShapeGroup(self, ranks)

    def parameter(self, shape: Shape, precision: str = "fp32") -> Tensor:
        x = self.tensor_class(self.ledger, shape, DTYPES[precision], Storage(self.ledger, 0))
        return self.detach(x, requires_grad=True)

    def byte_parameter(self, shape: Shape) -> Tensor:
        return self.tensor_class(self.ledger, shape, np.uint8, Storage(self.ledger, 0))

    def freeze(self, parameter: Tensor) -> None:
        parameter.node = None

    # Autograd

    def apply(self, function: Function, *inputs: Tensor) -> Tensor:
        with self.no_grad():
            output, saved = function.forward(*inputs)
        return output.detached().made_from(*inputs, saved=saved, function=function)

    def backward(self, outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        """Run the hand-written gradients. The framework's own are taken to need no temporaries."""
        pending, seen = [x.node for x in outputs], set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += node.parents
                node.is_reached = not node.parents
                if node.function:
                    with self.no_grad():
                        node.function.backward(node.grad, *node.saved)

    @contextmanager
    def no_grad(self) -> Iterator[None]:
        before, self.ledger.is_recording = self.ledger.is_recording, False
        try:
            yield
        finally:
            self.ledger.is_recording = before

    def is_recording(self) -> bool:
        return self.ledger.is_recording

    def detach(self, x: Tensor, *, requires_grad: bool = False) -> Tensor:
        x = x.detached()
        x.node = Node(x.weightless()) if requires_grad else None
        return x

    def requires_grad(self, x: Tensor) -> bool:
        return x.node is not None

    def grad(self, x: Tensor) -> Tensor | None:
        return x.node.grad if x.node and x.node.is_reached else None

    def set_grad(self, x: Tensor, grad: Tensor | None) -> None:
        if x.node:
            x.node.is_reached = grad is not None

    # Tensors

    def tensor(self, values: Array, like: Tensor | None = None) -> Tensor:
        dtype = like.dtype if like and values.dtype.kind == "f" else values.dtype
        return self.tensor_class(self.ledger, values.shape, dtype)

    def numpy(self, x: Tensor) -> Array:
        return np.full(x.shape, x.values, self.widen(x).dtype)

    def overwrite(self, x: Tensor, values: Tensor) -> None:
        if x.shape != values.shape:
            raise ValueError(f"cannot write {values.shape} over {x.shape}")

    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return like.new(shape)

    def cast(self, x: Tensor, like: Tensor) -> Tensor:
        return x if x.dtype == like.dtype else like.new(x.shape).made_from(x)

    def widen(self, x: Tensor) -> Tensor:
        return x.new(dtype=np.float32).made_from(x) if x.dtype.itemsize == 2 else x

    def concat(self, xs: Sequence[Tensor], dim: int) -> Tensor:
        return xs[0].new(_resized(xs[0], dim, sum(x.shape[dim] for x in xs))).made_from(*xs)

    def split(self, x: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
        return [x.view(_resized(x, dim, size)) for size in sizes]

    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        return x.view([x.shape[dim] for dim in dims])

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor:
        return x.new([*index.shape, *x.shape[1:]]).made_from(x)

    def put_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return x

    def sum(self, x: Tensor, dim: int) -> Tensor:
        return x.new(_resized(x, dim, 1)).made_from(x)

    max = sum

    def histogram(self, ids: Tensor, bins: int) -> Tensor:
        counts = ids.new([bins])
        counts.values = np.diff(np.arange(bins + 1) * ids.shape[0] // bins)
        return counts

    def sort(self, x: Tensor) -> Tensor:
        return x.new()

    def argsort(self, x: Tensor) -> Tensor:
        return x.new(dtype=np.int64)

    def argmax(self, x: Tensor) -> Tensor:
        return x.new([x.shape[0], 1], np.int64)

    cumsum = sort

    def exp(self, x: Tensor) -> Tensor:
        return x.new().made_from(x, saved=[x])

    log = rsqrt = tanh = sigmoid = softmax = relu = silu = gelu = gelu_tanh = exp

    def matmul(self, a: Tensor, b: Tensor, *, ta: bool = False, tb: bool = False) -> Tensor:
        rows = [*a.shape[:-2], a.shape[-1]] if ta else a.shape[:-1]
        saved = [x for x, other in ((a, b), (b, a)) if other.node]  # so none for a frozen weight
        self._count(a, b, columns := b.shape[-2 if tb else -1])
        return a.new([*rows, columns]).made_from(a, b, saved=saved)

    def _count(self, a: Tensor, b: Tensor, columns: int) -> None:
        flops, ledger = 2 * math.prod(a.shape) * columns, self.ledger
        ledger.flops += flops
        if ledger.is_recording:  # each operand's gradient takes one more matmul
            ledger.owed_flops += flops * len([x for x in (a, b) if x.node])

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return x.new().made_from(x, weight, bias, saved=[x])

    def dropout(self, x: Tensor, p: float, seed: int) -> Tensor:
        return self.exp(x)

    # Kernels that need fewer temporaries than their plain forms: everywhere, or if `is_fused`

    def add_outer(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        self._count(a, b, b.shape[1])
        return total

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        self._count(x, weight, weight.shape[0])
        return total.detached().made_from(total, x, weight, saved=[x, weight])

    def grouped_matmul(self, x: Tensor, stack: Tensor, segments: Segments, tb: bool) -> Tensor:
        columns = stack.shape[0] // len(segments) if tb else stack.shape[1]
        self._count(x, stack, columns)
        return x.new([x.shape[0], columns])

    def grouped_outer(self, a: Tensor, b: Tensor, segments: Segments) -> Tensor:
        self._count(a, b, b.shape[1])
        shape = [len(segments) * a.shape[1], b.shape[1]]
        return self.tensor_class(self.ledger, shape, a.dtype, Storage(self.ledger, 0))  # a gradient

    def dequantise(self, packed: Tensor, columns: int, like: Tensor) -> Tensor:
        if self.on_gpu and not self.is_fused:
            return super().dequantise(packed, columns, like)
        return like.new([packed.shape[0], columns])

    def nf4_grouped_matmul(
        self, x: Tensor, packed: Tensor, columns: int, segments: Segments, tb: bool
    ) -> Tensor:
        height = packed.shape[0] // len(segments)
        if self.on_gpu or len(segments) <= (at_once := matrices_at_once(height, columns)):
            return super().nf4_grouped_matmul(x, packed, columns, segments, tb)
        self._count(x, packed, width := height if tb else columns)
        products = x.new([x.shape[0], width])
        x.new([at_once * height, columns])
        return products.new()

    def swiglu(self, x: Tensor) -> Tensor:
        return x.new(_resized(x, -1, x.shape[-1] // 2)).made_from(x, saved=[x])

    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents
    ) -> Tensor:
        return x.new().made_from(x, weight, bias, saved=[x])

    def recurrence(self, operands: Operands, documents: Documents) -> Tensor:
        if self.on_gpu:  # the plain form, which a library only undercuts, and in a single round
            sizes = [min(n - at, CHUNK) for n in documents.lengths for at in range(0, n, CHUNK)]
            return super().recurrence(operands, Documents(self, sizes, operands.v))
        y = operands.v.new().made_from(*operands.tensors, saved=operands.tensors)
        passes = 2 if operands.beta is None else 3  # over a state, for each token
        flops = 2 * passes * math.prod(y.shape) * operands.k.shape[2]
        self.ledger.flops += flops
        if y.node:  # its backward pass makes the states again
            self.ledger.owed_flops += 3 * flops
        return y

    def recurrence_prefill(
        self, operands: Operands, documents: Documents, states: Tensor, rows: Tensor
    ) -> Tensor:
        return self.recurrence(operands, documents)

    def sum_outer(self, total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        if not self.is_fused:
            return super().sum_outer(total, a, b)
        self._count(a, b, b.shape[1])
        return total or a.new([a.shape[1], b.shape[1]], np.float32)

    def scale(self, x: Tensor, factor: Tensor, like: Tensor) -> Tensor:
        return like.new(x.shape) if self.is_fused else super().scale(x, factor, like)

    def dropout_mask(self, keys: Keys, p: float, like: Tensor) -> Callable[[Tensor], Tensor]:
        if not self.is_fused:
            return super().dropout_mask(keys, p, like)
        return lambda x: x.new().made_from(x)

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, softmax: SoftmaxOptions, with_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        if not self.is_fused:
            return super().cross_entropy(logits, targets, softmax, with_gradient)
        losses = logits.new([logits.shape[0], 1], np.float32)
        losses = softmax.combine(losses, losses)[0] if softmax.combine else losses
        shape = _resized(logits, 1, logits.shape[1] + softmax.padding)
        return losses, logits.new(shape) if with_gradient else None

    def divergence(
        self, logits: Tensor, teachers: Tensor, options: DivergenceOptions, with_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        if not self.is_fused:
            return super().divergence(logits, teachers, options, with_gradient)
        lse = options.log_sum_exp_of_ranks(logits.new([logits.shape[0], 1], np.float32))
        shape = _resized(logits, 1, logits.shape[1] + options.padding)
        return options.sum_of_ranks(lse), logits.new(shape) if with_gradient else None

    def attention_kernels(self) -> Sequence[Kernel]:
        return (ShapeAttention(self),)


def _resized(x: ShapeTensor, dim: int, size: int) -> list[int]:
    return [size if i == dim % x.ndim else old for i, old in enumerate(x.shape)]


class ShapeAttention(Kernel):
    """An attention kernel that, like every real one, keeps its inputs and output but no scores."""

    name = "shapes"
    features = Blockwise.features

    def __call__(self, call: Call) -> Tensor:
        q, k, v = call.q, call.k, call.v
        is_too_wide = self.ops.on_gpu and q.shape[2] > WIDEST_FLASH_HEAD
        if is_too_wide and self.ops.is_recording() and k.shape[1] < q.shape[1]:
            # The other GPU kernels know no grouped heads, and keep a copy for each query head.
            k, v = (x.new(_resized(x, 1, q.shape[1])).made_from(x) for x in (k, v))
        inputs, out = (q, k, v), q.new()
        flops = 4 * math.prod(call.q.shape[1:]) * call.sequences.pairs(call.window)
        out.made_from(*inputs, call.bias, call.sinks, saved=[*inputs, out])
        out.ledger.flops += flops
        if out.node:  # its backward pass makes the scores again
            out.ledger.owed_flops += 2.5 * flops
        return out

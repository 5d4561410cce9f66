"""The operations of the backend contract, in a form that writes their work down and does none.

An operation becomes a launch of a C kernel if there is one for its operands. Otherwise a replay
leaves C for it: to NumPy, which is quickest for small work, or to the backend's own method.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import prod
from typing import Any, NoReturn

import numpy as np

from polyshard.backends.cpu import kernels
from polyshard.backends.cpu.recording import FP32, INT64, Recording, promoted
from polyshard.backends.cpu.values import Value
from polyshard.core.backend import KERNELS, Array, Backend, Function, Tensor
from polyshard.core.errors import Uncapturable
from polyshard.core.kernels.grouped import Segments
from polyshard.core.kernels.paged import Pages
from polyshard.core.kernels.picking import top_of_rows
from polyshard.core.kernels.recurrence import Operands


def _in_numpy(function: Callable[..., Array]) -> Any:
    """Return the method for an operation on one tensor, with any settings after it."""
    return lambda self, x, *settings: self.in_numpy(lambda x: function(x, *settings), x)


def _of_each_value(name: str) -> Any:
    """Return the method for the C kernel called `name`, which maps each value of one tensor."""
    return lambda self, x: self._kernel(name, self._like(x), x)


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


class Recorder(Recording):
    """Each public method here takes the place of the backend's while a step is recorded."""

    # Autograd, which records nothing, and the host, which has no part in a replay

    def apply(self, function: Function, *inputs: Tensor) -> Tensor:
        return function.forward(*map(self.value, inputs))[0]

    def detach(self, x: Tensor) -> Tensor:
        return self.value(x)

    def requires_grad(self, x: Tensor) -> bool:
        return False

    def no_autocast(self, like: Tensor) -> AbstractContextManager[Any]:
        return nullcontext()

    def tensor(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Uncapturable("it makes a tensor from values on the host")

    def numpy(self, x: Tensor) -> NoReturn:
        raise Uncapturable("it reads a tensor's values on the host")

    def overwrite(self, x: Tensor, values: Tensor) -> NoReturn:
        raise Uncapturable("it changes a tensor by other means than put_rows")

    # New tensors, types and arrangements

    def arange(self, count: int, like: Tensor) -> Tensor:
        return self.dense(self.constant(np.arange(count)))

    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return self.dense(self.constant(np.broadcast_to(np.zeros((), self.type_of(like)), shape)))

    def cast(self, x: Tensor, like: Tensor) -> Tensor:
        return self.converted(self.value(x), self.type_of(like))

    def widen(self, x: Tensor) -> Tensor:
        return self.widened(self.value(x))

    def concat(self, xs: Sequence[Tensor], dim: int) -> Tensor:
        parts = [self.value(x) for x in xs]
        sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
        shape[dim] = sum(sizes)
        out = self.new(shape, promoted([part.array.dtype for part in parts]))
        for place, part in zip(self.split(out, sizes, dim), parts, strict=True):
            self.copy(place, part)
        return out

    def split(self, x: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
        x, before = self.value(x), (slice(None),) * (dim % x.ndim)
        spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
        indices = [(*before, slice(*span)) for span in spans]
        return [x[index] for index in indices]

    def rows(self, x: Tensor, start: int, stop: int) -> Tensor:
        return self.value(x)[start:stop]

    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        x = self.value(x)
        return x.view(x.array.transpose(dims))

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor:
        x, index = self.value(x), self.value(index)
        out = self.new([*index.shape, *x.shape[1:]], x.array.dtype)
        if not self.launch(kernels.take_rows, _matrix(out), _matrix(x), index):
            self.steps.append(partial(_take_rows, out.array, x.array, index.array))
        return out

    def put_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        into, index, rows = map(self.value, (x, index, rows))
        if not self.launch(kernels.put_rows, _matrix(into), index, _matrix(rows)):
            self.steps.append(partial(into.array.__setitem__, index.array, rows.array))
        return x

    # Small work, in routers and in the sampler

    sum = _in_numpy(lambda x, dim: x.sum(dim, keepdims=True))
    max = _in_numpy(lambda x, dim: x.max(dim, keepdims=True))
    histogram = _in_numpy(lambda ids, bins: np.bincount(ids, minlength=bins))
    argsort = _in_numpy(lambda x: x.argsort(1, kind="stable"))
    argmax = _in_numpy(lambda x: x.argmax(1, keepdims=True))
    sort = _in_numpy(lambda x: np.sort(x, 1)[:, ::-1])
    cumsum = _in_numpy(lambda x: x.cumsum(1))
    log, tanh = _in_numpy(np.log), _in_numpy(np.tanh)
    softmax = _in_numpy(_softmax)
    rsqrt = _in_numpy(lambda x: 1 / np.sqrt(x))
    relu = _in_numpy(lambda x: np.maximum(x, 0))

    # Kernels

    exp, sigmoid, softplus = map(_of_each_value, ["exp", "sigmoid", "softplus"])
    silu, gelu, gelu_tanh = map(_of_each_value, ["silu", "gelu", "gelu_tanh"])

    def swiglu(self, x: Tensor) -> Tensor:
        return self._kernel("swiglu", self._like(x, x.shape[-1] // 2), x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._kernel("rms_norm", self._like(x), x, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._kernel("layer_norm", self._like(x), x, weight, bias, eps)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self._kernel("rope", self._like(x), x, cos, sin)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = self._like(x, weight.shape[0])
        if self.ops.has_faster_linear(x):
            return self.call(lambda ops, *xs: ops.linear(*xs), out, x, weight, bias)
        return self._kernel("linear", out, x, weight, bias)

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        out = self._like(total)
        if self.launch(kernels.linear, out, x, weight, None, total):
            return out
        return self.value(total) + self.linear(x, weight)

    def matmul(self, a: Tensor, b: Tensor, *, ta: bool = False, tb: bool = False) -> Tensor:
        if tb and not ta and b.ndim == 2:
            return self.linear(a, b)
        stack = np.broadcast_shapes(tuple(a.shape)[:-2], tuple(b.shape)[:-2])
        shape = [*stack, a.shape[-1 if ta else -2], b.shape[-2 if tb else -1]]
        out = self.new(shape, self.type_of(a))
        if tb and not ta and a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0]:
            triples = zip(out, self.value(a), self.value(b), strict=True)
            if all(self.launch(kernels.linear, *triple) for triple in triples):
                return out
        return self.call(lambda ops, a, b: ops.matmul(a, b, ta=ta, tb=tb), out, a, b)

    def grouped_matmul(self, x: Tensor, stack: Tensor, segments: Segments, tb: bool) -> Tensor:
        def multiply(ops: Backend, x: Tensor, stack: Tensor, counts: Tensor) -> Tensor:
            return ops.grouped_matmul(x, stack, Segments(ops, counts), tb)

        out = self._like(x, stack.shape[0] // len(segments) if tb else stack.shape[1])
        if tb and self.launch(kernels.grouped_linear, out, x, stack, segments.counts):
            return out
        return self.call(multiply, out, x, stack, segments.counts)

    def dequantise(self, packed: Tensor, columns: int, like: Tensor) -> Tensor:
        out = self.new([packed.shape[0], columns], self.type_of(like))
        if not self.launch(kernels.dequantise, out, packed):
            raise Uncapturable(f"no C kernel dequantises to {self.type_of(like)}")
        return out

    def nf4_matmul(self, x: Tensor, packed: Tensor, columns: int, tb: bool) -> Tensor:
        out = self._like(x, packed.shape[0] if tb else columns)
        if tb and not self.ops.has_faster_linear(x) and self.launch(kernels.linear, out, x, packed):
            return out
        return self.call(lambda ops, *xs: ops.nf4_matmul(*xs, columns, tb), out, x, packed)

    def nf4_grouped_matmul(
        self, x: Tensor, packed: Tensor, columns: int, segments: Segments, tb: bool
    ) -> Tensor:
        out = self._like(x, packed.shape[0] // len(segments))
        if tb and self.launch(kernels.grouped_linear, out, x, packed, segments.counts):
            return out
        return self.grouped_matmul(x, self.dequantise(packed, columns, x), segments, tb)

    def paged_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        pages: Pages,
        scale: float,
        *,
        window: int | None = None,
        softcap: float | None = None,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out, operands = self._like(q), (q, keys, values, pages.table, pages.counts, scale)
        if not self.launch(kernels.paged_attention, out, *operands, window, softcap, bias, sinks):
            raise Uncapturable(f"no C kernel attends with queries of shape {tuple(q.shape)}")
        return out

    def causal_conv_step(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, rows: Tensor
    ) -> Tensor:
        out = self._like(x)
        if self.launch_in_place(kernels.causal_conv_step, out, x, weight, bias, tails, rows):
            return out
        return KERNELS["causal_conv_step"].plain(self.ops, x, weight, bias, tails, rows)

    def recurrence_step(self, operands: Operands, states: Tensor, rows: Tensor) -> Tensor:
        out = self._like(operands.v)
        if self.launch_in_place(kernels.recurrence, out, *operands, None, states, rows):
            return out
        return KERNELS["recurrence_step"].plain(self.ops, operands, states, rows)

    def scan_logits(self, logits: Tensor, with_lse: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        shape = [logits.shape[0], 1]
        best, is_finite = self.new(shape, INT64), self.new(shape, INT64)
        lse = self.new(shape, FP32) if with_lse else None
        if not self.launch(kernels.scan_logits, best, is_finite, lse, logits):
            raise Uncapturable(f"no C kernel scans logits of {self.type_of(logits)}")
        return best, is_finite, lse

    def gumbel_max(
        self, scores: Tensor, streams: Tensor, temperature: Tensor, cutoff: Tensor | None = None
    ) -> Tensor:
        out = self.new([scores.shape[0], 1], INT64)
        return self._kernel("gumbel_max", out, scores, streams, temperature, cutoff)

    def top_values(self, x: Tensor, count: int) -> Tensor:
        return self.in_numpy(lambda x: top_of_rows(x, count), self.widen(x))

    def _like(self, x: Tensor, width: int | None = None) -> Value:
        """Return a new value with the type and shape of `x`, but for any other last dimension."""
        shape = tuple(x.shape)
        return self.new([*shape[:-1], width] if width else shape, self.type_of(x))

    def _kernel(self, name: str, out: Value, *operands: Any) -> Value:
        """Fill `out` by the C kernel called `name`, or else by the backend's method."""
        if self.launch(getattr(kernels, name), out, *operands):
            return out
        return self.call(lambda ops, *xs: getattr(ops, name)(*xs), out, *operands)


def _matrix(x: Value) -> Value:
    """Return `x` with one dimension for each row, if that needs no copy."""
    has_dense_rows = x.ndim > 2 and x.array[:1].flags.c_contiguous
    return x.reshape([len(x), prod(x.shape[1:])]) if has_dense_rows else x


def _take_rows(out: Array, x: Array, index: Array) -> None:
    out[...] = x[index]

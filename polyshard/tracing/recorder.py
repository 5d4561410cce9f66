"""A backend on symbols. Running a model's own layers on it writes their forward pass down."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polyshard.core.backend import DTYPES, Array, InferenceBackend, Shape, Tensor
from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.core.kernels.grouped import Segments
from polyshard.core.shapes.backend import ShapeModule
from polyshard.tracing.symbols import EXAMPLES, Symbol, Trace, Untraceable, in_example


class Refusal(InputError):
    """An error that already names the layer which cannot be traced."""


def recorded(what: str, function: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    """Call `function`, and turn any failure into a refusal that names `what`."""
    try:
        return function(*inputs, **named)
    except Refusal:
        raise
    except Untraceable as error:
        raise Refusal(f"{what} cannot be traced: it {error}") from error
    except Exception as error:
        raise Refusal(
            f"{what} cannot be traced: it raises {type(error).__name__} ({error}) on tensors "
            "without values; compute only with self.ops, operators, slices and reshape"
        ) from error


class _RecordedModule(ShapeModule):
    def __call__(self: Any, *inputs: Any, **named: Any) -> Any:
        what = f"{self.bound_path} ({type(self).__name__})"
        return recorded(what, self.forward, *inputs, **named)


def _keeping_shape(name: str) -> Any:
    """Return the method for an operation on one tensor, whose result has that one's shape."""
    return lambda self, x: x.call(name, x)


class Recorder(InferenceBackend):
    """A backend whose tensors are symbols. It takes a GPU's routes, which do less on the host."""

    name = "graph"
    Module = _RecordedModule

    def __init__(self) -> None:
        super().__init__(Job(), "cuda")
        self.trace = Trace()
        self._weights = itertools.count()

    def version(self) -> str:
        return "1"

    def gpus(self) -> list[str]:
        return [self.name]

    def precisions(self) -> list[str]:
        return list(DTYPES)

    def parameter(self, shape: Shape, precision: str = "fp32") -> Tensor:
        name = f"weight {next(self._weights)}"
        return self.trace.given(name, (tuple(shape),) * len(EXAMPLES), "f")

    def name_of(self, parameter: Symbol) -> str:
        """Return the name by which the program asks for a parameter."""
        name: str = self.trace.instructions[parameter.number].arguments[0]
        return name

    def freeze(self, parameter: Tensor) -> None:
        """Do nothing, since a symbol has no gradient."""

    # Between the host and the device

    def tensor(self, values: Array, like: Tensor | None = None) -> Tensor:
        x = self.trace.symbol(values)
        return x.cast(like) if like is not None and x.kind == "f" else x

    def numpy(self, x: Tensor) -> Array:
        return np.asarray(x)  # which a symbol refuses

    def overwrite(self, x: Tensor, values: Tensor) -> None:
        raise Untraceable("overwrites a tensor, and a graph keeps no state; return a new tensor")

    # New tensors, and types

    def arange(self, count: int, like: Tensor) -> Tensor:
        return like.call("arange", count, like, shape=lambda i: in_example([count], i), kind="i")

    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return like.call("zeros", list(shape), like, shape=lambda i: in_example(shape, i))

    def cast(self, x: Tensor, like: Tensor) -> Tensor:
        return x.cast(like)

    # Arranging

    def concat(self, xs: Sequence[Tensor], dim: int) -> Tensor:
        def shape(i: int) -> list[int]:
            return _resized(xs[0].shapes[i], dim, sum(x.shapes[i][dim] for x in xs))

        return xs[0].call("concat", list(xs), dim, shape=shape)

    def split(self, x: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
        before = (slice(None),) * (dim % x.ndim)
        spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
        indices = [(*before, slice(*span)) for span in spans]
        return [x[index] for index in indices]

    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        return x.call("permute", x, list(dims), shape=lambda i: [x.shapes[i][d] for d in dims])

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor:
        if index.ndim != 1:
            return self.take_rows(x, index.reshape([-1])).reshape([*index.shape, *x.shape[1:]])
        return x.call("take_rows", x, index, shape=lambda i: index.shapes[i] + x.shapes[i][1:])

    def put_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return x.call("put_rows", x, index, rows)

    # Reducing and sorting

    def sum(self, x: Tensor, dim: int) -> Tensor:
        x = x.astype(np.int64) if x.kind == "b" else x
        return x.call("sum", x, dim, shape=lambda i: _resized(x.shapes[i], dim, 1))

    def max(self, x: Tensor, dim: int) -> Tensor:
        return x.call("max", x, dim, shape=lambda i: _resized(x.shapes[i], dim, 1))

    def argmax(self, x: Tensor) -> Tensor:
        return x.call("argmax", x, shape=lambda i: _resized(x.shapes[i], 1, 1), kind="i")

    def argsort(self, x: Tensor) -> Tensor:
        return x.call("argsort", x, kind="i")

    def histogram(self, ids: Tensor, bins: int) -> Tensor:
        return self.sum(ids.reshape([-1, 1]) == self.arange(bins, ids), 0).reshape([-1])

    sort, cumsum, softmax, widen = map(_keeping_shape, ("sort", "cumsum", "softmax", "widen"))
    exp, log, rsqrt, tanh = map(_keeping_shape, ("exp", "log", "rsqrt", "tanh"))
    sigmoid, relu, silu = map(_keeping_shape, ("sigmoid", "relu", "silu"))
    gelu, gelu_tanh = map(_keeping_shape, ("gelu", "gelu_tanh"))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return x.call("layer_norm", x, weight, bias, eps)

    # Matmuls

    def matmul(self, a: Tensor, b: Tensor, *, ta: bool = False, tb: bool = False) -> Tensor:
        def shape(i: int) -> Shape:
            left, right = a.shapes[i], b.shapes[i]
            stack = np.broadcast_shapes(left[:-2], right[:-2])
            return *stack, left[-1 if ta else -2], right[-2 if tb else -1]

        return a.call("matmul", a, b, shape=shape, ta=ta, tb=tb)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        def shape(i: int) -> list[int]:
            return _resized(x.shapes[i], -1, weight.shapes[i][0])

        return x.call("linear", x, weight, bias, shape=shape)

    def grouped_matmul(self, x: Tensor, stack: Tensor, segments: Segments, tb: bool) -> Tensor:
        if not isinstance(segments, EqualSegments):
            raise Untraceable("has groups of rows whose sizes follow the data; use a SparseSpec")
        groups = len(segments)
        rows, matrices = (each.reshape([groups, -1, each.shape[1]]) for each in (x, stack))
        y = self.matmul(rows, matrices, tb=tb)
        return y.reshape([-1, y.shape[2]])


class EqualSegments(Segments):
    """Groups that all have the same number of rows."""


def _resized(shape: Shape, dim: int, size: int) -> list[int]:
    return [size if i == dim % len(shape) else old for i, old in enumerate(shape)]

"""The part of the backend contract that a traced graph calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from polyshard.core.tensors import Tensor, TensorOps


class GraphOps:
    """A backend's tensor operations, in forms that its framework can trace.

    They are the backend's own. A subclass replaces those that look at sizes or values on the host.
    """

    def __init__(self, ops: TensorOps) -> None:
        self.ops = ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)

    def __deepcopy__(self, memo: object) -> GraphOps:
        return self

    def size(self, x: Tensor, dim: int) -> Any:
        """Return the size of a dimension, in a form that follows the graph's inputs."""
        return x.shape[dim]

    def binary(self, name: str, a: Any, b: Any) -> Any:
        """Apply Python's operator of that name to tensors, sizes or numbers."""
        return getattr(operator, name)(a, b)

    def reshape(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        return x.reshape(shape)

    def index(self, x: Tensor, parts: tuple[Any, ...]) -> Tensor:
        return x[parts]

    def put_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        """Return a copy of `x` that has `rows` at `index`."""
        return self.ops.put_rows(x * 1, index, rows)

    def add_buffer(self, module: Any, name: str, x: Tensor) -> None:
        """Give a native module a constant, which moves and is saved with it."""
        getattr(module, "register_buffer", module.__setattr__)(name, x)

    def traced_by_running(self, forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Mark a module's `forward` as one that a tracer should call, and not translate."""
        return forward

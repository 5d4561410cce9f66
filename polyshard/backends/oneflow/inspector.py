"""The OneFlow `Inspector`, through which `compare_modules` reads and writes a user's module."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import oneflow as flow

from polyshard.core.backend import Array, Tensor

module_type = flow.nn.Module
tensor_type = flow.Tensor
enable_grad = flow.enable_grad
has_biased_variance = False
setting_notes: dict[str, str] = {}

_RANDOM_OPS = {
    "rand",
    "randn",
    "randint",
    "randperm",
    "bernoulli",
    "multinomial",
    "uniform",
    "normal",
}
_draws = 0


def children(layer: Any) -> dict[str, Any]:
    return dict(layer.named_children())


def tensors(layer: Any) -> Iterator[tuple[str, Tensor, bool]]:
    for name, x in {**layer._parameters, **layer._buffers}.items():
        if x is not None and name not in layer._non_persistent_buffers_set:
            yield name, x, name in layer._buffers


def is_transposed(layer: Any) -> bool:
    return False


def translate(layer: Any, settings: dict[str, Any]) -> dict[str, Any]:
    return settings  # OneFlow's settings have PyTorch's names and meanings


def tensor(values: Array, like: Tensor | None) -> Tensor:
    x = flow.tensor(np.array(values, order="C"))
    like = flow.zeros(1) if like is None else like
    return x.to(device=like.device, dtype=like.dtype if values.dtype.kind == "f" else x.dtype)


def numpy(x: Tensor) -> Array:
    return np.array((x.float() if x.dtype == flow.bfloat16 else x).detach().numpy())


def overwrite(x: Tensor, values: Array) -> None:
    with flow.no_grad():
        x.data.copy_(tensor(values, x).to(x.dtype))


def take_grad(x: Tensor) -> Tensor | None:
    if (grad := x.grad) is not None:
        x.grad = None
    return grad


def requires_grad(x: Tensor) -> bool:
    return bool(x.requires_grad)


def require_grad(x: Tensor) -> Tensor:
    return x.requires_grad_()


def random_state() -> object:
    return _draws


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Count calls of random functions, since OneFlow's random state cannot be kept.

    That state omits the generator's position, so it neither shows a draw nor undoes one. Dropout
    draws only with some arguments, and is found by its effect.
    """

    def count(frame: Any, event: str, function: Any) -> None:
        global _draws
        if event == "c_call" and function.__name__.rstrip("_") in _RANDOM_OPS:
            _draws += 1

    has_no_profiler = sys.getprofile() is None
    if has_no_profiler:
        sys.setprofile(count)
    try:
        yield
    finally:
        if has_no_profiler:
            sys.setprofile(None)

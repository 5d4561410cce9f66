"""The Paddle `Inspector`, through which `compare_modules` reads and writes a user's layer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from polyshard.core.backend import Array, Tensor

module_type = paddle.nn.Layer
tensor_type = paddle.Tensor
enable_grad = paddle.enable_grad
has_biased_variance = True
setting_notes = {
    "momentum": "as the new batch's share; Paddle's argument is 1 minus that",
    "norm_first": "which Paddle calls normalize_before",
}

# Batch norm's running statistics, which are parameters in Paddle and buffers in PyTorch.
_STATISTICS = {"_mean": "running_mean", "_variance": "running_var"}
_SETTINGS = {"axis": "dim", "ksize": "kernel_size", "data_layout": "data_format"}
_SETTINGS |= {"normalize_before": "norm_first"}
_OPPOSITES = {"exclusive": "count_include_pad", "time_major": "batch_first"}


def children(layer: Any) -> dict[str, Any]:
    # A recurrent layer's cells only hold its weights again, under other names.
    return {} if isinstance(layer, paddle.nn.layer.rnn.RNNBase) else dict(layer.named_children())


def tensors(layer: Any) -> Iterator[tuple[str, Tensor, bool]]:
    for name, x in {**layer._parameters, **layer._buffers}.items():
        if x is None or name in layer._non_persistable_buffer_names_set or not x._is_initialized():
            continue
        is_buffer = name in layer._buffers or name in _STATISTICS
        if name == "scale" and isinstance(layer, paddle.nn.layer.norm._InstanceNormBase):
            name = "weight"
        yield _STATISTICS.get(name, "weight" if name == "_weight" else name), x, is_buffer


def is_transposed(layer: Any) -> bool:
    return isinstance(layer, paddle.nn.Linear)


def translate(layer: Any, settings: dict[str, Any]) -> dict[str, Any]:
    if not any(base.__module__.startswith("paddle.nn.") for base in type(layer).__mro__[:-2]):
        return settings  # a user's own layer, whose attribute names may mean anything
    settings = {_SETTINGS.get(key, key): value for key, value in settings.items()}
    settings |= {new: not settings.pop(old) for old, new in _OPPOSITES.items() if old in settings}
    if isinstance(layer, paddle.nn.MultiHeadAttention):
        settings["batch_first"] = True
    if settings.get("momentum") is not None:  # Paddle's is the share of the old value
        settings["momentum"] = 1 - settings["momentum"]
    if isinstance(settings.get("approximate"), bool):
        settings["approximate"] = "tanh" if settings["approximate"] else "none"
    return settings | {"channels_last": settings.get("data_format", "").endswith("C")}


def tensor(values: Array, like: Tensor | None) -> Tensor:
    x = paddle.to_tensor(np.array(values, order="C"), place=None if like is None else like.place)
    dtype = paddle.get_default_dtype() if like is None else like.dtype
    return x.astype(dtype) if values.dtype.kind == "f" else x


def numpy(x: Tensor) -> Array:
    x = x.detach()
    return np.array((x.astype("float32") if x.dtype == paddle.bfloat16 else x).numpy())


def overwrite(x: Tensor, values: Array) -> None:
    x.detach().copy_(tensor(values, x).astype(x.dtype), True)


def take_grad(x: Tensor) -> Tensor | None:
    if x.stop_gradient or x.grad is None:
        return None
    if x.grad.is_selected_rows():  # as a sparse embedding gives
        dense = np.zeros(x.shape)
        np.add.at(dense, x.grad.rows(), x.grad.numpy())
        grad = tensor(dense, x)
    else:
        grad = x.grad.clone()  # clearing frees the original's memory
    x.clear_gradient(False)
    return grad


def requires_grad(x: Tensor) -> bool:
    return not x.stop_gradient and x.is_floating_point()


def require_grad(x: Tensor) -> Tensor:
    x.stop_gradient = False
    return x


def random_state() -> object:
    return [state.__getstate__() for state in paddle.get_rng_state()]


@contextmanager
def keeping_random_state() -> Iterator[None]:
    states = paddle.get_rng_state()
    try:
        yield
    finally:
        paddle.set_rng_state(states)

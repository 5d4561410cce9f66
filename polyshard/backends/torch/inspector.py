"""The PyTorch `Inspector`, through which `compare_modules` reads and writes a user's module."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from polyshard.core.backend import Array, Tensor
from polyshard.core.errors import InputError

module_type = torch.nn.Module
tensor_type = torch.Tensor
enable_grad = partial(torch.inference_mode, False)  # which undoes no_grad too
has_biased_variance = False
setting_notes: dict[str, str] = {}


def children(layer: Any) -> dict[str, Any]:
    return dict(layer.named_children())


def tensors(layer: Any) -> Iterator[tuple[str, Tensor, bool]]:
    if isinstance(layer, torch.jit.ScriptModule) or hasattr(layer, "_orig_mod"):
        raise InputError(
            "a compiled or scripted module hides its layers; compare the module as it was before"
        )
    for name, x in (layer._parameters | layer._buffers).items():
        if x is None or name in layer._non_persistent_buffers_set:
            continue
        if torch.nn.parameter.is_lazy(x) or x.is_meta:
            raise InputError(
                f"the {name} of a {type(layer).__name__} has no values yet; call a lazy module "
                "once, or build it on a real device, before you compare it"
            )
        if isinstance(layer, torch.nn.MultiheadAttention):  # whose projections are not layers
            name = name.replace("_proj_", "_proj.")
        yield name, x, name in layer._buffers


def is_transposed(layer: Any) -> bool:
    return any(base.__name__ == "Conv1D" for base in type(layer).__mro__) and hasattr(layer, "nf")


def translate(layer: Any, settings: dict[str, Any]) -> dict[str, Any]:
    if type(layer).__name__ == "RMSNorm" and getattr(layer, "eps", 0) is None:
        return settings | {"eps": torch.finfo(torch.float32).eps}
    return settings


def tensor(values: Array, like: Tensor | None) -> Tensor:
    x = torch.tensor(np.array(values, order="C"))
    like = torch.empty(0) if like is None else like
    return x.to(like.device, like.dtype if x.is_floating_point() else x.dtype)


def numpy(x: Tensor) -> Array:
    # Convert a clone, since memory that NumPy has seen can never be resized again.
    x = torch.empty(0) if x.is_meta else x.detach().cpu().to_dense().clone()
    return np.asarray((x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True))


def overwrite(x: Tensor, values: Array) -> None:
    # An expanded tensor holds each value once.
    held = tuple(slice(None if stride else 1) for stride in x.stride())
    x.data[held].copy_(tensor(values[held], x))


def take_grad(x: Tensor) -> Tensor | None:
    grad, x.grad = x.grad, None
    return grad


def requires_grad(x: Tensor) -> bool:
    return bool(x.requires_grad)


def require_grad(x: Tensor) -> Tensor:
    return x.requires_grad_()


def random_state() -> object:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus)]


def keeping_random_state() -> Any:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return torch.random.fork_rng(gpus)

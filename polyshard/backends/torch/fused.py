"""Fused GPU kernels: small functions that `torch.compile` turns into one Triton kernel each.

Each is registered as an operator, so that a profile shows its name and tensors without data can
pass through it.
"""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from polyshard.core.backend import Tensor
from polyshard.core.errors import RunError
from polyshard.core.kernels.cross_entropy import SoftmaxOptions
from polyshard.core.random.dropout_masks import Keys

FEW_ROWS = 64  # up to here, as in decoding, a compiled call costs the host more than it saves

_OPTIONS = {
    # Tile sizes chosen by timing would change the order of sums from one run to the next.
    "triton.autotune_pointwise": False,
    "dynamic_scale_rblock": False,
    "deterministic": True,
    "compile_threads": 1,  # a pool of workers takes longer to start than these take to compile
}
# Every width and type is compiled once, and a process may hold many models.
_LIMITS = {"recompile_limit": 1024, "accumulated_recompile_limit": 1024}


def obstacle(capability: tuple[int, int]) -> str | None:
    """Return the reason why this machine cannot compile for its GPU, or None if it can."""
    header = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")
    reasons = {
        "Triton needs a GPU of compute capability 7.0 or more": capability < (7, 0),
        "Triton is not installed": find_spec("triton") is None,
        "Triton needs a C compiler": not any(
            map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))
        ),
        "Triton needs Python's headers, as in python3-dev": not header.exists(),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` compiled as one graph, with options that keep its results repeatable."""
    from torch._inductor import list_options

    options = {name: value for name, value in _OPTIONS.items() if name in list_options()}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)  # type: ignore[no-any-return]


@contextmanager
def compiling(kernel: str, fix: str) -> Iterator[None]:
    """Wrap a call of a `compiled` function, to allow its many variants and explain a failure."""
    try:
        with torch._dynamo.config.patch(_LIMITS):
            yield
    except torch._dynamo.exc.TorchDynamoException as error:
        cause = repr(getattr(error, "inner_exception", error))[:300]
        raise RunError(f"{kernel} does not compile here ({cause}); {fix}") from error


@contextmanager
def launching(kernel: str, like: Tensor) -> Iterator[None]:
    """Have Triton launch on the GPU of `like`, and explain a failure to build the kernel."""
    from triton import TritonError

    try:
        with torch.cuda.device_of(like):
            yield
    except (TritonError, subprocess.CalledProcessError) as error:
        cause = repr(error)[:300]
        raise RunError(f"{kernel} does not build here ({cause}); set kernels to 'plain'") from error


def compiled_operator(schema: str, varying: int = 1) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function and registers it as an operator.

    Only the first `varying` dimensions are symbols: known widths let loads be vectorised.
    """

    def register(function: Callable[..., Any]) -> Any:
        def run(*arguments: Any) -> Any:
            inputs = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
            kernel = compiled(function)
            for x in inputs:
                for dim in range(min(varying, getattr(x, "ndim", 0))):
                    torch._dynamo.maybe_mark_dynamic(x, dim)
            name = f"the fused kernel {function.__name__}"
            with compiling(name, fix="set kernels to 'plain'"), torch.no_grad():
                return kernel(*inputs)

        name = f"polyshard::{function.__name__}"
        operator = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
        operator.register_fake(function)
        return operator

    return register


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@compiled_operator("(Tensor x) -> Tensor")
def swiglu(x: Tensor) -> Tensor:
    gate, up = wide(x).chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


@compiled_operator("(Tensor grad, Tensor x) -> Tensor")
def swiglu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate, up = wide(x).chunk(2, -1)
    sigmoid = gate.sigmoid()
    d_gate, d_up = grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid
    return torch.cat([d_gate.to(x.dtype), d_up.to(x.dtype)], -1)


@compiled_operator("(Tensor x, Tensor cos, Tensor sin, int sign) -> Tensor")
def rope(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    full = wide(x)
    swapped = full.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return (full * cos + swapped * sin * sign).to(torch.promote_types(x.dtype, cos.dtype))


@compiled_operator(
    "(Tensor x, Tensor rows, Tensor columns, Tensor threshold, float p) -> Tensor", varying=3
)
def dropout(x: Tensor, rows: Tensor, columns: Tensor, threshold: Tensor, p: float) -> Tensor:
    return (wide(x) * (rows * columns >= threshold) * (1 / (1 - p))).to(x.dtype)


@compiled_operator("(Tensor x, Tensor factor, ScalarType dtype) -> Tensor")
def scale(x: Tensor, factor: Tensor, dtype: Any) -> Tensor:
    return (wide(x) * factor).to(dtype)


def capped(logits: Tensor, cap: float) -> Tensor:
    return (wide(logits) / cap).tanh() * cap if cap else wide(logits)


@compiled_operator("(Tensor logits, float cap) -> Tensor")
def logit_moments(logits: Tensor, cap: float) -> Tensor:
    """Return each row's log-sum-exp and its mean logit under its softmax, as [rows, 2]."""
    x = capped(logits, cap)
    top = x.amax(-1, keepdim=True)
    weights = (x - top).exp()
    total = weights.sum(-1, keepdim=True)
    return torch.cat([top + total.log(), (weights * x).sum(-1, keepdim=True) / total], 1)


@compiled_operator(
    "(Tensor logits, Tensor targets, float label, float spread, float cap) -> (Tensor, Tensor)"
)
def row_statistics(
    logits: Tensor, targets: Tensor, label: float, spread: float, cap: float
) -> tuple[Tensor, Tensor]:
    """Return each row's log-sum-exp, and its expected logit under the smoothed target.

    That target puts `label` on the true token, and `spread` on every token.
    """
    x, targets = capped(logits, cap), targets[:, None]
    top = x.amax(-1, keepdim=True)
    lse = top + (x - top).exp().sum(-1, keepdim=True).log()
    column = targets.clamp(0, x.shape[1] - 1)
    expected = torch.where(column == targets, capped(logits.gather(1, column), cap), 0) * label
    return lse, expected + x.sum(-1, keepdim=True) * spread if spread else expected


@compiled_operator(
    "(Tensor logits, Tensor targets, Tensor lse, float label, float spread, float cap, int padding)"
    " -> Tensor"
)
def logits_gradient(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    label: float,
    spread: float,
    cap: float,
    padding: int,
) -> Tensor:
    """Return the gradient of cross-entropy in the logits' type, with `padding` more columns."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    x = capped(logits, cap)
    probs = (x - lse).exp() - spread
    grad = torch.where(is_target, probs - label, probs)
    grad = (grad * (1 - (x / cap).square()) if cap else grad).to(logits.dtype)
    return F.pad(grad, (0, padding)) if padding else grad


def cross_entropy(
    logits: Tensor, targets: Tensor, softmax: SoftmaxOptions, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute the loss and its gradient in two passes over the logits, in their own type.

    The ranks exchange their rows' statistics between the passes.
    """
    targets = targets - softmax.columns.start
    scalars = 1.0 - softmax.smoothing, softmax.smoothing / softmax.vocab_size, softmax.cap or 0.0
    lse, expected = row_statistics(logits, targets, *scalars)
    if softmax.combine:
        lse, expected = softmax.combine(lse, expected)
    if not with_gradient:
        return lse - expected, None
    return lse - expected, logits_gradient(logits, targets, lse, *scalars, softmax.padding)


class SwiGLU:
    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return swiglu(x), (x,)

    def backward(self, grad: Tensor, x: Tensor) -> Sequence[Tensor]:
        return (swiglu_backward(grad, x),)


@dataclass(frozen=True)
class Dropout:
    """Portable dropout that stores no mask: both passes hash it again from the keys."""

    keys: Keys
    p: float

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return dropout(x, *self.keys, self.p), ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        return (dropout(grad, *self.keys, self.p),)

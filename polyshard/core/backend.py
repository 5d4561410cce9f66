"""The backend contract: what a framework supplies, beyond the operations in `tensors.py`.

A member that is added here has a default, so that released backends keep working.
"""

from __future__ import annotations

import resource
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from types import MethodType
from typing import Any, ClassVar, NoReturn, TypeVar

import numpy as np

from polyshard.core.errors import InputError, suggest
from polyshard.core.job import Job
from polyshard.core.kernels import plain as kernels
from polyshard.core.kernels.plain import AdamStep
from polyshard.core.kernels.segments import Segments
from polyshard.core.machine.devices import choose_gpu
from polyshard.core.machine.heap import reuse_memory
from polyshard.core.random import addressed, dropout_masks
from polyshard.core.tensors import Array, Function, Shape, Tensor, TensorOps

__all__ = ["DTYPES", "AdamStep", "Array", "Backend", "Function", "Shape", "Tensor"]

T = TypeVar("T")

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}  # as all frameworks name them

# The members of `Backend` that have a plain form here, which a backend may replace by a faster one.
KERNELS = (
    *("linear", "add_outer", "sum_outer", "rms_norm", "rope", "swiglu", "dropout_mask"),
    *("cross_entropy", "scale", "accumulate", "sum_squares", "squared_norms", "adamw"),
    *("overwrite_all", "uniform", "add_linear", "grouped_matmul", "grouped_outer"),
)


class Backend(TensorOps):
    """One framework on one device. Constructing it joins the job."""

    name: ClassVar[str]
    Module: ClassVar[type]  # the native base class of every layer
    trains: ClassVar[bool] = True
    shares_gpus: ClassVar[bool] = False  # whether it honours `gpu` and `through_host`
    is_plain = False  # see `use_plain_kernels`
    is_fused = False  # whether the loss and dropout work without temporaries of their inputs' size

    def __init__(self, job: Job, device: str) -> None:
        self.job = job
        is_named = device.startswith("cuda:")
        if is_named and not self.shares_gpus:
            raise InputError(f"backend {self.name!r} cannot choose its GPU; use device 'cuda'")
        self.gpu = choose_gpu(device, job, len(self.gpus()), self.name)
        self.on_gpu = self.gpu is not None
        self.device = f"cuda:{self.gpu}" if self.on_gpu else "cpu"
        self.through_host = is_named and job.size > 1  # NCCL refuses two ranks on one GPU
        if not self.on_gpu:
            reuse_memory()
        self.capability = (0, 0)  # a backend on a GPU sets its CUDA compute capability

    def __deepcopy__(self, memo: object) -> Backend:
        return self

    # The machine

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def gpus(self) -> list[str]:
        """The name of each GPU that the framework can use."""

    def precisions(self) -> list[str]:
        """The types in which it can multiply matrices on this device."""
        least = {"fp32": (0, 0), "fp16": (7, 0), "bf16": (8, 0)}
        return [name for name, capability in least.items() if self.capability >= capability]

    def check_precision(self, precision: str, setting: str = "precision") -> None:
        if precision not in list(DTYPES):
            raise InputError(f"unknown {setting} {precision!r}; {suggest(str(precision), DTYPES)}")
        if precision not in self.precisions():
            raise InputError(
                f"{setting} is {precision!r}, in which {self.name} cannot compute on "
                f"{self.device}; use {' or '.join(map(repr, self.precisions()))}"
            )

    @property
    def uses_nccl(self) -> bool:
        return self.on_gpu and not self.through_host

    @property
    def has_mixed_matmul(self) -> bool:
        """Whether `sum_outer` adds a product of 16-bit operands into fp32 in one kernel."""
        return False

    def peak_memory(self) -> int | None:
        """The most bytes that this rank has had in use on its device, or None if it is unknown."""
        if self.on_gpu:
            return None
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

    def record_operators(self) -> AbstractContextManager[list[dict[str, Any]]]:
        """A list that on exit has the framework's own Chrome-trace events, timed from 1970."""
        return nullcontext([])

    @abstractmethod
    def new_group(self, ranks: Sequence[int]) -> Any:
        """A `Group`. Every rank of the job calls this for every group, in one order."""

    # Modules

    @abstractmethod
    def parameter(self, shape: Shape, precision: str = "fp32") -> Tensor:
        """A trainable parameter in "fp32", "bf16" or "fp16", its memory not yet written."""

    def freeze(self, parameter: Tensor) -> None:
        """From now on autograd computes no gradient for `parameter`."""
        with suppress(AttributeError):
            parameter.requires_grad = False
        if self.requires_grad(parameter):
            raise InputError(f"backend {self.name!r} cannot freeze weights; leave train.freeze out")

    def assign(self, x: Tensor, values: Array) -> None:
        self.overwrite(x, self.tensor(values, x))

    def host_type(self, x: Tensor) -> np.dtype[Any]:
        """The NumPy type in which `assign` takes the values of `x` without converting them."""
        return np.dtype(np.float32)

    def compile(self, module: Any) -> None:
        """In place, with the framework's tracing compiler."""
        raise InputError(f"{self.name} has no compiler that helps here; set train.compile to false")

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return list(module.named_children())

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which works on the host, hidden from the framework's tracing compiler."""
        return function

    def replayed(self, layer: Any) -> Callable[..., Tensor]:
        """What calls a layer in one generation's decoding steps.

        It may repeat the operations of an earlier step, and run only what is `uncompiled` anew.
        """
        return layer  # type: ignore[no-any-return]

    def no_autocast(self, like: Tensor) -> AbstractContextManager[Any]:
        """Inside it, matmuls on the device of `like` keep their operands' type."""
        return nullcontext()

    def constant(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)`, which a tracing compiler may work out once and build in."""
        return function(*arguments)

    # Randomness

    def dropout(self, x: Tensor, p: float, seed: int) -> Tensor:
        """Dropout from the framework's own generator, seeded first, or else from hashes."""
        rows = addressed.mix(seed, np.arange(np.prod(x.shape[:-1], dtype=int)))
        columns = addressed.mix(addressed.key(seed), np.arange(x.shape[-1]))
        keys = dropout_masks.send_keys(self, rows.reshape(*x.shape[:-1], 1), columns, p, x)
        return self.dropout_mask(keys, p, x)(x)

    # Kernels: composed from the operations above, and overridden where a framework has faster ones

    def use_plain_kernels(self) -> None:
        """Set the overrides aside. Attention kernels that are not the framework's own also go."""
        self.is_plain, self.is_fused = True, False
        for name in KERNELS:
            setattr(self, name, MethodType(getattr(Backend, name), self))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`weight` is [out, in] on every backend."""
        y = self.matmul(x, weight, tb=True)
        return y if bias is None else y + bias

    def add_linear(self, total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """`total + linear(x, weight)`, recorded by autograd. May overwrite `total`."""
        return total + self.linear(x, weight)

    def add_outer(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """`total + a.T @ b`. May overwrite `total`."""
        return total + self.matmul(a, b, ta=True)

    def sum_outer(self, total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        """Like `add_outer`, but the total is fp32 even if `a` and `b` have 16 bits, or is None."""
        if total is not None and total.dtype == a.dtype:
            return self.add_outer(total, a, b)
        return self.accumulate(total, self.matmul(a, b, ta=True))

    def grouped_matmul(self, x: Tensor, stack: Tensor, segments: Segments, tb: bool) -> Tensor:
        """Each group's rows of `x` times its equal share of the rows of `stack`, or with `tb`
        times the transpose of that. Needs no gradient.
        """
        height, rows = stack.shape[0] // len(segments), self.rows
        products = [
            self.matmul(rows(x, start, stop), rows(stack, i * height, (i + 1) * height), tb=tb)
            for i, (start, stop) in enumerate(segments.spans)
            if start < stop
        ]
        return self.cast(self.concat(products, 0), x)

    def grouped_outer(self, a: Tensor, b: Tensor, segments: Segments) -> Tensor:
        """Each group's `a.T @ b`, one below another. Needs no gradient."""
        zeros, rows = self.zeros([a.shape[1], b.shape[1]], a), self.rows
        products = [
            self.matmul(rows(a, start, stop), rows(b, start, stop), ta=True)
            if start < stop
            else zeros
            for start, stop in segments.spans
        ]
        return self.concat(products, 0)

    def accumulate(self, total: Tensor | None, x: Tensor) -> Tensor:
        """`total + x` in at least fp32. May overwrite `total`, or return `x` if there is none."""
        if total is None:
            return self.widen(x)
        total += self.widen(x)
        return total

    def scale(self, x: Tensor, factor: Tensor, like: Tensor) -> Tensor:
        """A matrix times an fp32 scalar, rounded once, to the type of `like`."""
        wide = self.widen(x)
        return self.cast(wide * self.cast(factor, wide), like)

    def sum_squares(self, x: Tensor) -> Tensor:
        # Not `norm` or `dot`: on a CPU they keep one running fp32 total, which is up to 7% short
        # after 30 million terms.
        return self.sum((x * x).reshape([-1]), 0)

    def squared_norms(self, xs: Sequence[Tensor]) -> Tensor:
        """A vector of the tensors' `sum_squares`, in at least fp32."""
        sums = [self.sum_squares(self.widen(x)) for x in xs]
        return self.concat([self.cast(x, sums[0]) for x in sums], 0)

    def adamw(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        means: Sequence[Tensor],
        squares: Sequence[Tensor],
        step: AdamStep,
    ) -> None:
        """Update the parameters and both moments in place. May overwrite the gradients."""
        for tensors in zip(params, grads, means, squares, strict=True):
            kernels.adamw(self, step, *tensors)

    def overwrite_all(self, xs: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """`overwrite` each tensor with values of any floating type."""
        for x, new in zip(xs, values, strict=True):
            self.overwrite(x, self.cast(new, x))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`x` is [tokens, width]."""
        return self.apply(kernels.RMSNorm(self, eps), x, weight)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate features i and i + dim/2 of [tokens, heads, dim]; see `kernels.Rope`."""
        return self.apply(kernels.Rope(self, cos, sin), x)

    def swiglu(self, x: Tensor) -> Tensor:
        """silu(gate) * up, for `x` that is the two side by side."""
        gate, up = self.split(x, [x.shape[-1] // 2] * 2, -1)
        return self.silu(gate) * up

    def dropout_mask(
        self, keys: dropout_masks.Keys, p: float, like: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """What applies one mask of portable dropout to tensors such as `like`."""
        factors = self.cast(keys.rows * keys.columns >= keys.threshold, like) * (1 / (1 - p))
        return lambda x: x * factors

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, softmax: kernels.Softmax, with_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Each row's loss, [rows, 1] in at least fp32, and its gradient in the logits' type."""
        if not (cap := softmax.cap):
            return kernels.cross_entropy(self, logits, targets, softmax, with_gradient)
        tanh = self.tanh(self.widen(logits) * (1 / cap))
        losses, grad = kernels.cross_entropy(self, tanh * cap, targets, softmax, with_gradient)
        return losses, None if grad is None else self.cast(grad * (1 - tanh * tanh), logits)

    def uniform(self, streams: Array, count: int, like: Tensor) -> Tensor:
        """`addressed.uniform` of each stream's first `count` hashes, in the type of `like`."""
        bits = addressed.mix(streams[:, None], np.arange(count))
        return self.tensor(addressed.uniform(bits), like)

    def attention_kernels(self) -> Sequence[Any]:
        """The framework's own `Kernel`s, best first. The blockwise one serves what they refuse."""
        return ()


class InferenceBackend(Backend):
    """For a framework without autograd or communication, which can leave those members out."""

    trains = False

    def new_group(self, ranks: Sequence[int]) -> NoReturn:
        raise InputError(f"backend {self.name!r} runs in one process; leave tp, pp and dp at 1")

    def apply(self, function: Function, *inputs: Tensor) -> Tensor:
        return function.forward(*inputs)[0]

    def no_grad(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def is_recording(self) -> bool:
        return False

    def requires_grad(self, x: Tensor) -> bool:
        return False

    def detach(self, x: Tensor, *, requires_grad: bool = False) -> Tensor:
        return self._refuse() if requires_grad else x

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(f"backend {self.name!r} is for inference only; train with another")

    backward = grad = set_grad = dropout = adamw = _refuse

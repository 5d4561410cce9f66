"""What a framework must supply.

Tensors are the framework's own. Code above this contract also relies on what all of them spell
alike: arithmetic and comparison operators with broadcasting, basic slicing, `.shape`, `.ndim`
and `.reshape([...])`.
"""

from __future__ import annotations

import functools
import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from polyshard.core.base import addressed, dropout_masks, host, kernels
from polyshard.core.base.devices import choose_gpu
from polyshard.core.errors import InputError, suggest

if TYPE_CHECKING:
    from polyshard.core.attention.kernel import Kernel
    from polyshard.core.group import Group
    from polyshard.core.job import Job

Tensor: TypeAlias = Any
Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
T = TypeVar("T")

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}  # as all frameworks name them

# The members of `Backend` that have a plain form here, which a backend may replace by a faster one.
KERNELS = (
    *("linear", "add_outer", "sum_outer", "rms_norm", "rope", "swiglu", "dropout_mask"),
    *("cross_entropy", "scale", "accumulate", "sum_squares", "squared_norms", "adamw"),
    *("overwrite_all", "uniform"),
)


class Function(Protocol):
    """An operation with a hand-written gradient. Its settings live on the instance."""

    @property
    def forward(self) -> Callable[..., tuple[Tensor, Sequence[Tensor]]]:
        """(*inputs) -> (output, tensors to save). Not recorded by autograd."""

    @property
    def backward(self) -> Callable[..., Sequence[Tensor]]:
        """(the output's gradient, *saved) -> a gradient for every input."""


@dataclass(frozen=True)
class AdamStep:
    """The scalars of one AdamW update, as `torch.optim.AdamW` defines it."""

    count: int  # from 1
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    grad_scale: float  # multiplies every gradient first


class Backend(ABC):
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
            host.reuse_memory()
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

    def peak_memory(self) -> int:
        """The most bytes that this rank has had in use on its device."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

    @abstractmethod
    def new_group(self, ranks: Sequence[int]) -> Group:
        """Every rank of the job calls this for every group, in one order. Members may use it."""

    # Modules

    @abstractmethod
    def parameter(self, shape: Shape, precision: str = "fp32") -> Tensor:
        """A trainable parameter in "fp32", "bf16" or "fp16", its memory not yet written."""

    @abstractmethod
    def overwrite(self, x: Tensor, values: Tensor) -> None:
        """In place, and unseen by autograd: a graph that has saved `x` finds the new values."""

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

    def constant(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(*arguments)`, which a tracing compiler may work out once and build in."""
        return function(*arguments)

    # Autograd

    @abstractmethod
    def apply(self, function: Function, *inputs: Tensor) -> Tensor:
        """Run and record `function`. It may return an input, and call `backward` in its own."""

    @abstractmethod
    def backward(self, outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def no_grad(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def is_recording(self) -> bool: ...

    @abstractmethod
    def detach(self, x: Tensor, *, requires_grad: bool = False) -> Tensor: ...

    @abstractmethod
    def requires_grad(self, x: Tensor) -> bool: ...

    def grad(self, x: Tensor) -> Tensor | None:
        return x.grad

    def take_grad(self, x: Tensor) -> Tensor | None:
        """Which leaves `x` without one."""
        if (grad := self.grad(x)) is not None:
            grad = self.detach(grad)
            self.set_grad(x, None)
        return grad

    @abstractmethod
    def set_grad(self, x: Tensor, grad: Tensor | None) -> None: ...

    # Tensors

    @abstractmethod
    def tensor(self, values: Array, like: Tensor | None = None) -> Tensor:
        """A copy of `values`, on the device of `like`, and in its type if they are floats.

        On a GPU it should go through pinned memory, so that the host does not wait for it.
        """

    def tensors(self, arrays: Sequence[Array], like: Tensor) -> list[Tensor]:
        """Arrays of int32 or int64, in one copy. The tensors may share memory."""
        joined = np.concatenate([array.reshape(-1) for array in arrays])
        parts = self.split(self.tensor(joined, like), [array.size for array in arrays], 0)
        return [
            (x if a.dtype == joined.dtype else self.cast(x, self._int32)).reshape(list(a.shape))
            for x, a in zip(parts, arrays, strict=True)
        ]

    @functools.cached_property
    def _int32(self) -> Tensor:
        return self.tensor(np.zeros(1, np.int32))

    def arange(self, count: int, like: Tensor) -> Tensor:
        """The int64 numbers below `count`, on the device of `like`."""
        return self.tensor(np.arange(count), like)

    def move(self, x: Tensor, device: str) -> Tensor:
        """`x` on "cpu" or on this backend's device. A backend that `shares_gpus` has this."""
        raise NotImplementedError

    @abstractmethod
    def numpy(self, x: Tensor) -> Array:
        """The values of `x` on the host; 16-bit floats as fp32."""

    def snapshot(self, x: Tensor) -> Callable[[], Array]:
        """Begin to copy `x` as it is now. Any thread may call the result for what `numpy` gives."""
        values = np.array(self.numpy(x))
        return lambda: values

    def host(self, x: Tensor | Array) -> Array:
        """Ids, labels or a mask on the host, wherever they were."""
        return np.asarray(x) if isinstance(x, np.ndarray | list | tuple) else self.numpy(x)

    @abstractmethod
    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor: ...

    @abstractmethod
    def cast(self, x: Tensor, like: Tensor) -> Tensor: ...

    @abstractmethod
    def widen(self, x: Tensor) -> Tensor:
        """`x` in fp32 if it is in a 16-bit type."""

    @abstractmethod
    def concat(self, xs: Sequence[Tensor], dim: int) -> Tensor: ...

    @abstractmethod
    def split(self, x: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]: ...

    @abstractmethod
    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def take_rows(self, x: Tensor, index: Tensor) -> Tensor:
        """`x[index]` for a matrix and a vector of valid indices."""

    @abstractmethod
    def put_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        """`x`, after `x[index] = rows` in place. The indices are distinct. Needs no gradient."""

    @abstractmethod
    def sum(self, x: Tensor, dim: int) -> Tensor:
        """The sum along `dim`, which stays with size 1."""

    @abstractmethod
    def max(self, x: Tensor, dim: int) -> Tensor:
        """The maximum along `dim`, which stays with size 1. Needs no gradient."""

    # These three act along the rows of a matrix, for sampling. By default the host does the work.

    def argmax(self, x: Tensor) -> Tensor:
        """The first column of each row's maximum, as [rows, 1]."""
        return self.tensor(self.numpy(x).argmax(1)[:, None], x)

    def sort(self, x: Tensor) -> Tensor:
        """Each row's values, the largest first."""
        return self.tensor(-np.sort(-self.numpy(x), 1), x)

    def cumsum(self, x: Tensor) -> Tensor:
        return self.tensor(self.numpy(x).cumsum(1), x)

    @abstractmethod
    def exp(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def log(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def rsqrt(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def softmax(self, x: Tensor) -> Tensor:
        """Along the last dimension. Values below 1e-27 need not be exact: take no log of them."""

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, *, ta: bool = False, tb: bool = False) -> Tensor:
        """`a @ b`, where `ta` and `tb` first swap the operand's last two dimensions."""

    @abstractmethod
    def relu(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def silu(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def gelu(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def gelu_tanh(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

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

    def add_outer(self, total: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """`total + a.T @ b`. May overwrite `total`."""
        return total + self.matmul(a, b, ta=True)

    def sum_outer(self, total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        """Like `add_outer`, but the total is fp32 even if `a` and `b` have 16 bits, or is None."""
        if total is not None and total.dtype == a.dtype:
            return self.add_outer(total, a, b)
        return self.accumulate(total, self.matmul(a, b, ta=True))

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
        return kernels.cross_entropy(self, logits, targets, softmax, with_gradient)

    def uniform(self, streams: Array, count: int, like: Tensor) -> Tensor:
        """`addressed.uniform` of each stream's first `count` hashes, in the type of `like`."""
        bits = addressed.mix(streams[:, None], np.arange(count))
        return self.tensor(addressed.uniform(bits), like)

    def attention_kernels(self) -> Sequence[Kernel]:
        """The framework's own, best first. The blockwise kernel serves what they refuse."""
        return ()

"""The contract on PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import functional as F

from polyshard.backends.torch import gemm, kernels
from polyshard.backends.torch.attention import SDPA, FlashAttn, Varlen, optional, seed_like
from polyshard.backends.torch.group import TorchGroup, join
from polyshard.core.attention.kernel import Kernel
from polyshard.core.backend import DTYPES, AdamStep, Array, Backend, Function, Shape, Tensor
from polyshard.core.group import Group
from polyshard.core.job import Job


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, *inputs: Tensor) -> Tensor:
        output, saved = function.forward(*inputs)
        ctx.function = function
        ctx.save_for_backward(*saved)
        return output.detach()  # a returned input would be a view that nobody may change

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return None, *ctx.function.backward(grad, *ctx.saved_tensors)


def _constant(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


# As torch.compiler.assume_constant_result does, without the seconds that it takes to import.
_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]


class TorchBackend(Backend):
    name = "torch"
    Module = torch.nn.Module

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self._flash_norms = None
        if self.on_gpu:
            torch.cuda.set_device(self.device)
            self.capability = torch.cuda.get_device_capability()
            if self.capability >= (8, 0):
                self._flash_norms = optional("flash_attn.ops.triton.layer_norm")
        if job.size > 1:
            torch.set_num_threads(job.threads)
        join(self)

    def version(self) -> str:
        return str(torch.__version__)

    def gpus(self) -> list[str]:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [torch.cuda.get_device_name(i) for i in range(count)]

    def precisions(self) -> list[str]:
        return super().precisions() if self.on_gpu else list(DTYPES)

    def peak_memory(self) -> int:
        return int(torch.cuda.max_memory_allocated()) if self.on_gpu else super().peak_memory()

    def new_group(self, ranks: Sequence[int]) -> Group:
        return TorchGroup(self, ranks)

    # Modules

    def parameter(self, shape: Shape, precision: str = "fp32") -> Tensor:
        dtype = getattr(torch, DTYPES[precision])
        return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=self.device))

    def overwrite(self, x: Tensor, values: Tensor) -> None:
        x.data.copy_(values)

    def assign(self, x: Tensor, values: Array) -> None:
        self.overwrite(x, torch.from_numpy(values))

    def compile(self, module: Any) -> None:
        module.compile()

    def uncompiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compiler.disable(function) if torch.compiler.is_compiling() else function

    def constant(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _constant(function, *arguments)

    # Autograd

    def apply(self, function: Function, *inputs: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return function.forward(*inputs)[0]
        return _Apply.apply(function, *inputs)

    def backward(self, outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        torch.autograd.backward(outputs, grads)

    def no_grad(self) -> AbstractContextManager[Any]:
        return torch.no_grad()  # type: ignore[no-any-return]

    def is_recording(self) -> bool:
        return bool(torch.is_grad_enabled())

    def detach(self, x: Tensor, *, requires_grad: bool = False) -> Tensor:
        return x.detach().requires_grad_() if requires_grad else x.detach()

    def requires_grad(self, x: Tensor) -> bool:
        return bool(x.requires_grad)

    def set_grad(self, x: Tensor, grad: Tensor | None) -> None:
        x.grad = grad

    # Tensors

    def tensor(self, values: Array, like: Tensor | None = None) -> Tensor:
        if like is None:
            return torch.tensor(values, device=self.device)
        dtype = like.dtype if values.dtype.kind == "f" else None
        return torch.tensor(values, dtype=dtype, device=like.device)

    def numpy(self, x: Tensor) -> Array:
        values: Array = self.widen(x).numpy(force=True)
        return values

    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return like.new_zeros(list(shape))

    def cast(self, x: Tensor, like: Tensor) -> Tensor:
        return x if x.dtype == like.dtype else x.to(like.dtype)

    def widen(self, x: Tensor) -> Tensor:
        return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x

    def concat(self, xs: Sequence[Tensor], dim: int) -> Tensor:
        return torch.cat(list(xs), dim)

    def split(self, x: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
        return list(x.split_with_sizes(list(sizes), dim))

    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        return x.permute(dims)

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor:
        return F.embedding(index, x)

    def put_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return x.index_copy_(0, index, rows)

    def sum(self, x: Tensor, dim: int) -> Tensor:
        return x.sum(dim, keepdim=True)

    def max(self, x: Tensor, dim: int) -> Tensor:
        return x.amax(dim, keepdim=True)

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

    def log(self, x: Tensor) -> Tensor:
        return x.log()

    def rsqrt(self, x: Tensor) -> Tensor:
        return x.rsqrt()

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def matmul(self, a: Tensor, b: Tensor, *, ta: bool = False, tb: bool = False) -> Tensor:
        a, b = a.mT if ta else a, b.mT if tb else b
        return self.linear(a, b.mT) if b.ndim == 2 else a @ b

    def relu(self, x: Tensor) -> Tensor:
        return F.relu(x)

    def silu(self, x: Tensor) -> Tensor:
        return F.silu(x)

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def dropout(self, x: Tensor, p: float, seed: int) -> Tensor:
        seed_like(x, seed)
        return F.dropout(x, p)

    def adamw(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        means: Sequence[Tensor],
        squares: Sequence[Tensor],
        step: AdamStep,
    ) -> None:
        def scalar(value: float) -> Tensor:
            return torch.full([], value, dtype=torch.float32, device=params[0].device)

        torch._fused_adamw_(
            params,
            [grad.contiguous() for grad in grads],
            means,
            squares,
            [],
            [scalar(step.count)] * len(params),
            lr=step.lr,
            beta1=step.betas[0],
            beta2=step.betas[1],
            weight_decay=step.weight_decay,
            eps=step.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=None if step.grad_scale == 1 else scalar(1 / step.grad_scale),  # a divisor
        )

    # Kernels

    linear, add_outer = staticmethod(gemm.linear), staticmethod(gemm.add_outer)

    def sum_squares(self, x: Tensor) -> Tensor:
        # Norms of rows are short enough to be accurate, and need no temporary of x's size.
        rows = torch.linalg.vector_norm(x, dim=-1) if x.ndim > 1 else x
        return super().sum_squares(rows)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if torch.compiler.is_compiling():  # which fuses the plain forms better than we can
            return F.rms_norm(x, weight.shape, weight, eps)
        if not self.on_gpu:
            if x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
                if (
                    len(x) == 1
                    and eps > 0
                    and not (torch.is_grad_enabled() or torch.jit.is_tracing())
                ):
                    return kernels.rms_norm_of_one(x, weight, eps)
                return self.apply(kernels.RMSNorm(eps), x, weight)
            return super().rms_norm(x, weight, eps)
        if self._flash_norms is not None:
            return self._flash_norms.rms_norm_fn(x, weight, None, eps=eps)
        return F.rms_norm(x, weight.shape, weight, eps)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or x.shape[0] == 1:  # for one token, calls are the cost
            return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
        return self.apply(kernels.Rope(cos, sin), x)

    def swiglu(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().swiglu(x)
        return self.apply(kernels.SwiGLU(), x)

    def attention_kernels(self) -> Sequence[Kernel]:
        return FlashAttn(self), Varlen(self), SDPA(self)

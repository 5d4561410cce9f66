"""OneFlow's own kernels, which serve on a GPU, and on a CPU wherever those in C do not."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import oneflow as flow

from polyshard.backends.oneflow.attention import Fused
from polyshard.core.attention.kernel import Kernel
from polyshard.core.backend import Backend, Tensor
from polyshard.core.kernels.updates import AdamStep


class OneFlowKernels(Backend):
    def matmul(self, a: Tensor, b: Tensor, *, ta: bool = False, tb: bool = False) -> Tensor:
        if not (a.numel() and b.numel()):
            # A product over an empty axis, such as a weight's gradient, would be left unwritten.
            return a.sum(-2 if ta else -1).unsqueeze(-1) * b.sum(-1 if tb else -2).unsqueeze(-2)
        return flow._C.matmul(a, b, transpose_a=ta, transpose_b=tb)

    @cached_property
    def _adam(self) -> Any:
        builder = flow.stateful_op("adam_update")
        return builder.Input("model").Input("model_diff").Input("m").Input("v").Build()

    def adamw(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        means: Sequence[Tensor],
        squares: Sequence[Tensor],
        step: AdamStep,
    ) -> None:
        for tensors in zip(params, grads, means, squares, strict=True):
            flow._C.dispatch_adam_update(
                self._adam,
                tensors,
                learning_rate=step.lr,
                bias_correction1=1 - step.betas[0] ** step.count,
                bias_correction2=1 - step.betas[1] ** step.count,
                scale=step.grad_scale,
                weight_decay=step.weight_decay,
                beta1=step.betas[0],
                beta2=step.betas[1],
                epsilon=step.eps,
            )

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self.on_gpu:  # it has no CPU kernel
            return flow._C.rms_norm(x, weight, tuple(weight.shape), eps)
        return super().rms_norm(x, weight, eps)

    def attention_kernels(self) -> Sequence[Kernel]:
        return (Fused(self),)

"""The kernels of an optimizer step: the gradient's norm, AdamW, and copying the new weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polyshard.core.kernels.declaration import ROWS, WIDTH, Inputs, kernel
from polyshard.core.tensors import Tensor, TensorOps


@dataclass(frozen=True)
class AdamStep:
    """The scalars of one AdamW update, as `torch.optim.AdamW` defines it."""

    count: int  # from 1
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    grad_scale: float  # multiplies every gradient first


def _check_sum_squares(ops: Any, new: Inputs) -> Sequence[Tensor]:
    return [ops.sum_squares(new(ROWS, WIDTH, in_fp32=True))]


def _check_squared_norms(ops: Any, new: Inputs) -> Sequence[Tensor]:
    return [ops.squared_norms([new(ROWS, WIDTH), new(WIDTH)])]


def _check_adamw(ops: Any, new: Inputs) -> Sequence[Tensor]:
    param, grad, mean, root = (new(ROWS, WIDTH, in_fp32=True) for _ in range(4))
    square = root * root
    step = AdamStep(count=3, lr=0.1, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1, grad_scale=0.5)
    with ops.no_grad():
        ops.adamw([param], [grad], [mean], [square], step)
    return param, mean, square


def _check_overwrite_all(ops: Any, new: Inputs) -> Sequence[Tensor]:
    """Check mixed types, as in a 16-bit model whose routers are in fp32."""
    xs = [new(ROWS, WIDTH), new(ROWS, WIDTH, in_fp32=True), new(WIDTH)]
    ops.overwrite_all(xs, [new(*x.shape, in_fp32=True) for x in xs])
    return xs


class UpdateKernels(TensorOps):
    @kernel(_check_sum_squares)
    def sum_squares(self, x: Tensor) -> Tensor:
        """Return the sum of the squares of `x`, as a vector of one value."""
        # Not `norm` or `dot`: on a CPU they keep one running fp32 total, which is up to 7% short
        # after 30 million terms.
        return self.sum((x * x).reshape([-1]), 0)

    @kernel(_check_squared_norms)
    def squared_norms(self, xs: Sequence[Tensor]) -> Tensor:
        """Return a vector of the tensors' `sum_squares`, in at least fp32."""
        sums = [self.sum_squares(self.widen(x)) for x in xs]
        return self.concat([self.cast(x, sums[0]) for x in sums], 0)

    @kernel(_check_adamw, needs_training=True)
    def adamw(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        means: Sequence[Tensor],
        squares: Sequence[Tensor],
        step: AdamStep,
    ) -> None:
        """Update the parameters and both moments in place. It may overwrite the gradients."""
        beta1, beta2 = step.betas
        for param, grad, mean, square in zip(params, grads, means, squares, strict=True):
            grad = grad * step.grad_scale
            self.overwrite(mean, mean * beta1 + grad * (1 - beta1))
            self.overwrite(square, square * beta2 + grad * grad * (1 - beta2))
            deviation = (square * (1 / (1 - beta2**step.count))) ** 0.5 + step.eps
            change = mean / deviation * (step.lr / (1 - beta1**step.count))
            self.overwrite(param, param * (1 - step.lr * step.weight_decay) - change)

    @kernel(_check_overwrite_all)
    def overwrite_all(self, xs: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        """Overwrite each tensor with new values, which may be of any floating type."""
        for x, new in zip(xs, values, strict=True):
            self.overwrite(x, self.cast(new, x))

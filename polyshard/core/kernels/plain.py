"""The contract's default kernels, composed from its plain operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from polyshard.core.indices import within
from polyshard.core.tensors import Array, Tensor, TensorOps


@dataclass(frozen=True)
class RMSNorm:
    ops: TensorOps
    eps: float

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        ops = self.ops
        wide = ops.widen(x)
        scale = ops.rsqrt(ops.sum(wide * wide, -1) * (1 / x.shape[-1]) + self.eps)
        normed = ops.cast(wide * scale, x)
        return normed * weight, (normed, ops.cast(scale, x), weight)

    def backward(
        self, grad: Tensor, normed: Tensor, scale: Tensor, weight: Tensor
    ) -> Sequence[Tensor]:
        ops, product = self.ops, grad * normed
        along = ops.matmul(product, weight.reshape([-1, 1])) * (1 / normed.shape[-1])
        return (grad * weight - normed * along) * scale, ops.sum(product, 0).reshape([-1])


@dataclass(frozen=True)
class Rope:
    """`cos` is [c, c] and `sin` is [-s, s], both [tokens, 1, dim]. The gradient turns back."""

    ops: TensorOps
    cos: Tensor
    sin: Tensor

    def forward(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        along, across = self._terms(x)
        return along + across, ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        along, across = self._terms(grad)
        return (along - across,)

    def _terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x * cos`, and `x` with its halves swapped times `sin`."""
        ops, (tokens, heads, dim) = self.ops, x.shape
        if ops.on_gpu or tokens * heads < 64:
            swapped = ops.concat(ops.split(x, [dim // 2] * 2, -1)[::-1], -1)
            return x * self.cos, swapped * self.sin

        # Paddle and OneFlow copy rows ten times as fast as they broadcast or split short ones.
        def rows(y: Tensor, width: int, index: Array) -> Tensor:
            taken = ops.take_rows(y.reshape([-1, width]), ops.tensor(index, y))
            return taken.reshape([tokens, heads, dim])

        cos, sin = (rows(t, dim, np.arange(tokens).repeat(heads)) for t in (self.cos, self.sin))
        return x * cos, rows(x, dim // 2, np.arange(2 * tokens * heads) ^ 1) * sin


@dataclass(frozen=True)
class Softmax:
    """One rank's `columns` of a softmax over `vocab_size`. A target outside them is another's."""

    columns: range
    vocab_size: int
    smoothing: float = 0.0
    # From this rank's log-sum-exps and expected logits to those of whole rows, if it has a part.
    combine: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    cap: float | None = None  # the softmax is of cap * tanh(logits / cap)
    # Columns of zeros that the caller needs after the gradient's. A kernel may write them itself.
    padding: int = 0


def cross_entropy(
    ops: TensorOps, logits: Tensor, targets: Tensor, softmax: Softmax, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """The loss is the log-sum-exp, less the logit that the smoothed label expects."""
    (rows, width), wide, smoothing = logits.shape, ops.widen(logits), softmax.smoothing
    row, (column, is_held) = ops.arange(rows, targets), within(ops, targets, softmax.columns)
    cells = row * width + column

    # The log-sum-exp comes from the largest probability, which is exact where Paddle's log_softmax
    # clamps at -64. Dividing by the sum removes the 1e-5 or so that kernels lose on a long row.
    probs = ops.softmax(wide)
    lse = ops.max(wide, -1) - ops.log(ops.max(probs, -1) / ops.sum(probs, -1))
    # Rows whose target is elsewhere take a zero, and are not multiplied by one: -inf * 0 is NaN.
    picked = [ops.zeros([1, 1], wide), ops.take_rows(wide.reshape([-1, 1]), cells)]
    expected = ops.take_rows(ops.concat(picked, 0), (row + 1) * is_held) * (1 - smoothing)
    if smoothing:
        expected = expected + ops.sum(wide, -1) * (smoothing / softmax.vocab_size)
    whole, expected = softmax.combine(lse, expected) if softmax.combine else (lse, expected)
    if not with_gradient:
        return whole - expected, None

    flat = (probs * ops.exp(lse - whole) if softmax.combine else probs).reshape([-1, 1])
    label = ops.cast(is_held, wide).reshape([-1, 1]) * (1 - smoothing)
    grad = ops.put_rows(flat, cells, ops.take_rows(flat, cells) - label).reshape([rows, width])
    if smoothing:
        grad = grad - smoothing / softmax.vocab_size
    return whole - expected, ops.cast(grad, logits)


@dataclass(frozen=True)
class AdamStep:
    """The scalars of one AdamW update, as `torch.optim.AdamW` defines it."""

    count: int  # from 1
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    grad_scale: float  # multiplies every gradient first


def adamw(
    ops: TensorOps, step: AdamStep, param: Tensor, grad: Tensor, mean: Tensor, square: Tensor
) -> None:
    (beta1, beta2), grad = step.betas, grad * step.grad_scale
    ops.overwrite(mean, mean * beta1 + grad * (1 - beta1))
    ops.overwrite(square, square * beta2 + grad * grad * (1 - beta2))
    deviation = (square * (1 / (1 - beta2**step.count))) ** 0.5 + step.eps
    change = mean / deviation * (step.lr / (1 - beta1**step.count))
    ops.overwrite(param, param * (1 - step.lr * step.weight_decay) - change)

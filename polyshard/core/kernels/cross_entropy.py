"""Cross-entropy and its gradient, over one rank's columns of the logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from polyshard.core.indices import within
from polyshard.core.joining import padded
from polyshard.core.kernels.declaration import ROWS, Inputs, kernel
from polyshard.core.tensors import Tensor, TensorOps


@dataclass(frozen=True)
class Softmax:
    """A softmax over `vocab_size` logits, of which this rank holds `columns`."""

    columns: range
    vocab_size: int
    smoothing: float = 0.0
    # Turns this rank's log-sum-exps and expected logits into those of whole rows. It is None if
    # this rank holds whole rows.
    combine: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    cap: float | None = None  # the softmax is of cap * tanh(logits / cap)
    # Columns of zeros that the caller needs after the gradient's. A kernel may write them itself.
    padding: int = 0


def _check(ops: Any, new: Inputs) -> Sequence[Tensor]:
    """Check plain logits, and then capped ones that are the first columns of a padded matrix."""
    results, targets = [], ops.tensor(new.rng.integers(0, 5003, ROWS))
    for cap, padding in ((None, 0), (5.0, 53)):
        logits = (new(ROWS, 5003 + padding) * 4)[:, :5003]
        softmax = Softmax(range(5003), 5003, 0.1, cap=cap, padding=padding)
        losses, grad = ops.cross_entropy(logits, targets, softmax, True)
        results += [losses, padded(ops, grad, 1, 5003 + padding)]
    return results


class CrossEntropyKernel(TensorOps):
    @kernel(_check)
    def cross_entropy(
        self, logits: Tensor, targets: Tensor, softmax: Softmax, with_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return each row's loss, as [rows, 1] in at least fp32, and the gradient of the logits.

        A target outside this rank's columns belongs to another rank.
        """
        cap = softmax.cap
        if not cap:
            return _uncapped(self, logits, targets, softmax, with_gradient)
        tanh = self.tanh(self.widen(logits) * (1 / cap))
        losses, grad = _uncapped(self, tanh * cap, targets, softmax, with_gradient)
        return losses, None if grad is None else self.cast(grad * (1 - tanh * tanh), logits)


def _uncapped(
    ops: TensorOps, logits: Tensor, targets: Tensor, softmax: Softmax, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute the loss as the log-sum-exp, less the logit that the smoothed label expects."""
    rows, width = logits.shape
    wide, smoothing = ops.widen(logits), softmax.smoothing
    row = ops.arange(rows, targets)
    column, is_held = within(ops, targets, softmax.columns)
    cells = row * width + column

    probs = ops.softmax(wide)
    lse = log_sum_exp(ops, wide, probs)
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


def log_sum_exp(ops: TensorOps, x: Tensor, probs: Tensor) -> Tensor:
    """Return the log-sum-exp along the last dimension of `x`, given its softmax.

    It comes from the largest probability, which is exact where Paddle's log_softmax clamps at -64.
    Dividing by the sum removes the 1e-5 or so that kernels lose on a long row.
    """
    return ops.max(x, -1) - ops.log(ops.max(probs, -1) / ops.sum(probs, -1))

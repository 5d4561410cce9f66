"""The short causal convolution of each channel that comes before a recurrence, with its SiLU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyshard.core.kernels.declaration import WIDTH, Inputs, kernel
from polyshard.core.kernels.documents import Documents, with_zero_row
from polyshard.core.tensors import Tensor, TensorOps

LENGTHS = 2, 70, 1, 64, 130  # of the documents in checks


def _check(ops: Any, new: Inputs) -> Sequence[Tensor]:
    x, weight, bias = new.leaf(sum(LENGTHS), WIDTH), new.leaf(WIDTH, 4), new.leaf(WIDTH)
    documents = Documents(ops, LENGTHS, x)
    without_bias = ops.causal_conv(new(sum(LENGTHS), 21), new(21, 3), None, documents)
    return [without_bias, *new.with_gradients(ops.causal_conv(x, weight, bias, documents))]


def _check_step(ops: Any, new: Inputs) -> Sequence[Tensor]:
    tails, rows = new(5, 3 * WIDTH), ops.tensor(np.array([3, 0, 4]))
    y = ops.causal_conv_step(new(3, WIDTH), new(WIDTH, 4), new(WIDTH), tails, rows)
    return [y, tails]


class ConvolutionKernels(TensorOps):
    """The convolution in both its uses. A weight is [channels, taps], and sums are in fp32."""

    @kernel(_check)
    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents
    ) -> Tensor:
        """Return silu(bias + the sum of weight[:, -1 - d] * x[t - d]), for [tokens, channels].

        Inputs from before a token's document are zero.
        """
        inputs = [x, weight] if bias is None else [x, weight, bias]
        return self.apply(_Convolution(self, documents), *inputs)

    @kernel(_check_step)
    def causal_conv_step(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, rows: Tensor
    ) -> Tensor:
        """Convolve the next token of each of some sequences. It needs no gradient.

        `tails[rows]` has each one's last taps - 1 inputs side by side, and moves on by a token.
        """
        channels, taps = weight.shape
        window = self.concat([self.take_rows(tails, rows), x], 1)
        self.put_rows(tails, rows, window[:, channels:])
        inputs = self.split(self.widen(window), [channels] * taps, 1)
        return self.cast(self.silu(_weighted_sum(self, inputs, weight, bias)), x)


def _weighted_sum(
    ops: TensorOps, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Return the sum of each tap's input times its weights. The earliest input comes first."""
    taps = ops.split(ops.permute(ops.widen(weight), [1, 0]), [1] * len(inputs), 0)
    total = inputs[0] * taps[0]
    for x, tap in zip(inputs[1:], taps[1:], strict=True):
        total = total + x * tap
    return total if bias is None else total + ops.widen(bias)


@dataclass(frozen=True)
class _Convolution:
    """The plain form, whose gradient saves no shifted copy of the input."""

    ops: TensorOps
    documents: Documents

    def forward(self, x: Tensor, weight: Tensor, *bias: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        total = _weighted_sum(self.ops, self._shifted(x, -1, weight.shape[1]), weight, *bias)
        return self.ops.cast(self.ops.silu(total), x), (x, weight, *bias)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> Sequence[Tensor]:
        ops, taps = self.ops, weight.shape[1]
        inputs = self._shifted(x, -1, taps)
        total = _weighted_sum(ops, inputs, weight, *bias)
        sigmoid = ops.sigmoid(total)
        d_total = ops.widen(grad) * sigmoid * (total * (1 - sigmoid) + 1)
        d_x = _weighted_sum(ops, self._shifted(d_total, +1, taps), weight)
        d_taps = [ops.sum(each * d_total, 0).reshape([-1, 1]) for each in inputs]
        d_bias = [ops.cast(ops.sum(d_total, 0).reshape([-1]), each) for each in bias]
        return [ops.cast(d_x, x), ops.cast(ops.concat(d_taps, 1), weight), *d_bias]

    def _shifted(self, x: Tensor, direction: int, taps: int) -> list[Tensor]:
        """Return each token's neighbours in one direction, the farthest first and itself last."""
        ops, wide = self.ops, self.ops.widen(x)
        padded = with_zero_row(ops, wide)
        offsets = [direction * distance for distance in range(taps - 1, 0, -1)]
        return [*(ops.take_rows(padded, self.documents.neighbours(n)) for n in offsets), wide]

"""`gumbel_max` on a GPU, as an operator that launches the kernels of `gumbel_triton.py`.

The plain form makes some thirty passes over [rows, vocabulary] in int64 and fp64. This one reads
the scores two or three times in their own type, and keeps the hashes and the noise in registers.
"""

from __future__ import annotations

import math

import torch

from polyshard.backends.torch.fused import launching
from polyshard.core.backend import Tensor

_COLUMNS = 1024  # for each program, so that one row of a large vocabulary fills a GPU


def takes(scores: Tensor) -> bool:
    """Return whether the kernels serve these scores."""
    return scores.itemsize <= 4 and scores.stride(1) == 1 and not scores.is_cpu


def _launch(scores: Tensor, streams: Tensor, temperature: Tensor, cutoff: Tensor | None) -> Tensor:
    from polyshard.backends.torch import gumbel_triton  # only a GPU's build of torch has Triton

    rows, width = scores.shape
    grid = rows, math.ceil(width / _COLUMNS)
    layout = scores.stride(0), width, _COLUMNS
    best, winners, ties = temperature.new_empty(grid), streams.new_empty(grid), None
    with launching("the sampler's kernel", scores):
        if cutoff is not None:
            cutoff, ties = cutoff.contiguous(), streams.new_empty(grid)
            gumbel_triton.count_ties[grid](scores, cutoff, ties, *layout)
            ties = ties.cumsum(1)
        inputs = scores, scores.amax(1), streams.contiguous(), temperature, cutoff, ties
        gumbel_triton.draw_in_blocks[grid](*inputs, best, winners, *layout)
    return winners.gather(1, best.argmax(1, keepdim=True))


draw = torch.library.custom_op(
    "polyshard::gumbel_max",
    _launch,
    mutates_args=(),
    schema="(Tensor scores, Tensor streams, Tensor temperature, Tensor? cutoff) -> Tensor",
)
draw.register_fake(lambda scores, streams, *_: streams.new_empty([len(scores), 1]))

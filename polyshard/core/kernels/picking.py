"""The kernels with which a sampler reads rows of logits, in whatever type they have."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from polyshard.core.kernels.cross_entropy import log_sum_exp
from polyshard.core.kernels.declaration import Inputs, kernel
from polyshard.core.kernels.noise import NoiseKernels
from polyshard.core.random import addressed
from polyshard.core.tensors import Array, Tensor

_ROWS, _VOCABULARY = 7, 5003  # in checks


def _logits(new: Inputs) -> Tensor:
    """Return logits with many ties, which are the first columns of a padded matrix."""
    return (new(_ROWS, _VOCABULARY + 53) * 4)[:, :_VOCABULARY]


def _check_scan_logits(ops: Any, new: Inputs) -> Sequence[Tensor]:
    faults = np.zeros((4, _VOCABULARY), np.float32)
    faults[1, 0], faults[2, 77], faults[3, -1] = np.nan, np.inf, -np.inf
    _, is_finite, _ = ops.scan_logits(ops.tensor(faults, new.like), False)
    return [*ops.scan_logits(_logits(new), True), is_finite]


def _check_top_values(ops: Any, new: Inputs) -> Sequence[Tensor]:
    return [ops.top_values(_logits(new), count) for count in (1, 40, _VOCABULARY)]


def _check_gumbel_max(ops: Any, new: Inputs) -> Sequence[Tensor]:
    streams = ops.tensor(addressed.splitmix64(0, np.arange(_ROWS)).view(np.int64)[:, None])
    scores = ops.relu(_logits(new))  # half of them tie at 0
    cutoffs = [None, ops.tensor(np.array([[0.0, 900.5], [4.0, np.inf]] * _ROWS)[:_ROWS])]
    return [
        ops.gumbel_max(scores, streams, ops.tensor(np.array([temperature])), cutoff)
        for temperature in (0.7, 50.0)
        for cutoff in cutoffs
    ]


class PickKernels(NoiseKernels):
    """The sampler's kernels. On a CPU they use NumPy, which is many times as fast as a framework.

    For a row with a NaN, each kernel still returns valid columns.
    """

    @kernel(_check_scan_logits)
    def scan_logits(self, logits: Tensor, with_lse: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return each row's first largest column, 1 or 0 for whether all its values are finite,
        and, if it is asked for, its log-sum-exp in fp32. Each is [rows, 1].
        """
        wide = self.widen(logits)
        if self.on_gpu:
            best = self.argmax(wide)
            is_finite = self.cast(self.sum(wide * 0, 1) < 1, best)  # or else the sum is NaN
        else:
            rows = self.numpy(wide)
            best = self.tensor(rows.argmax(1)[:, None])
            is_finite = self.tensor(np.isfinite(rows).all(1, keepdims=True).astype(np.int64))
        return best, is_finite, log_sum_exp(self, wide, self.softmax(wide)) if with_lse else None

    @kernel(_check_top_values)
    def top_values(self, x: Tensor, count: int) -> Tensor:
        """Return each row's `count` largest values in fp32, the largest first."""
        if self.on_gpu:
            return self.sort(self.widen(x))[:, :count]
        return self.tensor(top_of_rows(self.numpy(x), count))

    @kernel(_check_gumbel_max)
    def gumbel_max(
        self, scores: Tensor, streams: Tensor, temperature: Tensor, cutoff: Tensor | None = None
    ) -> Tensor:
        """Draw a column of each row from softmax(scores / temperature), as [rows, 1].

        It is the one with the largest scaled score plus Gumbel noise, in fp64. Column c has the
        c-th number of the row's stream, so rounding changes a draw only in a near tie, whereas a
        walk along the cumulative sum would have a seam at every column.

        `streams` is [rows, 1] in int64, and `temperature` [1] in fp64. `cutoff`, [rows, 2] in fp64,
        holds a floor and a quota. Only scores above the floor can be drawn, and those equal to it
        that have fewer than the quota of such before them.
        """
        if not (self.on_gpu and self.has_bit_shifts):
            keys, scale = self.numpy(streams).view(np.uint64), self.numpy(temperature)
            cutoffs = [None] * len(keys) if cutoff is None else self.numpy(cutoff)
            rows = zip(self.numpy(scores), keys, cutoffs, strict=True)
            return self.tensor(np.array([[_draw(*row, scale)] for row in rows], np.int64))
        x = self.cast(scores, temperature)
        numbers = addressed.uniform_of_tensors(self, streams, x.shape[1], x, self._hash_constants)
        noisy = (x - self.max(x, 1)) / temperature - self.log(-self.log(numbers))
        if cutoff is None:
            return self.argmax(noisy)
        floor, quota = cutoff[:, :1], cutoff[:, 1:]
        above = self.cast(x > floor, x)
        ties = self.cast(x >= floor, x) - above
        is_candidate = above + ties * self.cast(self.cumsum(ties) - 1 < quota, x)
        return self.argmax(noisy + self.log(is_candidate))

    @cached_property
    def _hash_constants(self) -> list[Tensor]:
        return [self.tensor(number) for number in addressed.device_constants()]


def top_of_rows(x: Array, count: int) -> Array:
    """Compute `top_values` on the host."""
    return np.stack([_top_of_row(row, count) for row in x])


def _top_of_row(row: Array, count: int) -> Array:
    groups = max(8 * count, 512)
    if 4 * groups < len(row):
        # At least `count` values reach the `count`-th largest of the groups' maxima, and few more.
        maxima = row[: len(row) // groups * groups].reshape(-1, groups).max(0)
        row = row[~(row < np.sort(maxima)[-count])]
    return np.sort(row)[: -count - 1 : -1]


def _draw(scores: Array, key: Array, cutoff: Array | None, temperature: Array) -> int:
    """Compute `gumbel_max` for one row on the host, where only the candidates need noise."""
    if not np.isfinite(top := scores.max()):
        return 0
    if cutoff is None:
        columns = np.arange(len(scores))
    else:
        columns = np.flatnonzero(scores >= cutoff[:1])
        is_tie = scores[columns] == cutoff[:1]
        columns = columns[~is_tie | (is_tie.cumsum() - 1 < cutoff[1])]
        if not len(columns):
            return 0
        scores = scores[columns]
    noise = np.log(-np.log(addressed.uniform(addressed.splitmix64(key, columns))))
    with np.errstate(over="ignore"):  # under a tiny temperature
        return int(columns[((scores.astype(np.float64) - top) / temperature - noise).argmax()])

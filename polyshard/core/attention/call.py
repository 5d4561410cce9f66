"""The description of one attention computation, as a kernel receives it.

Padding and packed documents need no mask here: both are gone by the time a batch is a list of
sequences, each of which attends within itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.indices import on_device
from polyshard.core.random.dropout_masks import AttentionDropout


class Bounds(NamedTuple):
    """Sequences as FlashAttention's ragged kernels take them, in int32."""

    queries: Array  # the row at which each begins, and then the number of rows
    keys: Array


@dataclass(frozen=True)
class Sequences:
    """The numbers of queries and keys in some sequences. Causal queries are the last positions."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    causal: bool = True
    staged: Bounds | None = field(default=None, compare=False)  # if they are on the device

    @property
    def needs_mask(self) -> bool:
        """Whether causality hides any key, which it does not from a lone last position."""
        return self.causal and max(self.queries) > 1

    @property
    def is_offset_causal(self) -> bool:
        """Whether a causal mask covers fewer queries than keys."""
        return self.needs_mask and self.queries != self.keys

    def effective_window(self, window: int | None) -> int | None:
        """Return `window`, or None if every sequence is too short for it to hide a key."""
        return window if window and max(self.keys) > window else None

    def pairs(self, window: int | None = None) -> int:
        """Count the pairs of a query and a key that it sees."""

        def triangle(n: int) -> int:
            return (n * (n + 1) - (far := max(n - (window or n), 0)) * (far + 1)) // 2

        shapes = zip(self.queries, self.keys, strict=True)
        return sum(triangle(k) - triangle(k - q) if self.causal else q * k for q, k in shapes)

    def runs(self) -> list[tuple[int, int, int]]:
        """Return (count, queries, keys) for each run of neighbours of one shape."""
        # A loop, since a tracing compiler cannot follow `groupby` over lengths that are symbols.
        runs: list[tuple[int, int, int]] = []
        for i, (n_q, n_k) in enumerate(zip(self.queries, self.keys, strict=True)):
            is_same = i > 0 and n_q == self.queries[i - 1] and n_k == self.keys[i - 1]
            runs.append((runs.pop()[0] + 1 if is_same else 1, n_q, n_k))
        return runs

    def bounds(self) -> Bounds:
        if self.staged:
            return self.staged
        return Bounds(*(np.cumsum([0, *n], dtype=np.int32) for n in (self.queries, self.keys)))

    def over(self, source: Sequences) -> Sequences:
        """Return the sequences in which these queries see all keys of their own in `source`."""
        mine, theirs = self.staged, source.staged
        staged = theirs._replace(queries=mine.queries) if mine and theirs else None
        return Sequences(self.queries, source.keys, causal=False, staged=staged)


@dataclass(frozen=True)
class Call:
    """A request for softmax(cap(scale * q @ k.T) + bias) @ v.

    Each KV head serves consecutive query heads.
    """

    q: Tensor  # [queries, heads, dim]
    k: Tensor  # [keys, kv_heads, dim]
    v: Tensor
    sequences: Sequences
    scale: float
    # [sequences or 1, heads, queries, keys]. A shorter sequence takes the top left corner.
    bias: Tensor | None = None
    dropout: AttentionDropout | None = None
    window: int | None = None  # if causal: a query sees only this many keys, its own included
    softcap: float | None = None  # cap(s) is softcap * tanh(s / softcap), or else s
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, whose value is zero

    def runs(self, ops: Backend) -> Iterator[Dense]:
        """Yield a dense call for each run of sequences of one shape."""
        sequences, runs = self.sequences, self.sequences.runs()
        qs = _batches(ops, self.q, [(count, n_q) for count, n_q, _ in runs])
        ks, vs = (_batches(ops, x, [(n, n_k) for n, _, n_k in runs]) for x in (self.k, self.v))

        first = q_start = k_start = 0
        for i, (count, n_q, n_k) in enumerate(runs):
            bias = self.bias
            if bias is not None:
                rows = slice(first, first + count) if bias.shape[0] > 1 else slice(0, 1)
                bias = bias[rows, :, :n_q, :n_k]
            q_stop, k_stop = q_start + count * n_q, k_start + count * n_k
            dropout = self.dropout and self.dropout.of(
                count, slice(q_start, q_stop), slice(k_start, k_stop)
            )
            window = self.window if self.window and n_k > self.window else None
            causal = sequences.causal if n_q > 1 or window else False  # a constant, if traced
            options = bias, dropout, window, self.softcap, self.sinks
            yield Dense(qs[i], ks[i], vs[i], causal, self.scale, *options)
            first, q_start, k_start = first + count, q_stop, k_stop

    def bounds(self, ops: Backend) -> list[Tensor]:
        """Return the sequences' `Bounds`, on the device."""
        return [on_device(ops, array, self.q) for array in self.sequences.bounds()]


@dataclass(frozen=True)
class Dense:
    """A call on sequences of one shape, whose tensors are [batch, length, heads, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    scale: float
    bias: Tensor | None  # [batch or 1, heads, queries, keys]
    dropout: AttentionDropout | None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


def _batches(ops: Backend, x: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    parts = ops.split(x, [a * b for a, b in shapes], 0) if len(shapes) > 1 else [x]
    return [part.reshape([*shape, *x.shape[1:]]) for part, shape in zip(parts, shapes, strict=True)]

"""Calls of `paged_attention` with every option, and what they should give in fp64."""

from dataclasses import dataclass

import numpy as np

from polyshard.core.kernels.paged import PAGE, Pages
from polyshard_conformance.checks import assert_close


@dataclass(frozen=True)
class PagedCase:
    """The shapes and options of one call. `counts` has each sequence's number of keys."""

    SCALE = 0.3

    counts: tuple
    kv_heads: int = 2
    group: int = 2  # query heads for each KV head
    dim: int = 16
    is_latent: bool = False  # whether the values are the keys
    window: int | None = None
    softcap: float | None = None
    has_bias: bool = False
    has_sinks: bool = False

    def arrays(self):
        """Return q, keys, values, table, counts, bias and sinks, in values that 16 bits hold.

        The pages are shuffled, and every row of the pool that no query sees is NaN.
        """
        rng = np.random.default_rng(0)

        def normal(*shape):
            return (np.round(rng.normal(size=shape) * 32) / 64).astype(np.float32)

        size, width = len(self.counts), -(-max(self.counts) // PAGE)
        table = rng.permutation(size * width).reshape(size, width).astype(np.int32)
        keys, values = np.full([2, table.size * PAGE, self.kv_heads, self.dim], np.nan, np.float32)
        for i in range(size):
            _, rows = self._seen(table, i)
            keys[rows], values[rows] = normal(2, len(rows), self.kv_heads, self.dim)
        q = normal(size, self.kv_heads * self.group, self.dim)
        bias = normal(*q.shape[:2], width * PAGE) if self.has_bias else None
        sinks = normal(q.shape[1]) * 8 if self.has_sinks else None
        counts = np.array(self.counts, np.int32)
        return q, keys, None if self.is_latent else values, table, counts, bias, sinks

    def _seen(self, table, i):
        """Return the positions of the keys that sequence `i` sees, and their rows in the pool."""
        places = np.arange(self.counts[i])[-(self.window or 0) :]
        return places, table[i, places // PAGE] * PAGE + places % PAGE

    def reference(self):
        q, keys, values, table, _, bias, sinks = self.arrays()
        outputs = []
        for i, query in enumerate(q):
            places, rows = self._seen(table, i)
            pools = keys, keys if self.is_latent else values
            k, v = (x[rows].astype(np.float64).repeat(self.group, 1) for x in pools)
            scores = self.SCALE * np.einsum("hd,khd->hk", query, k)
            if self.softcap:
                scores = self.softcap * np.tanh(scores / self.softcap)
            weights = np.exp(scores + bias[i][:, places] if self.has_bias else scores)
            total = weights.sum(1) + (np.exp(sinks.astype(np.float64)) if self.has_sinks else 0)
            outputs.append(np.einsum("hk,khd->hd", weights / total[:, None], v))
        return np.stack(outputs)

    def check(self, ops, precision, tolerance):
        like = ops.parameter((1,), precision)
        q, keys, values, table, counts, bias, sinks = (
            x if x is None else ops.tensor(x, like) for x in self.arrays()
        )
        arguments = q, keys, keys if self.is_latent else values, Pages(ops, table, counts)
        options = {"window": self.window, "softcap": self.softcap, "bias": bias}
        if self.has_sinks:
            options["sinks"] = sinks
        with ops.no_grad():
            output = ops.paged_attention(*arguments, self.SCALE, **options)
        assert output.dtype == q.dtype
        assert_close({str(self): ops.numpy(output)}, {str(self): self.reference()}, tolerance)


CASES = [
    PagedCase((1, 16, 17, 256, 257, 600), dim=64),
    PagedCase((5, 300), kv_heads=3, group=1, dim=6),
    PagedCase((70, 290), kv_heads=1, group=20, dim=576, is_latent=True),
    PagedCase((3, 40, 41, 500), dim=24, is_latent=True, window=40),
    PagedCase((700, 90), kv_heads=1, group=7, dim=80, window=300, softcap=0.7),
    PagedCase((33, 270), dim=128, has_bias=True),
    PagedCase((9, 130), dim=33, window=1),
    PagedCase((100, 280), dim=256, window=70, softcap=2.0, has_bias=True),
    PagedCase((1, 1300), kv_heads=1, group=3, has_sinks=True),
    PagedCase((5, 70), window=32, has_sinks=True),
    PagedCase((40,), kv_heads=1, group=8, dim=512),
]

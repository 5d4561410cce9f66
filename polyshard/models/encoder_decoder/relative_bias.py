"""T5's relative positions: a learned bias for each head and bucket of distances."""

from __future__ import annotations

import math

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Sharding, Split


class RelativeBias(Module):
    """The bias that a stage's layers share: [1 or sequences, this rank's heads, queries, keys]."""

    def __init__(
        self, mesh: Mesh, heads: Split, count: int, farthest: int, two_sided: bool, std: float
    ) -> None:
        super().__init__(mesh)
        self.count = count  # of buckets
        self.farthest = farthest
        self.two_sided = two_sided
        self.weight = self.declare("weight", Sharding((count, heads.size), 1, (heads,), std=std))

    def forward(self, batch: Batch) -> Tensor:
        return self.ops.eager(self._bias)(batch)

    def _bias(self, batch: Batch) -> Tensor:
        ops = self.ops
        if batch.cache and (derive := getattr(batch.position_ids, "derive", None)):
            keys = np.arange(batch.cache.key_room())
            (buckets,) = derive(lambda at: [self._look_up(keys - at[:, None, None])])
        else:
            buckets = ops.tensor(self._look_up(_offsets(batch)), self.weight)
        rows = ops.take_rows(self.weight, buckets.reshape([-1]))
        return ops.permute(rows.reshape([*buckets.shape, -1]), [0, 3, 1, 2])

    def _look_up(self, offsets: Array) -> Array:
        """Return the `buckets` of many offsets, of which few are distinct."""
        least = offsets.min()
        return np.asarray(self.buckets(np.arange(least, offsets.max() + 1))[offsets - least])

    def buckets(self, offsets: Array) -> Array:
        """Return each offset's bucket.

        Half of a side's buckets hold one distance each, and the rest widen logarithmically.
        """
        count = self.count // 2 if self.two_sided else self.count
        side = (offsets > 0) * count if self.two_sided else 0
        distance = np.abs(offsets) if self.two_sided else np.maximum(-offsets, 0)
        exact = count // 2
        # Rounded to fp32 where transformers rounds, which decides distances on a bucket's edge.
        ratio = np.maximum(distance, exact).astype(np.float32) / np.float32(exact)
        logs = np.log(ratio.astype(np.float64)).astype(np.float32)
        wide = logs / np.float32(math.log(self.farthest / exact)) * np.float32(count - exact)
        far = np.minimum(exact + wide.astype(np.int64), count - 1)
        return np.asarray(side + np.where(distance < exact, distance, far))


def _offsets(batch: Batch) -> Array:
    """Return each key's position less each query's. Sequences without gaps share one table."""
    sequences = batch.sequences
    queries = np.split(batch.position_ids, np.cumsum(batch.lengths)[:-1])
    keys = queries if batch.cache is None else [np.arange(n) for n in sequences.keys]
    starts = {q[0] - k[0] for q, k in zip(queries, keys, strict=True)}
    if len(starts) == 1 and all(k[-1] - k[0] == len(k) - 1 for k in keys):
        queries = [starts.pop() + np.arange(max(sequences.queries))]
        keys = [np.arange(max(sequences.keys))]
    offsets = np.zeros([len(keys), max(sequences.queries), max(sequences.keys)], np.int64)
    for table, q, k in zip(offsets, queries, keys, strict=True):
        table[: len(q), : len(k)] = k - q[:, None]
    return offsets

"""Attention between a model's projections."""

from __future__ import annotations

from polyshard.core.attention.call import Call
from polyshard.core.backend import Tensor
from polyshard.core.batch import Batch
from polyshard.core.dropout import Dropout
from polyshard.core.mesh import Mesh
from polyshard.core.module import Module
from polyshard.core.sharding import Split


class DotProductAttention(Module):
    """[tokens, heads, dim] -> [tokens, heads * dim], for this rank's share of `heads`."""

    def __init__(self, mesh: Mesh, heads: Split, scale: float, dropout: float) -> None:
        super().__init__(mesh)
        self.heads = heads.ranges[mesh.tp.rank]
        self.scale = scale
        self.dropout = Dropout(mesh, dropout)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        q, k = self.ops.cast(q, v), self.ops.cast(k, v)  # under autocast, RoPE has widened them
        if batch.cache is not None:
            k, v = batch.cache.write(id(self), k, v)
        dropout = self.dropout.for_attention(batch, self.heads)
        call = Call(q, k, v, batch.sequences, self.scale, dropout=dropout)
        return self.mesh.attend(call).reshape([q.shape[0], -1])

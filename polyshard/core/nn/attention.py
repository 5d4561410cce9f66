"""Attention between a model's projections: [tokens, heads, dim] -> [tokens, heads * dim]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from polyshard.core.attention.call import Call
from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.indices import on_device
from polyshard.core.nn.dropout import Dropout
from polyshard.core.nn.layers import ColumnParallelLinear
from polyshard.core.nn.module import Module
from polyshard.core.parallel.context import Exchange, teams_of
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split


def project_heads(linear: ColumnParallelLinear, x: Tensor, dim: int) -> Sequence[Tensor]:
    """Each fused part of `linear(x)`, as [tokens, this rank's heads, dim]."""
    return [part.reshape([part.shape[0], -1, dim]) for part in linear.split(linear(x))]


class _Attention(Module):
    def __init__(
        self,
        mesh: Mesh,
        heads: Split,
        scale: float,
        dropout: float,
        causal: bool = True,
        *,
        window: int | None = None,
        softcap: float | None = None,
    ) -> None:
        super().__init__(mesh)
        if window is not None and not (causal and window > 0):
            raise InputError(f"window is {window}; it needs causal attention, and 1 key or more")
        self.heads = heads.ranges[mesh.tp.rank]
        self.scale, self.causal, self.window, self.softcap = scale, causal, window, softcap
        self.dropout = Dropout(mesh, dropout)

    def _attend(self, call: Call, masks: Sequence[Array | None]) -> Tensor:
        tokens = call.q.shape[0]
        if all(mask is None for mask in masks):
            return self.mesh.attend(call).reshape([tokens, -1])
        bias, sighted = self.ops.eager(self._as_bias)(call, masks)
        return self.mesh.attend(replace(call, bias=bias)).reshape([tokens, -1]) * sighted

    def _as_bias(self, call: Call, masks: Sequence[Array | None]) -> tuple[Tensor, Tensor]:
        """The call's bias with -inf at hidden keys, and 0 for each query that sees none, else 1."""
        ops, sequences = self.ops, call.sequences
        bias = np.zeros([len(masks), 1, max(sequences.queries), max(sequences.keys)], np.float32)
        sighted = []
        for i, shape in enumerate(zip(sequences.queries, sequences.keys, strict=True)):
            seen = np.broadcast_to(np.array(True) if (m := masks[i]) is None else m, shape)
            seen = np.tril(seen, shape[1] - shape[0]) if sequences.causal else seen
            sighted.append(seen.any(1, keepdims=True))
            bias[i, 0, : shape[0], : shape[1]][sighted[-1] & ~seen] = -np.inf
        other = ops.zeros([1, call.q.shape[1], 1, 1], call.q) if call.bias is None else call.bias
        factors = np.concatenate(sighted).astype(np.float32)
        return other + ops.tensor(bias, call.q), ops.tensor(factors, call.q)


class DotProductAttention(_Attention):
    """Within each sequence of a batch, for this rank's share of `heads`.

    With a `window`, a query sees only that many keys. `softcap` bounds the scores, by a tanh.
    """

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, bias: Tensor | None = None
    ) -> Tensor:
        # Traced, each new mix of lengths would be compiled anew.
        varies = batch.is_ragged or batch.cache is not None or self.mesh.cp.size > 1
        attend = self.ops.eager(self._forward) if varies else self._forward
        return attend(q, k, v, batch, bias)

    def _forward(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, bias: Tensor | None
    ) -> Tensor:
        # Under autocast, RoPE has widened them.
        q, k = self.ops.cast(q, v), k if k is v else self.ops.cast(k, v)
        if self.mesh.cp.size > 1 and (bias is not None or not self.causal):
            raise InputError(
                f"cp is {self.mesh.cp.size}, and context parallelism serves only causal attention "
                "without a bias; leave cp out"
            )
        if batch.context[1] > 1:
            return self._across_ranks(q, k, v, batch)
        if batch.cache is not None and self.mesh.cp.size > 1:
            return self._over_divided_cache(q, k, v, batch)
        if batch.spread is None:
            return self._within_sequences(q, k, v, batch, bias)
        ops = self.ops
        spread, computed = (on_device(ops, rows, v) for rows in (batch.spread, batch.computed))
        q, k, v = (
            ops.take_rows(x.reshape([batch.tokens, -1]), spread).reshape([-1, *x.shape[1:]])
            for x in (q, k, v)
        )
        return ops.take_rows(self._within_sequences(q, k, v, batch, bias), computed)

    def _across_ranks(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        cp, heads, kv_heads = self.mesh.cp, q.shape[1], k.shape[1]
        if (kind := (heads, kv_heads, self.window)) not in batch.exchanges:
            rows = np.arange(sum(batch.lengths)) if batch.spread is None else batch.spread
            teams, tokens = teams_of(heads, kv_heads, cp.size), (batch.lengths, np.asarray(rows))
            batch.exchanges[kind] = Exchange(cp, teams, *tokens, self.window, v)
        exchange = batch.exchanges[kind]
        sequences, mine = exchange.sequences, exchange.team.heads
        dropout = self.dropout.for_attention(
            batch, batch, self.heads[mine.start : mine.stop], exchange.share
        )
        window, masks = sequences.binding(self.window), []
        if self.window and batch.has_gaps:
            window, wholes = None, batch.window_masks(self.window)
            masks = [
                None if (mask := wholes[i]) is None else mask[np.ix_(*part)]
                for i, part in exchange.parts.items()
            ]
        q, k, v = exchange.scatter(q, k, v)
        call = Call(q, k, v, sequences, self.scale, None, dropout, window, self.softcap)
        return exchange.combine(self._attend(call, masks))

    def _over_divided_cache(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        """In generation every rank has all of a pass's tokens, and caches only its team's heads."""
        ops, cp = self.ops, self.mesh.cp
        teams = teams_of(q.shape[1], k.shape[1], cp.size)
        members = cp.size // len(teams)
        heads, kv_heads = teams[cp.rank // members]

        def own(x: Tensor) -> Tensor:
            return ops.concat([x[:, head : head + 1] for head in kv_heads], 1)

        k, v = [own(k)] * 2 if k is v else [own(k), own(v)]
        y = self._within_sequences(q[:, heads.start : heads.stop], k, v, batch, None)
        each = cp.all_gather(y)
        return ops.concat([each[rank] for rank in range(0, cp.size, members)], 1)

    def _within_sequences(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, bias: Tensor | None
    ) -> Tensor:
        sequences = batch.sequences if self.causal else replace(batch.sequences, causal=False)
        if (cache := batch.cache) is not None:
            # A bias is laid out by position, which a ring is not.
            if self.window and self.window < cache.capacity and bias is None:
                k, v, sequences = cache.slide(id(self), sequences, self.window, k, v)
            else:
                k, v = cache.write(id(self), batch.cache_rows, k, v)
        dropout = self.dropout.for_attention(batch, batch, self.heads)
        window, masks = sequences.binding(self.window), [sample.mask for sample in batch.samples]
        if self.window and batch.has_gaps:
            window, masks = None, self.ops.eager(batch.window_masks)(self.window)
        call = Call(q, k, v, sequences, self.scale, bias, dropout, window, self.softcap)
        return self._attend(call, masks)


class DotProductCrossAttention(_Attention):
    """From each sequence of `batch` to its own in `source`. `project` makes keys and values."""

    def forward(
        self, q: Tensor, project: Callable[[], Sequence[Tensor]], batch: Batch, source: Batch
    ) -> Tensor:
        if batch.cache is None:
            k, v = project()
        else:
            lengths = {sample.number: len(sample.input_ids) for sample in source.samples}
            k, v = batch.cache.once(id(self), lengths, project)
        is_ragged = batch.is_ragged or source.is_ragged
        attend = self.ops.eager(self._forward) if is_ragged else self._forward
        return attend(q, k, v, batch, source)

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, source: Batch) -> Tensor:
        sequences = batch.sequences.over(source.sequences)
        dropout = self.dropout.for_attention(batch, source, self.heads)
        call = Call(q, k, v, sequences, self.scale, dropout=dropout, softcap=self.softcap)
        return self._attend(call, [sample.cross_mask for sample in batch.samples])

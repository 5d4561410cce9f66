"""The kernel that serves any call on any backend, in memory linear in the length."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from polyshard.core.attention.call import Call, Dense
from polyshard.core.attention.kernel import FEATURES, Kernel
from polyshard.core.backend import Backend, Tensor
from polyshard.core.base.dropout_masks import Keys, send_keys

BLOCK = 128  # queries at a time, or half as many if their scores would not stay in the cache
CACHED_SCORES = 1 << 20
HIDDEN = -3e38  # added to a masked score. Unlike -inf, it can be multiplied by 0


class Blockwise(Kernel):
    name = "blockwise"
    features = frozenset(FEATURES)  # a new feature is implemented here first

    def __call__(self, call: Call) -> Tensor:
        # Traced, its loop would be unrolled for each length, which also crashes torch 2.11.
        return self.ops.uncompiled(super().__call__)(call)

    def dense(self, call: Dense) -> Tensor:
        ops = self.ops
        inputs = [ops.widen(x) for x in (call.q, call.k, call.v, call.bias) if x is not None]
        batch, queries, heads, _ = call.q.shape
        _, keys, kv_heads, _ = call.k.shape
        group, mask, p = heads // kv_heads, None, 0.0
        if drop := call.dropout:
            by_head = drop.queries.reshape(batch, queries, kv_heads, group).swapaxes(1, 2)
            rows = by_head.reshape(batch * kv_heads, -1, 1)
            columns, p = drop.keys[:, None].repeat(kv_heads, 0), drop.p
            mask = send_keys(ops, rows, columns, p, call.q)
        sizes = batch, queries, keys, kv_heads, group
        function = _Blocks(ops, *sizes, call.causal, call.scale, mask, p)
        return ops.cast(ops.apply(function, *inputs), call.q)


@dataclass(frozen=True)
class _Blocks:
    """A block of queries at a time, against only the keys that it can see.

    The backward pass computes each block's weights again. Query heads that share a KV head are
    extra rows of one matmul, so keys and values are never repeated.
    """

    ops: Backend
    batch: int
    queries: int
    keys: int
    kv_heads: int
    group: int
    causal: bool
    scale: float
    mask: Keys | None  # of dropout, for the rows of the folded queries
    p: float

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *bias: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        ops = self.ops
        q, k, v = (self._fold(x) for x in (q * self.scale, k, v))
        blocks = [
            ops.matmul(drop(weights), _first(v, weights.shape[2]))
            for _, weights, drop in self._weights(q, k, bias)
        ]
        out = ops.concat(blocks[::-1], 1) if len(blocks) > 1 else blocks[0]
        return self._unfold(out, self.queries), (q, k, v, out, *bias)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *bias: Tensor
    ) -> Sequence[Tensor]:
        ops, grad = self.ops, self._fold(grad)
        mean = ops.sum(grad * out, -1)  # of d_weights under the weights: softmax's second term
        dq, dk, dv, d_bias = [], None, None, []
        for rows, weights, drop in self._weights(q, k, bias):
            d_out, seen = grad[:, rows], weights.shape[2]
            d_scores = drop(ops.matmul(d_out, _first(v, seen), tb=True))
            d_scores -= mean[:, rows]
            d_scores *= weights
            dq.append(ops.matmul(d_scores, _first(k, seen)))
            dk = self._add(dk, ops.matmul(d_scores, q[:, rows], ta=True))
            dv = self._add(dv, ops.matmul(drop(weights), d_out, ta=True))
            d_bias += [self._bias_gradient(d_scores, b) for b in bias]
        grads = [self._unfold(ops.concat(dq[::-1], 1) * self.scale, self.queries)]
        grads += [self._unfold(dk, self.keys), self._unfold(dv, self.keys)]
        return [*grads, ops.concat(d_bias[::-1], 2)] if bias else grads

    def _weights(
        self, q: Tensor, k: Tensor, bias: Sequence[Tensor]
    ) -> Iterator[tuple[slice, Tensor, Callable[[Tensor], Tensor]]]:
        """Each block's rows of `q`, its weights over the keys it sees, and its dropout.

        The last comes first: it is the largest, so the others can reuse its memory.
        """
        ops, group = self.ops, self.group
        is_large = q.shape[0] * group * BLOCK * self.keys > CACHED_SCORES and not ops.on_gpu
        step = BLOCK // 2 if is_large else BLOCK
        future = None
        for start in reversed(range(0, self.queries, step)):
            stop = min(start + step, self.queries)
            size, rows = stop - start, slice(start * group, stop * group)
            seen = self.keys - self.queries + stop if self.causal else self.keys
            scores = ops.matmul(q[:, rows], _first(k, seen), tb=True)
            for b in bias:
                block = b[:, :, start:stop, :seen].reshape([-1, group, size, seen])
                block = ops.permute(block, [0, 2, 1, 3]).reshape([b.shape[0], -1, seen])
                scores = (scores.reshape([self.batch, -1, seen]) + block).reshape(scores.shape)
            if self.causal:
                if future is None or future.shape[1] != size:
                    future = self._future(size, q)
                mask = future
                if seen > size:
                    mask = ops.concat([ops.zeros([size * group, seen - size], q), mask], 1)
                scores += mask
            weights = ops.softmax(scores)
            del scores
            if keys := self.mask:
                its = Keys(keys.rows[:, rows], keys.columns[:, :, :seen], keys.threshold)
                yield rows, weights, ops.dropout_mask(its, self.p, weights)
            else:
                yield rows, weights, lambda x: x

    def _future(self, size: int, like: Tensor) -> Tensor:
        """The causal mask of a block against its own keys, made on the device."""
        rows, columns = self.ops.arange(size * self.group, like), self.ops.arange(size, like)
        return self.ops.cast(rows.reshape([-1, 1]) < columns * self.group, like) * HIDDEN

    def _bias_gradient(self, d_scores: Tensor, bias: Tensor) -> Tensor:
        """One block's, in the bias's own layout."""
        ops, seen = self.ops, d_scores.shape[2]
        size = d_scores.shape[1] // self.group
        grad = ops.permute(d_scores.reshape([-1, size, self.group, seen]), [0, 2, 1, 3])
        grad = grad.reshape([self.batch, -1, size, seen])
        if bias.shape[0] == 1:
            grad = ops.sum(grad, 0)
        if seen < self.keys:
            grad = ops.concat([grad, ops.zeros([*grad.shape[:3], self.keys - seen], grad)], 3)
        return grad

    def _fold(self, x: Tensor) -> Tensor:
        """[batch, length, heads, dim] -> [batch * kv_heads, length * group, dim]."""
        batch, length, _, dim = x.shape
        if length > 1:
            x = self.ops.permute(x.reshape([batch, length, self.kv_heads, -1]), [0, 2, 1, 3])
        return x.reshape([batch * self.kv_heads, -1, dim])

    def _unfold(self, x: Tensor, length: int) -> Tensor:
        dim = x.shape[-1]
        if length > 1:
            x = self.ops.permute(x.reshape([self.batch, self.kv_heads, length, -1]), [0, 2, 1, 3])
        return x.reshape([self.batch, length, -1, dim])

    def _add(self, total: Tensor | None, more: Tensor) -> Tensor:
        """The sum of two gradients, of which `more` may cover fewer keys."""
        if total is None:
            return more
        seen = more.shape[1]
        if seen == total.shape[1]:
            return total + more
        return self.ops.concat([total[:, :seen] + more, total[:, seen:]], 1)


def _first(x: Tensor, keys: int) -> Tensor:
    return x if x.shape[1] == keys else x[:, :keys]

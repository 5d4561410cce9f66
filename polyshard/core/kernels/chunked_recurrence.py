"""The plain form of the recurrence: matmuls within chunks of tokens, and a scan over the chunks.

For one head and chunk, Q, K and V have a row for each token, and S is the state that enters:

    D[i, j]   what is left at token i of that which token j <= i wrote
    e[i]      what is left at token i of S
    U         = (I + the strictly lower part of beta K K^T * D)^-1 beta (V - e K S), or else V
    output    = e Q S + (Q K^T * D) U
    next S    = e[-1] S + (D[-1] K)^T U

U is what the tokens write. Only the terms with S wait for the chunk before. All is computed in at
least fp32, and the backward pass computes the states again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from polyshard.core.joining import joined, padded
from polyshard.core.kernels.documents import Documents, with_zero_row
from polyshard.core.tensors import Tensor, TensorOps


class Operands(NamedTuple):
    """The inputs of a recurrence. Each key head serves consecutive heads."""

    q: Tensor  # [tokens, key heads, key_dim]
    k: Tensor
    v: Tensor  # [tokens, heads, value_dim]
    decay: Tensor  # [tokens, heads], the logarithm of a factor up to 1, in at least fp32
    beta: Tensor | None = None  # likewise shaped and typed. Only the delta rule has it

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self if x is not None]


@dataclass(frozen=True)
class ChunkedRecurrence:
    """The recurrence as an autograd function of `Operands.tensors`."""

    ops: TensorOps
    documents: Documents

    def forward(self, *tensors: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        with self.ops.no_autocast(tensors[0]):
            chunked = _Chunked(self.ops, self.documents, Operands(*tensors))
            return chunked.output(chunked.scan()), tensors

    def backward(self, grad: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        with self.ops.no_autocast(grad):
            return _Chunked(self.ops, self.documents, Operands(*tensors)).gradients(grad)

    def resume(self, operands: Operands, states: Tensor, rows: Tensor) -> Tensor:
        """Go on from `states[rows]`, and leave each document's last state there."""
        ops, chunks = self.ops, self.documents.chunks
        with ops.no_autocast(states):
            chunked = _Chunked(ops, self.documents, operands)
            scan = chunked.scan(ops.take_rows(ops.take_rows(states, rows), chunks.order))
            last = scan.last.reshape([rows.shape[0], -1])
            ops.put_rows(states, rows, ops.take_rows(last, chunks.ranks))
            return chunked.output(scan)


class _Scan(NamedTuple):
    entering: Tensor  # S of each chunk
    written: Tensor  # U
    last: Tensor  # the state after each document


class _Chunked:
    """One call's operands in chunks. Every tensor is [chunks x heads, rows, columns]."""

    def __init__(self, ops: TensorOps, documents: Documents, operands: Operands) -> None:
        self.ops, self.chunks, self.operands = ops, documents.chunks, operands
        self.heads = operands.v.shape[1]
        self.q, self.k, self.v, decay, *beta = map(self._cut, operands.tensors)
        self.beta = beta[0] if beta else None
        self.identity, self.lower, self.below, self.corners = documents.masks(self.v)

        # Each entry of D sums its own decays. A difference of two running sums would lose the
        # digits of a weak decay that follows strong ones.
        so_far = self.lower * _transposed(decay)
        self.d = ops.exp(self._times(so_far, self.below)) * self.lower
        self.e = ops.exp(ops.sum(so_far, 2))
        self.d_last, self.e_last = _transposed(self.d[:, -1:]), self.e[:, -1:]
        self.scores = ops.matmul(self.q, self.k, tb=True) * self.d
        self.kept_keys = self.k * self.d_last

    # The forward pass

    def scan(self, initial: Tensor | None = None) -> _Scan:
        """Carry the states through the rounds, from zeros or from `initial`."""
        ops, shape = self.ops, [self.k.shape[2], self.v.shape[2]]
        if initial is None:
            initial = ops.zeros([self.chunks.rounds[0] * self.heads, *shape], self.v)
        state = initial.reshape([-1, *shape])
        values = self.v if self.beta is None else ops.matmul(self.inverse, self.v * self.beta)
        entering, written, finished = [], [], []
        for u, recall, kept_keys, e_last in self._rounds(
            values, self.recall, self.kept_keys, self.e_last
        ):
            if (ended := state.shape[0] - u.shape[0]) > 0:
                state, last = ops.split(state, [u.shape[0], ended], 0)
                finished.append(last)
            entering.append(state)
            written.append(u if recall is None else u - ops.matmul(recall, state))
            state = state * e_last + ops.matmul(kept_keys, written[-1], ta=True)
        parts = entering, written, [state, *reversed(finished)]
        return _Scan(*(joined(ops, each, 0) for each in parts))

    def output(self, scan: _Scan) -> Tensor:
        ops = self.ops
        y = ops.matmul(self.q, scan.entering) * self.e + ops.matmul(self.scores, scan.written)
        return self._uncut(y, self.operands.v)

    @cached_property
    def overlaps(self) -> Tensor:
        """The strictly lower part of K K^T * D."""
        return self.ops.matmul(self.k, self.k, tb=True) * self.d * self.below

    @cached_property
    def inverse(self) -> Tensor:
        """The inverse of I + beta `overlaps`, from those of diagonal blocks of doubling size.

        The product (I - N)(I + N^2)(I + N^4)... would be shorter, but with like keys its terms
        cancel by many orders of magnitude.
        """
        ops, n = self.ops, self.overlaps * self.beta
        inverse = self.identity - n * self.corners[0]
        for corners in self.corners[1:]:
            inverse = inverse - ops.matmul(ops.matmul(inverse, n * corners), inverse)
        return inverse

    @cached_property
    def recall(self) -> Tensor | None:
        """The matrix whose product with S is taken off what the tokens write, in the delta rule."""
        if self.beta is None:
            return None
        return self.ops.matmul(self.inverse, self.k * (self.beta * self.e))

    # The backward pass. A name that begins with "d_" is a gradient, but for `d_last`.

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """Return the gradient of each of `Operands.tensors`."""
        ops, q, k, d_y = self.ops, self.q, self.k, self._cut(grad)
        state, written, _ = self.scan()
        d_next, d_written = self._scan_back(d_y)

        d_scores = ops.matmul(d_y, written, tb=True)
        d_q = ops.matmul(d_y, state, tb=True) * self.e
        d_k = ops.matmul(written, d_next, tb=True) * self.d_last
        # The gradients of the logarithms of D and of e. The next state reads their last rows.
        is_last = self.identity[:, -1:]
        d_log_d = d_scores * self.scores + is_last * _transposed(ops.sum(d_k * k, 2))
        d_log_e = ops.sum(d_q * q, 2)
        d_log_e = d_log_e + is_last * (ops.sum(ops.sum(d_next * state, 2), 1) * self.e_last)
        d_qk = d_scores * self.d
        d_q = d_q + ops.matmul(d_qk, k)
        d_k = d_k + ops.matmul(d_qk, q, ta=True)

        d_v, d_beta = d_written, []
        if self.beta is not None:
            d_right = ops.matmul(self.inverse, d_written, ta=True)  # of beta (V - e K S)
            d_n = -ops.matmul(d_right, written, tb=True) * self.below  # of beta `overlaps`
            errors = self.v - ops.matmul(k, state) * self.e
            d_beta = [ops.sum(d_right * errors, 2) + ops.sum(d_n * self.overlaps, 2)]
            d_v, d_overlaps = d_right * self.beta, d_n * self.beta
            through_state = -ops.matmul(d_v, state, tb=True) * self.e
            d_log_d = d_log_d + d_overlaps * self.overlaps
            d_log_e = d_log_e + ops.sum(through_state * k, 2)
            d_kk = d_overlaps * self.d
            d_k = d_k + through_state + ops.matmul(d_kk, k) + ops.matmul(d_kk, k, ta=True)

        d_so_far = self._times(d_log_d, self.below, tb=True) + d_log_e
        d_decay = _transposed(ops.sum(d_so_far * self.lower, 1))
        pairs = zip([d_q, d_k, d_v, d_decay, *d_beta], self.operands.tensors, strict=True)
        return [self._uncut(*pair) for pair in pairs]

    def _scan_back(self, d_y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of the state that leaves each chunk, and of U."""
        ops = self.ops
        rounds = self._rounds(
            ops.matmul(self.scores, d_y, ta=True),
            ops.matmul(self.q * self.e, d_y, ta=True),
            self.recall,
            self.kept_keys,
            self.e_last,
        )
        d_state = ops.zeros(rounds[-1][1].shape, d_y)
        d_next, d_written = [], []
        for d_u, from_output, recall, kept_keys, e_last in reversed(rounds):
            d_next.append(padded(ops, d_state, 0, d_u.shape[0]))  # zeros where a document ends
            d_written.append(d_u + ops.matmul(kept_keys, d_next[-1]))
            d_state = d_next[-1] * e_last + from_output
            if recall is not None:
                d_state = d_state - ops.matmul(recall, d_written[-1], ta=True)
        return joined(ops, d_next[::-1], 0), joined(ops, d_written[::-1], 0)

    # Arrangements

    def _cut(self, x: Tensor) -> Tensor:
        """Return [tokens, heads or key heads, ...] in chunks, for every head and widened."""
        ops, own = self.ops, x.shape[1]
        heads = ops.arange(self.heads, self.chunks.tokens).reshape([-1, 1]) // (self.heads // own)
        cells = (self.chunks.tokens * own + heads).reshape([-1])
        rows = with_zero_row(ops, x).reshape([(x.shape[0] + 1) * own, -1])
        return ops.widen(ops.take_rows(rows, cells)).reshape([-1, self.chunks.size, rows.shape[1]])

    def _uncut(self, x: Tensor, like: Tensor) -> Tensor:
        """Undo `_cut` of a tensor such as `like`, and sum over the heads of one key head."""
        ops, chunks, width = self.ops, self.chunks, x.shape[2]
        firsts = chunks.chunk_of_token * (self.heads * chunks.size) + chunks.place_of_token
        cells = firsts.reshape([-1, 1]) + ops.arange(self.heads, firsts) * chunks.size
        rows = ops.take_rows(x.reshape([-1, width]), cells.reshape([-1]))
        if (group := self.heads // like.shape[1]) > 1:
            rows = ops.sum(rows.reshape([-1, group, width]), 1)
        return ops.cast(rows.reshape(list(like.shape)), like)

    def _rounds(self, *tensors: Tensor | None) -> list[tuple[Tensor, ...]]:
        """Return each round's part of every tensor."""
        sizes = [count * self.heads for count in self.chunks.rounds]
        parts = ([None] * len(sizes) if x is None else self.ops.split(x, sizes, 0) for x in tensors)
        return list(zip(*parts, strict=True))

    def _times(self, x: Tensor, matrix: Tensor, *, tb: bool = False) -> Tensor:
        """Multiply every chunk by one square matrix."""
        rows = x.reshape([-1, self.chunks.size])
        return self.ops.matmul(rows, matrix, tb=tb).reshape(list(x.shape))


def _transposed(x: Tensor) -> Tensor:
    """Turn each chunk's row into a column, or its column into a row."""
    return x.reshape([x.shape[0], x.shape[2], x.shape[1]])

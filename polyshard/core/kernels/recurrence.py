"""The gated delta rule, and Mamba-2's recurrence as its simpler case.

Each head has a state S, [key_dim, value_dim] in at least fp32, which is zero where a document
begins. For each token in turn:

    S = exp(decay) * S
    S = S + outer(k, beta * (v - k @ S))    or, without beta,    S = S + outer(k, v)
    output = q @ S
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from polyshard.core.kernels.chunked_recurrence import ChunkedRecurrence, Operands
from polyshard.core.kernels.convolution import LENGTHS
from polyshard.core.kernels.declaration import Inputs, kernel
from polyshard.core.kernels.documents import Documents
from polyshard.core.tensors import Tensor, TensorOps

__all__ = ["Operands", "RecurrenceKernels"]

_KEY_HEADS, _HEADS, _KEY_DIM, _VALUE_DIM = 2, 4, 32, 48  # in checks


def _operands(ops: Any, make: Any, tokens: int, *, has_beta: bool) -> Operands:
    """Return operands whose keys are shorter than 1, as the delta rule needs to be stable."""
    q, k = (make(tokens, _KEY_HEADS, _KEY_DIM) * 0.25 for _ in range(2))
    v, root = make(tokens, _HEADS, _VALUE_DIM), ops.widen(make(tokens, _HEADS))
    beta = ops.sigmoid(ops.widen(make(tokens, _HEADS))) if has_beta else None
    return Operands(q, k, v, root * root * -0.25, beta)


def _check(ops: Any, new: Inputs) -> Sequence[Tensor]:
    documents = Documents(ops, LENGTHS, new.like)
    outputs = [
        ops.recurrence(_operands(ops, new.leaf, documents.tokens, has_beta=has_beta), documents)
        for has_beta in (True, False)
    ]
    return new.with_gradients(ops.concat(outputs, 1))


def _check_resuming(ops: Any, new: Inputs, lengths: Sequence[int] | None) -> Sequence[Tensor]:
    results, rows = [], ops.tensor(np.array([3, 0, 6, 1, 4]))
    for has_beta in (True, False):
        states = new(7, _HEADS * _KEY_DIM * _VALUE_DIM, in_fp32=True)
        operands = _operands(ops, new, sum(lengths or [5]), has_beta=has_beta)
        if lengths:
            y = ops.recurrence_prefill(operands, Documents(ops, lengths, states), states, rows)
        else:
            y = ops.recurrence_step(operands, states, rows)
        results += [y, states]
    return results


class RecurrenceKernels(TensorOps):
    """The recurrence in training and in decoding. Each returns [tokens, heads, value_dim].

    In decoding, sequence i goes on from `states[rows[i]]` and leaves its last state there. A row of
    `states` is [heads, key_dim, value_dim], flattened. Those two kernels need no gradient.
    """

    @kernel(_check)
    def recurrence(self, operands: Operands, documents: Documents) -> Tensor:
        """Run the recurrence over whole documents, and keep only its operands for the gradient."""
        return self.apply(ChunkedRecurrence(self, documents), *operands.tensors)

    @kernel(lambda ops, new: _check_resuming(ops, new, LENGTHS))
    def recurrence_prefill(
        self, operands: Operands, documents: Documents, states: Tensor, rows: Tensor
    ) -> Tensor:
        """Run the recurrence over the next tokens of each of some sequences."""
        return ChunkedRecurrence(self, documents).resume(operands, states, rows)

    @kernel(lambda ops, new: _check_resuming(ops, new, None))
    def recurrence_step(self, operands: Operands, states: Tensor, rows: Tensor) -> Tensor:
        """Run the recurrence over the one next token of each of some sequences."""
        count, key_heads, key_dim = operands.k.shape
        _, heads, value_dim = operands.v.shape
        pairs, each = count * key_heads, [count * key_heads, heads // key_heads, 1, -1]
        q, k = (self.widen(x).reshape([pairs, 1, key_dim, 1]) for x in (operands.q, operands.k))
        state = self.take_rows(states, rows).reshape([pairs, -1, key_dim, value_dim])
        state = state * self.exp(operands.decay).reshape(each)
        written = self.widen(operands.v).reshape(each)
        if operands.beta is not None:
            written = (written - self.sum(state * k, 2)) * operands.beta.reshape(each)
        state = state + k * written
        self.put_rows(states, rows, state.reshape([count, -1]))
        return self.cast(self.sum(state * q, 2).reshape([count, heads, value_dim]), operands.v)

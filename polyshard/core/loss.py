"""Cross-entropy over a vocabulary that is divided among ranks. The logits are never gathered."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polyshard.core import mappings
from polyshard.core.backend import Array, Tensor
from polyshard.core.batch import IGNORE, Batch
from polyshard.core.errors import InputError, suggest
from polyshard.core.group import Group
from polyshard.core.layers import check_ids
from polyshard.core.mesh import Mesh
from polyshard.core.module import Module
from polyshard.core.sharding import Sharding, Split

REDUCTIONS = ("mean", "sum", "none")

# Logits held at a time: enough rows for an efficient matmul, few enough to stay small.
CHUNK_ROWS = 256
CHUNK_LOGITS_CPU = 1 << 23
CHUNK_LOGITS_GPU = 1 << 27


class ParallelCrossEntropy(Module):
    """Takes this rank's columns of the logits, [..., local vocabulary], and labels, [...].

    Ranks hold consecutive columns, in any widths. The mean is over the labels that are not
    `ignore_index`, and is 0 if there are none.
    """

    def __init__(
        self,
        mesh: Mesh,
        *,
        ignore_index: int = IGNORE,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> None:
        super().__init__(mesh)
        if reduction not in REDUCTIONS:
            raise InputError(f"unknown reduction {reduction!r}; {suggest(reduction, REDUCTIONS)}")
        if not 0 <= label_smoothing <= 1:
            raise InputError(f"label_smoothing is {label_smoothing}; use a value from 0 to 1")
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.reduction = reduction

    def forward(self, logits: Tensor, labels: Tensor | Array) -> Tensor:
        return self.ops.uncompiled(self._loss)(logits, labels)

    def _loss(self, logits: Tensor, labels: Tensor | Array) -> Tensor:
        ops, tp, width = self.ops, self.mesh.tp, logits.shape[-1]
        shaped = ops.host(labels)
        if shaped.shape != tuple(logits.shape[:-1]):
            raise InputError(
                f"labels have shape {shaped.shape} and logits {tuple(logits.shape)}; "
                f"give labels of shape {tuple(logits.shape[:-1])}"
            )
        widths = ops.numpy(tp.all_gather(ops.tensor(np.array([width]), logits))).reshape(-1)
        counted = shaped.reshape(-1) != self.ignore_index
        check_ids(shaped.reshape(-1)[counted], int(widths.sum()), "label")
        targets = np.where(counted, shaped.reshape(-1), -1)  # which no rank holds
        softmax = _Softmax(
            tp, int(widths[: tp.rank].sum()), int(widths.sum()), self.label_smoothing
        )
        rows = ops.widen(logits).reshape([-1, width])
        losses = ops.apply(_RowLosses(softmax, targets), rows)
        weights = counted / max(counted.sum(), 1) if self.reduction == "mean" else counted
        losses = losses * ops.tensor(weights[:, None].astype(np.float64), losses)
        if self.reduction == "none":
            return losses.reshape(list(shaped.shape))
        return ops.sum(losses, 0).reshape([])


class LMHead(Module):
    """The output projection: the logits, or for a batch with targets its share of the loss.

    In generation it computes the logits of each sequence's last token only.
    """

    def __init__(
        self,
        mesh: Mesh,
        width: int,
        vocab_size: int,
        std: float,
        scale: float = 1,
        zero_row: int | None = None,
    ) -> None:
        super().__init__(mesh)
        self.scale = scale
        self.part = Split.even(vocab_size, mesh.tp.size, "vocabulary entries")
        self.weight = self.declare(
            "weight", Sharding((vocab_size, width), 0, (self.part,), std=std, zero_row=zero_row)
        )

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        ops, tp = self.ops, self.mesh.tp
        hidden = mappings.enter(self.mesh, hidden if self.scale == 1 else hidden * self.scale)
        if batch.cache is not None and batch.tokens > len(batch.lengths):
            hidden = ops.take_rows(hidden, ops.tensor(np.cumsum(batch.lengths) - 1, hidden))
        if batch.targets is None:
            return mappings.gather_from(tp, ops.linear(hidden, self.weight), self.part)
        return ops.uncompiled(self._loss)(hidden, batch.targets, batch)

    def _loss(self, hidden: Tensor, targets: Array, batch: Batch) -> Tensor:
        ops, tp, step = self.ops, self.mesh.tp, batch.step
        rows, share = np.flatnonzero(targets != IGNORE), 1 / max(step.target_count, 1)
        if len(rows) == 0:  # one row that counts for nothing keeps the backward pass whole
            rows, share = np.zeros(1, np.int64), 0.0
        if len(rows) < len(targets):
            hidden = ops.take_rows(hidden, ops.tensor(rows, hidden))
        softmax = _Softmax(
            tp, self.part.ranges[tp.rank].start, self.part.size, step.label_smoothing
        )
        budget = CHUNK_LOGITS_GPU if ops.on_gpu else CHUNK_LOGITS_CPU
        chunk = max(CHUNK_ROWS, budget // max(self.part.widths))
        trained = ops.requires_grad(self.weight)
        fused = _HeadLoss(
            softmax, targets[rows], chunk, ops.is_recording(), trained, step.one_backward
        )
        return ops.apply(fused, hidden, self.weight) * share

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} -> {self.part.size}, local={tuple(self.weight.shape)}"


@dataclass(frozen=True)
class _Softmax:
    """One rank's columns, from `start`, of a softmax over `vocab_size`."""

    group: Group
    start: int
    vocab_size: int
    smoothing: float

    def cross_entropy(self, logits: Tensor, targets: Array) -> tuple[Tensor, Tensor]:
        """Each row's loss, [rows, 1], and its gradient by `logits`, in one collective."""
        ops, (rows, width) = self.group.backend, logits.shape
        local = targets.astype(np.int64) - self.start
        mine = np.flatnonzero((local >= 0) & (local < width))  # rows whose target is here
        cells = ops.tensor(mine * width + local[mine], logits) if len(mine) else None

        # loss = log-sum-exp - the logit expected under the smoothed label. The first comes from
        # the largest probability, which is exact where Paddle's log_softmax clamps at -64.
        # Dividing by the sum removes the 1e-5 or so that fused kernels lose on a long row.
        probs = ops.softmax(logits)
        lse = ops.max(logits, -1) - ops.log(ops.max(probs, -1) / ops.sum(probs, -1))
        expected = ops.zeros([rows, 1], logits)
        if cells is not None:
            picked = ops.take_rows(logits.reshape([-1, 1]), cells) * (1 - self.smoothing)
            expected = ops.put_rows(expected, ops.tensor(mine, logits), picked)
        if self.smoothing:
            expected = expected + ops.sum(logits, -1) * (self.smoothing / self.vocab_size)
        if self.group.size > 1:
            both = self.group.all_gather(ops.concat([lse, expected], 1))
            each, expected = ops.split(both, [1, 1], 2)
            top = ops.max(each, 0)
            total = (top + ops.log(ops.sum(ops.exp(each - top), 0))).reshape([rows, 1])
            probs = probs * ops.exp(lse - total)
            lse, expected = total, ops.sum(expected, 0).reshape([rows, 1])

        grad = probs
        if cells is not None:
            flat = probs.reshape([-1, 1])
            lowered = ops.take_rows(flat, cells) - (1 - self.smoothing)
            grad = ops.put_rows(flat, cells, lowered).reshape([rows, width])
        if self.smoothing:
            grad = grad - self.smoothing / self.vocab_size
        return lse - expected, grad


@dataclass(frozen=True)
class _RowLosses:
    softmax: _Softmax
    targets: Array

    def forward(self, logits: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        losses, d_logits = self.softmax.cross_entropy(logits, self.targets)
        return losses, (d_logits,)

    def backward(self, grad: Tensor, d_logits: Tensor) -> Sequence[Tensor]:
        return (d_logits * grad,)


@dataclass(frozen=True)
class _HeadLoss:
    """Projection and summed loss, a chunk of rows at a time.

    The result is a scalar, so each chunk's gradients are known up to a factor while its logits
    are still at hand. Nothing of their size is saved, and nothing is computed twice.
    """

    softmax: _Softmax
    targets: Array
    chunk: int
    with_gradients: bool
    is_trained: bool  # the weight
    in_place: bool

    def forward(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        ops = self.softmax.group.backend
        losses, d_hidden, d_weight = [], [], None
        for start in range(0, len(self.targets), self.chunk):
            rows = slice(start, min(start + self.chunk, len(self.targets)))
            x = hidden[rows]
            loss, d_logits = self.softmax.cross_entropy(
                ops.widen(ops.linear(x, weight)), self.targets[rows]
            )
            losses.append(loss)
            if self.with_gradients:
                d_logits = ops.cast(d_logits, x)
                d_hidden.append(ops.matmul(d_logits, weight))
                if d_weight is not None:
                    d_weight = ops.add_outer(d_weight, d_logits, x)
                elif self.is_trained:
                    d_weight = ops.matmul(d_logits, x, ta=True)
            del d_logits  # before the next chunk's logits are made
        saved = [ops.concat(d_hidden, 0)] if d_hidden else []
        if self.with_gradients:
            saved.append(d_weight if self.is_trained else weight)  # a frozen one's is dropped
        return ops.sum(ops.concat(losses, 0), 0).reshape([]), saved

    def backward(self, grad: Tensor, d_hidden: Tensor, d_weight: Tensor) -> Sequence[Tensor]:
        grad = self.softmax.group.backend.cast(grad, d_hidden)
        if self.is_trained and self.in_place:
            d_weight *= grad
        elif self.is_trained:
            d_weight = d_weight * grad
        return d_hidden * grad, d_weight

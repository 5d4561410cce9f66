"""Cross-entropy over a vocabulary that is divided among ranks. The logits are never gathered."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.batch.batch import IGNORE, Batch
from polyshard.core.errors import InputError, suggest
from polyshard.core.group import Group
from polyshard.core.indices import on_device
from polyshard.core.joining import padded
from polyshard.core.kernels.cross_entropy import Softmax
from polyshard.core.nn.layers import Projection, check_ids
from polyshard.core.nn.module import Module
from polyshard.core.nn.split_backward import Deferred, SplitBackward
from polyshard.core.parallel import mappings
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Sharding, Split

REDUCTIONS = ("mean", "sum", "none")

# Logits held at a time: enough rows for an efficient matmul, few enough to stay small.
CHUNK_ROWS = 256
CHUNK_LOGITS_CPU = 1 << 23
CHUNK_LOGITS_GPU = 1 << 27
CHUNK_LOGITS_FUSED = 1 << 28

# A GPU's fast matmuls need rows that are multiples of 16 bytes long, and like 128 bytes best.
_ALIGNED, _BEST_ALIGNED = 8, 64  # values of 16 bits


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
        return self.ops.eager(self._loss)(logits, labels)

    def _loss(self, logits: Tensor, labels: Tensor | Array) -> Tensor:
        ops, tp, width = self.ops, self.mesh.tp, logits.shape[-1]
        shaped = ops.host(labels)
        if shaped.shape != tuple(logits.shape[:-1]):
            raise InputError(
                f"labels have shape {shaped.shape} and logits {tuple(logits.shape)}; "
                f"give labels of shape {tuple(logits.shape[:-1])}"
            )
        widths = np.array([width])
        if tp.size > 1:
            widths = ops.numpy(tp.all_gather(ops.tensor(widths, logits))).reshape(-1)
        counted = shaped.reshape(-1) != self.ignore_index
        check_ids(shaped.reshape(-1)[counted], int(widths.sum()), "label")
        targets = np.where(counted, shaped.reshape(-1).astype(np.int64), -1)  # which no rank holds
        start = int(widths[: tp.rank].sum())
        softmax = _softmax(tp, range(start, start + width), int(widths.sum()), self.label_smoothing)
        rows = ops.widen(logits).reshape([-1, width])
        losses = ops.apply(_RowLosses(ops, softmax, ops.tensor(targets, rows)), rows)
        weights = counted / max(counted.sum(), 1) if self.reduction == "mean" else counted
        losses = losses * ops.tensor(weights[:, None].astype(np.float64), losses)
        if self.reduction == "none":
            return losses.reshape(list(shaped.shape))
        return ops.sum(losses, 0).reshape([])


class LMHead(Projection):
    """The output projection: the logits, or for a batch with targets its objective's loss.

    In generation it computes the logits of each sequence's last token only. The logits are
    multiplied by `scale`, and with a `cap` they become cap * tanh(logits / cap).
    """

    def __init__(
        self,
        mesh: Mesh,
        width: int,
        vocab_size: int,
        std: float,
        scale: float = 1,
        zero_row: int | None = None,
        cap: float | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__(mesh)
        self.scale, self.cap = scale, cap
        self.part = Split.even(vocab_size, mesh.tp.size, "vocabulary entries")
        self.weight = self.declare(
            "weight", Sharding((vocab_size, width), 0, (self.part,), std=std, zero_row=zero_row)
        )
        self.bias = self.declare("bias", Sharding((vocab_size,), 0, (self.part,))) if bias else None

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        hidden = mappings.enter(self.mesh, hidden if self.scale == 1 else hidden * self.scale)
        if batch.cache is not None and batch.tokens > len(batch.lengths):
            hidden = ops.take_rows(hidden, on_device(ops, batch.last_rows, hidden))
        if batch.targets is not None:
            return ops.eager(self._loss)(hidden, batch)
        logits = self.project(hidden, self.weight, self.bias)
        if self.cap:
            logits = ops.tanh(logits * (1 / self.cap)) * self.cap
        return mappings.gather_from(self.mesh.tp, logits, self.part)

    def _loss(self, hidden: Tensor, batch: Batch) -> Tensor:
        step = batch.step
        assert step.objective is not None, "a step with targets has an objective"
        return step.objective.loss(self, hidden, batch) * (1 / max(step.count, 1))

    def cross_entropy(self, hidden: Tensor, batch: Batch, smoothing: float = 0) -> Tensor:
        """The sum over the batch's targets."""
        chunks, hidden, weight = self._prepare(hidden, batch, smoothing)
        # To defer the weight's gradient is to keep the logits', which is not done beyond one chunk.
        if self.halves and self.halves.applies(hidden, weight) and hidden.shape[0] <= chunks.size:
            total = self.ops.apply(_SplitLoss(chunks, self.halves, weight), hidden)
        else:
            total = self.ops.apply(_SummedLoss(chunks, batch.step.one_backward), hidden, weight)
        return total if batch.target_count else total * 0.0

    def token_losses(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The cross-entropy at each of the batch's `target_rows`, as [targets, 1] in fp32."""
        chunks, *inputs = self._prepare(hidden, batch, 0)
        losses = self.ops.apply(_TokenLosses(chunks), *inputs)
        return losses if batch.target_count else losses * 0.0

    def _prepare(
        self, hidden: Tensor, batch: Batch, smoothing: float
    ) -> tuple[_Chunks, Tensor, Tensor]:
        ops, tp, weight = self.ops, self.mesh.tp, self.weight
        if self.lora is not None and self.lora.is_on:  # its rank counts as more features
            hidden = ops.concat([hidden, ops.cast(self.lora.down(hidden), hidden)], 1)
            weight = ops.concat([weight, self.lora.up(weight)], 1)
        if self.bias is not None:  # and a bias as the weight of a feature that is always 1
            hidden = ops.concat([hidden, ops.zeros([hidden.shape[0], 1], hidden) + 1], 1)
            weight = ops.concat([weight, self.bias.reshape([-1, 1])], 1)
        if len(batch.target_rows) < batch.tokens:
            hidden = ops.take_rows(hidden, on_device(ops, batch.target_rows, hidden))
        softmax = _softmax(tp, self.part.ranges[tp.rank], self.part.size, smoothing, self.cap)
        if ops.on_gpu:
            columns, features = map(_aligned, weight.shape)
            softmax = replace(softmax, padding=columns - weight.shape[0])
            hidden = padded(ops, hidden, 1, features)
            weight = padded(ops, padded(ops, weight, 1, features), 0, columns)
        targets = on_device(ops, batch.target_ids, hidden)
        flags = ops.is_recording(), ops.requires_grad(weight)
        return _Chunks(ops, softmax, targets, self._chunk(), *flags), hidden, weight

    def _chunk(self) -> int:
        """The rows of logits to hold at a time. A GPU's matmuls want whole tiles of them."""
        ops, width = self.ops, max(self.part.widths)
        if not ops.on_gpu:
            return max(CHUNK_ROWS, CHUNK_LOGITS_CPU // width)
        budget = CHUNK_LOGITS_FUSED if ops.is_fused else CHUNK_LOGITS_GPU
        return CHUNK_ROWS * max(1, budget // width // CHUNK_ROWS)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} -> {self.part.size}, local={tuple(self.weight.shape)}"


def _aligned(size: int) -> int:
    """The size to which zeros pad a dimension of the head's matmuls, such as 50,257 columns."""
    return size + -size % _BEST_ALIGNED if size % _ALIGNED else size


def _softmax(
    tp: Group, columns: range, vocab_size: int, smoothing: float, cap: float | None = None
) -> Softmax:
    combine = partial(_combine, tp) if tp.size > 1 else None
    return Softmax(columns, vocab_size, smoothing, combine, cap)


def _combine(tp: Group, lse: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """The ranks exchange these two numbers a row in one all-gather."""
    ops = tp.backend
    each, expected = ops.split(tp.all_gather(ops.concat([lse, expected], 1)), [1, 1], 2)
    top = ops.max(each, 0)
    whole = top + ops.log(ops.sum(ops.exp(each - top), 0))
    return whole.reshape([-1, 1]), ops.sum(expected, 0).reshape([-1, 1])


@dataclass(frozen=True)
class _RowLosses:
    ops: Backend
    softmax: Softmax
    targets: Tensor

    def forward(self, logits: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        losses, d_logits = self.ops.cross_entropy(logits, self.targets, self.softmax, True)
        return losses, (d_logits,)

    def backward(self, grad: Tensor, d_logits: Tensor) -> Sequence[Tensor]:
        return (d_logits * grad,)


@dataclass(frozen=True)
class _Chunks:
    """Projection and cross-entropy, `size` rows at a time. At most one chunk is ever held."""

    ops: Backend
    softmax: Softmax
    targets: Tensor
    size: int
    is_recorded: bool
    is_trained: bool  # the weight
    ready: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)  # of the first chunk

    def losses(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Each row's. The first chunk goes last, and its logits' gradient is left for `run`."""
        starts = reversed(range(0, hidden.shape[0], self.size))
        found = [self.one(hidden, weight, start, not start) for start in starts]
        self.ready.append(found[-1])
        return self.ops.concat([loss for loss, _ in reversed(found)], 0)

    def run(
        self, hidden: Tensor, weight: Tensor, with_gradients: bool, factors: Tensor | None = None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Each row's loss, and the gradients. In the weight's, rows count by their `factors`."""
        ops, count = self.ops, hidden.shape[0]
        losses, d_hidden, d_weight = [], [], None
        for start in range(0, count, self.size):
            loss, d_logits = (
                self.ready.pop() if self.ready else self.one(hidden, weight, start, with_gradients)
            )
            losses.append(loss)
            if d_logits is not None:
                d_hidden.append(ops.matmul(d_logits, weight))
                if self.is_trained:  # in fp32, or each chunk would add its rounding error
                    rows = slice(start, min(start + self.size, count))
                    x = hidden[rows] if factors is None else ops.widen(hidden[rows]) * factors[rows]
                    d_weight = ops.sum_outer(d_weight, d_logits, ops.cast(x, d_logits))
            del d_logits  # before the next chunk's logits are made
        d_weight = d_weight if self.is_trained else weight  # a frozen one's is dropped
        return ops.concat(losses, 0), [ops.concat(d_hidden, 0), d_weight] if d_hidden else []

    def one(
        self, hidden: Tensor, weight: Tensor, start: int, with_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        """One chunk's losses, and the gradient of its logits with a column for each weight row."""
        ops, softmax = self.ops, self.softmax
        rows = slice(start, min(start + self.size, hidden.shape[0]))
        logits = ops.linear(hidden[rows], weight)
        if softmax.padding:
            logits = logits[:, : len(softmax.columns)]
        losses, grad = ops.cross_entropy(logits, self.targets[rows], softmax, with_gradient)
        return losses, None if grad is None else padded(ops, grad, 1, weight.shape[0])


@dataclass(frozen=True)
class _SummedLoss:
    """The result is a scalar, so the forward pass knows the gradients up to a factor."""

    chunks: _Chunks
    in_place: bool

    def forward(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        losses, grads = self.chunks.run(hidden, weight, self.chunks.is_recorded)
        return self.chunks.ops.sum(losses, 0).reshape([]), grads

    def backward(self, grad: Tensor, d_hidden: Tensor, d_weight: Tensor) -> Sequence[Tensor]:
        ops, is_trained = self.chunks.ops, self.chunks.is_trained
        if is_trained and self.in_place and d_weight.dtype == d_hidden.dtype:
            d_weight *= ops.cast(grad, d_weight)
        elif is_trained:
            d_weight = ops.scale(d_weight, grad, d_hidden)
        return ops.scale(d_hidden, grad, d_hidden), d_weight


@dataclass(frozen=True)
class _SplitLoss:
    """`_SummedLoss` of one chunk, which defers the weight's gradient."""

    chunks: _Chunks
    halves: SplitBackward
    weight: Tensor

    def forward(self, hidden: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        ops = self.chunks.ops
        losses, d_logits = self.chunks.one(hidden, ops.detach(self.weight), 0, True)
        return ops.sum(losses, 0).reshape([]), (hidden, d_logits)

    def backward(self, grad: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        ops = self.chunks.ops
        grad, hidden, d_logits, weight = map(ops.detach, (grad, *saved, self.weight))

        def later(d_logits: Tensor, hidden: Tensor) -> Tensor:
            return ops.scale(ops.sum_outer(None, d_logits, hidden), grad, hidden)

        self.halves.deferred.append(Deferred(self.weight, later, (d_logits, hidden)))
        return (ops.scale(ops.matmul(d_logits, weight), grad, hidden),)


@dataclass(frozen=True)
class _TokenLosses:
    """A trained weight's gradient needs each row's factor, so later chunks are made again."""

    chunks: _Chunks

    def forward(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        chunks = self.chunks
        if chunks.is_recorded and chunks.is_trained:
            return chunks.losses(hidden, weight), (hidden, weight)
        losses, grads = chunks.run(hidden, weight, chunks.is_recorded)
        return losses, grads or (hidden, weight)

    def backward(self, grad: Tensor, *saved: Tensor) -> Sequence[Tensor]:
        ops, (d_hidden, d_weight) = self.chunks.ops, saved
        if self.chunks.is_trained:
            hidden, weight = map(ops.detach, saved)
            d_hidden, d_weight = self.chunks.run(hidden, weight, True, grad)[1]
            d_weight = ops.cast(d_weight, weight)
        return ops.cast(ops.widen(d_hidden) * grad, d_hidden), d_weight

"""A decoder as its user calls it: padded native tensors in, logits or a loss out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polyshard.core import executor
from polyshard.core.backend import Array, Tensor
from polyshard.core.batch import IGNORE, Batch, Sample, Step, shift, within_documents
from polyshard.core.errors import InputError
from polyshard.core.layers import check_ids
from polyshard.core.mesh import Mesh
from polyshard.core.placement import Placement
from polyshard.core.stage import Stage
from polyshard.models.spec import Spec


@dataclass(frozen=True)
class Output:
    """The loss if labels were given, else the logits: training never holds the logits."""

    logits: Tensor | None = None  # [batch, length, vocabulary]; zeros at padding
    loss: Tensor | None = None


class CausalLM(Stage):
    """Every rank of a replica calls it with the same inputs, and gets the same output."""

    def __init__(
        self, mesh: Mesh, spec: Spec, seed: int = 0, layers: Sequence[int] | None = None
    ) -> None:
        super().__init__(mesh, Placement(spec.blocks(), mesh.pp.size, layers))
        self.spec = spec
        self.seed = seed
        self.calls = 0  # in training mode; the step in a dropout mask's address

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Output:
        unpad, pad = self.ops.uncompiled(self._unpad), self.ops.uncompiled(self._pad)
        batch, real = unpad(input_ids, attention_mask, position_ids, labels)
        result = executor.call(self, batch)
        return Output(logits=pad(result, real)) if labels is None else Output(loss=result)

    def _unpad(
        self,
        input_ids: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
        labels: Tensor | None,
    ) -> tuple[Batch, Array]:
        ops, dp = self.ops, self.mesh.dp
        ids = ops.host(input_ids)
        if ids.ndim != 2 or ids.size == 0:
            raise InputError(f"input_ids has shape {ids.shape}; give [batch, length], neither 0")

        def like_ids(name: str, value: Tensor | None, default: Array) -> Array:
            array = np.broadcast_to(default, ids.shape) if value is None else ops.host(value)
            if array.shape != ids.shape:
                raise InputError(
                    f"{name} has shape {array.shape}; give that of input_ids, {ids.shape}"
                )
            return array

        mask = like_ids("attention_mask", mask, np.ones(1))
        real = mask == 1
        if not (real | (mask == 0)).all() or not real.any():
            raise InputError("attention_mask must be 1 at tokens and 0 at padding, with some 1")
        check_ids(ids[real], self.spec.vocab_size, "token id")
        if positions is not None and (positions := ops.host(positions)).shape == (1, ids.shape[1]):
            positions = positions.repeat(len(ids), 0)
        positions = like_ids("position_ids", positions, np.arange(ids.shape[1]))
        if positions.dtype.kind not in "iu" or positions[real].min() < 0:
            raise InputError("position_ids must be integers from 0")
        self.spec.check_length(positions[real].max() + 1, "the sequence length")

        positions = positions.astype(np.int64)

        targets: list[Array | None] = [None] * len(ids)
        first, count = dp.rank * len(ids), 0
        if labels is not None:
            labels = like_ids("labels", labels, ids)
            check_ids(labels[labels != IGNORE], self.spec.vocab_size, "label")
            rows = zip(shift(labels), positions, real, strict=True)
            targets = [within_documents(row[at], places[at]) for row, places, at in rows]
            first, count = self._over_replicas(len(ids), sum(np.sum(t != IGNORE) for t in targets))
        samples = [
            Sample(first + i, ids[i, at], positions[i, at], targets[i]) for i, at in enumerate(real)
        ]
        self.calls += self.training
        return Batch(samples, Step(self.seed, self.calls, count)), real

    def _over_replicas(self, rows: int, targets: int) -> tuple[int, int]:
        """The rows of the replicas before this one, and the targets of all."""
        ops, dp = self.ops, self.mesh.dp
        counts = np.array([[rows, targets]])
        if dp.size > 1:
            counts = ops.numpy(dp.all_gather(ops.tensor(counts[0])))
        return int(counts[: dp.rank, 0].sum()), int(counts[:, 1].sum())

    def _pad(self, logits: Tensor, real: Array) -> Tensor:
        ops = self.ops
        if not real.all():
            blank = ops.zeros([1, logits.shape[1]], logits)
            index = np.where(real.reshape(-1), real.cumsum(), 0)
            logits = ops.take_rows(ops.concat([blank, logits], 0), ops.tensor(index, logits))
        return logits.reshape([*real.shape, -1])


def build(
    spec: Spec, mesh: Mesh, seed: int = 0, *, layers: Sequence[int] | None = None
) -> CausalLM:
    """A new model in training mode, whose weights depend on `spec` and `seed` alone.

    `layers` lists how many layers each pipeline stage takes; by default cost decides.
    """
    model = CausalLM(mesh, spec, seed, layers)
    for parameter in model.declared():
        parameter.initialise(seed)
    return model

"""A decoder as its user calls it."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, Sample, shift, within_documents
from polyshard.core.batch.step import Balancing
from polyshard.core.errors import InputError
from polyshard.core.nn.layers import check_ids
from polyshard.models.interface.model import Model
from polyshard.models.interface.padding import read_ids, read_mask, read_states, with_states
from polyshard.models.spec import Spec


def check_takes_states(spec: Spec) -> None:
    """Refuse `encoder_hidden_states`, unless the spec declares that it `attends_to_states`."""
    if not getattr(spec, "attends_to_states", False):
        raise InputError(
            f"this {spec.model_type} takes no encoder_hidden_states; leave them out, or use a "
            "GPT-2 with add_cross_attention"
        )


class CausalLM(Model):
    """A decoder-only model, which takes the arguments of transformers' models."""

    def prepare(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        balance_loss: float = 0.0,
    ) -> tuple[Batch, Array]:
        ops = self.ops
        samples, real = ops.eager(self._unpad)(input_ids, attention_mask, position_ids, labels)
        batch = ops.eager(self._with_states)(
            samples, real, encoder_hidden_states, encoder_attention_mask
        )
        if balance_loss:
            batch = ops.eager(self._with_balancing)(batch, balance_loss)
        return batch, real

    def _with_balancing(self, batch: Batch, weight: float) -> Batch:
        layers = sum(bool(block.experts) for block in self.placement.blocks)
        is_valid = isinstance(weight, Real) and 0 < float(weight) < np.inf
        if not (layers and batch.targets is not None and is_valid):
            raise InputError(
                f"balance_loss is {weight!r}; it must be a finite number above 0, and needs labels "
                "and a model with experts, so give those or leave it out"
            )
        documents = sum(self.mesh.batch_group.exchange(batch.packed.document_count))
        step = replace(batch.step, balancing=Balancing(weight, documents * layers))
        return replace(batch, step=step)

    def _unpad(
        self,
        input_ids: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
        labels: Tensor | None,
    ) -> tuple[list[Sample], Array]:
        """Check a call's arrays, and return a sample for each row and the mask of real tokens."""
        ops = self.ops
        ids = read_ids(ops, "input_ids", input_ids)
        real = read_mask(ops, "attention_mask", mask, len(ids), None, ids.shape[1])[:, 0]
        check_ids(ids[real], self.spec.vocab_size, "token id")
        positions = np.arange(ids.shape[1])[None] if positions is None else ops.host(positions)
        if positions.shape == (1, ids.shape[1]):
            positions = positions.repeat(len(ids), 0)
        positions = read_ids(ops, "position_ids", positions, ids.shape)
        if positions.dtype.kind not in "iu" or positions[real].min() < 0:
            raise InputError("position_ids must be integers from 0")
        self.spec.check_length(positions[real].max() + 1, "the sequence length")
        positions = positions.astype(np.int64)

        targets: list[Array | None] = [None] * len(ids)
        if labels is not None:
            labels = read_ids(ops, "labels", labels, ids.shape)
            check_ids(labels[labels != IGNORE], self.spec.vocab_size, "label")
            rows = zip(shift(labels), positions, real, strict=True)
            targets = [within_documents(row[at], places[at]) for row, places, at in rows]
        samples = []
        for i, at in enumerate(map(np.flatnonzero, real)):
            columns = at if (np.diff(at) > 1).any() else None
            samples.append(
                Sample.from_positions(i, ids[i, at], positions[i, at], targets[i], columns=columns)
            )
        return samples, real

    def _with_states(
        self, samples: list[Sample], real: Array, states: Tensor | None, mask: Tensor | None
    ) -> Batch:
        if states is None:
            if mask is not None:
                raise InputError("encoder_attention_mask needs encoder_hidden_states; give both")
            return self._batch(samples, {})
        check_takes_states(self.spec)
        cp = self.mesh.cp.size
        if cp > 1:
            raise InputError(f"cp is {cp}, which cannot divide encoder_hidden_states; leave cp out")
        if any(len(sample.lengths) > 1 for sample in samples):
            raise InputError("packed documents cannot attend to encoder states; give each a row")
        rows, keys, _ = read_states("encoder_hidden_states", states, len(real), self.spec.width)
        seen = read_mask(self.ops, "encoder_attention_mask", mask, rows, real.shape[1], keys)
        samples, memory = with_states(self.ops, samples, real, states, seen)
        return self._batch(samples, {"memory": memory})

"""A model with one stack of layers, a decoder or an encoder, as its user calls it."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, LABELS, Sample, shift, within_documents
from polyshard.core.batch.step import Balancing, Step
from polyshard.core.errors import InputError
from polyshard.core.nn.label_losses import problem_of
from polyshard.core.nn.layers import check_ids
from polyshard.core.pipeline.placement import TokenInput
from polyshard.models.interface.model import Model, Places
from polyshard.models.interface.padding import (
    cut,
    in_use,
    read_ids,
    read_ids_or_embeds,
    read_mask,
    read_states,
    with_states,
)
from polyshard.models.spec import Spec


def check_takes_states(spec: Spec) -> None:
    """Refuse `encoder_hidden_states`, unless the spec declares that it `attends_to_states`."""
    if not getattr(spec, "attends_to_states", False):
        raise InputError(
            f"this {spec.model_type} takes no encoder_hidden_states; leave them out, or use a "
            "GPT-2 with add_cross_attention"
        )


class SingleStack(Model):
    """A decoder or an encoder with any head, which takes the arguments of transformers' models."""

    def read_call(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        balance_loss: float = 0.0,
        **token_inputs: Tensor | None,
    ) -> tuple[Batch, Places]:
        ids = read_ids_or_embeds(self.ops, input_ids, inputs_embeds, self.spec.width)
        rows, length = ids.shape
        seen = read_mask(self.ops, "attention_mask", attention_mask, rows, length, length)
        if seen.shape[1] > 1 and self.traits.recurs:
            raise InputError(
                "a recurrent layer cannot follow a mask of queries and keys; give attention_mask "
                "as [batch, length], or leave it out and mark packed documents by position_ids"
            )
        real = in_use(seen)
        check_ids(ids[real], self.spec.vocab_size, "token id")
        if inputs_embeds is None:
            self.media.check_ids(ids[real], "input_ids")
        given = {}
        if inputs_embeds is not None:
            ids = ids - 1  # so that pooling takes none of them for padding
            given = self._embedded(self._embedding_path(), inputs_embeds, real)

        positions = self._positions(position_ids, real)
        samples = _samples(ids, positions, seen, may_be_packed=attention_mask is None)
        for name, values in token_inputs.items():
            if values is not None:
                samples = self._with_token_input(samples, real, name, values)
        if labels is not None:
            samples = self._with_labels(samples, real, self.ops.host(labels))
        if encoder_hidden_states is not None:
            samples, given["memory"] = self._with_states(
                samples, real, encoder_hidden_states, encoder_attention_mask
            )
        elif encoder_attention_mask is not None:
            raise InputError("encoder_attention_mask needs encoder_hidden_states; give both")

        batch = replace(self._batch(samples, given), has_ids=inputs_embeds is None)
        if balance_loss:
            batch = self._with_balancing(batch, balance_loss)
        return batch, {"output": real, "hidden": real}

    def _embedding_path(self) -> str:
        """Return the path of the block that reads only the ids, which embeddings stand in for."""
        batch = Batch.of([Sample.blank(0, 1)], Step())
        paths = [
            block.path
            for block in self.placement.blocks
            if len(block.reads) == len(block.outputs) == 1
            and callable(read := block.reads[0])
            and read(batch) is batch.input_ids
        ]
        if len(paths) == 1:
            return paths[0]
        why = (
            f"also looks up input_ids in {paths[1]}"
            if paths
            else "has no block that only embeds input_ids"
        )
        raise InputError(
            f"this {self.spec.model_type} {why}, so it takes no inputs_embeds; give input_ids"
        )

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

    def _positions(self, given: Tensor | None, real: Array) -> Array:
        positions = np.arange(real.shape[1])[None] if given is None else self.ops.host(given)
        if given is None and self.traits.mixes_by_position:
            positions = positions - real.argmax(1)[:, None]
        if positions.shape == (1, real.shape[1]):
            positions = positions.repeat(len(real), 0)
        positions = read_ids(self.ops, "position_ids", positions, real.shape)
        if positions.dtype.kind not in "iu" or positions[real].min() < 0:
            raise InputError("position_ids must be integers from 0")
        self.spec.check_length(positions[real].max() + 1, "the sequence length")
        return positions.astype(np.int64)

    def _with_token_input(
        self, samples: list[Sample], real: Array, name: str, values: Tensor
    ) -> list[Sample]:
        array = self.ops.host(values)
        if array.shape[:2] != real.shape:
            raise InputError(f"{name} has shape {array.shape}; give that of the ids, {real.shape}")
        if array.dtype.kind == "f" and self.ops.is_recording() and _needs_gradient(self, values):
            raise InputError(f"{name} is read on the host and gets no gradient; detach it")
        for read in (read for block in self.placement.blocks for read in block.reads):
            if isinstance(read, TokenInput) and read.name == name:
                read.check(array[real])
        rows = zip(samples, array, real, strict=True)
        return [replace(s, extras={**s.extras, name: row[at]}) for s, row, at in rows]

    def _with_labels(self, samples: list[Sample], real: Array, labels: Array) -> list[Sample]:
        """Give the samples their labels: as targets, shifted if the head predicts the next one."""
        traits = self.traits
        if traits.per_document:
            return self._with_document_labels(samples, labels)
        labels = read_ids(self.ops, "labels", labels, real.shape)
        check_ids(labels[labels != IGNORE], traits.outputs, "label")
        labelled = []
        rows = shift(labels) if traits.shifts_labels else labels.astype(np.int64)
        for sample, row, at in zip(samples, rows, real, strict=True):
            targets = row[at]
            if traits.shifts_labels and len(sample.lengths) > 1:
                targets = within_documents(targets, sample.position_ids)
            labelled.append(replace(sample, targets=targets))
        return labelled

    def _with_document_labels(self, samples: list[Sample], labels: Array) -> list[Sample]:
        counts = [len(sample.lengths) for sample in samples]
        if len(labels) != sum(counts):
            raise InputError(
                f"labels has shape {labels.shape}, and this head has a row for each of the "
                f"{sum(counts)} sequence(s); give a label for each"
            )
        if empty := [i for i, sample in enumerate(samples) if not len(sample.input_ids)]:
            raise InputError(f"row {empty[0]} has a label and only padding; give it a token")
        if problem_of(labels, self.traits.outputs, self.spec.problem_type) == "regression":
            labels = labels.astype(np.float64)  # in which -100 is a number like any other
        return [
            replace(s, targets=np.full(len(s.input_ids), IGNORE), document_extras={LABELS: own})
            for s, own in zip(samples, np.split(labels, np.cumsum(counts)[:-1]), strict=True)
        ]

    def _with_states(
        self, samples: list[Sample], real: Array, states: Tensor, mask: Tensor | None
    ) -> tuple[list[Sample], Tensor]:
        check_takes_states(self.spec)
        cp = self.mesh.cp.size
        if cp > 1:
            raise InputError(f"cp is {cp}, which cannot divide encoder_hidden_states; leave cp out")
        if any(len(sample.lengths) > 1 for sample in samples):
            raise InputError("packed documents cannot attend to encoder states; give each a row")
        rows, keys, _ = read_states("encoder_hidden_states", states, len(real), self.spec.width)
        seen = read_mask(self.ops, "encoder_attention_mask", mask, rows, real.shape[1], keys)
        return with_states(self.ops, samples, real, states, seen)


def _needs_gradient(model: Model, values: Tensor) -> bool:
    return not isinstance(values, np.ndarray | list | tuple) and model.ops.requires_grad(values)


def _samples(ids: Array, positions: Array, seen: Array, may_be_packed: bool) -> list[Sample]:
    """Return the real tokens of each row. `seen` is the mask, as [batch, 1 or queries, keys].

    As in transformers, positions mark packed documents only if no mask is given, and a mask with a
    row for each query is all that limits attention.
    """
    samples = []
    for i, real in enumerate(in_use(seen)):
        at = np.flatnonzero(real)
        tokens = i, ids[i, at], positions[i, at]
        if may_be_packed:
            samples.append(Sample.from_positions(*tokens))
        elif seen.shape[1] > 1:
            mask = cut(seen[i], real, real)
            samples.append(Sample(*tokens, (len(at),), mask=mask, is_mask_whole=True))
        else:
            columns = at if (np.diff(at) > 1).any() else None
            samples.append(Sample(*tokens, (len(at),), columns=columns))
    return samples

"""Samples of several documents that answer one prompt."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.parallel.mappings import sum_over
from polyshard.core.parallel.mesh import Mesh
from polyshard.models import SPECS, Spec


def document_of_targets(batch: Batch) -> Array:
    """Return the number of each target's document. A filler's comes after all the others."""
    packed = batch.packed
    documents = packed.cut([packed.document_of_token()])
    return documents.take(np.asarray(packed.indices["target_rows"]))


def sum_by_document(mesh: Mesh, values: Tensor, batch: Batch, documents: int) -> Tensor:
    """Sum a value of each target, on all context-parallel ranks, into [documents, 1] in fp64.

    In fp32, a long answer's log-probability would be rounded by more than a step changes it.
    """
    ops = mesh.backend
    owners = ops.tensor(document_of_targets(batch)[None])
    apart = ops.arange(documents, owners).reshape([-1, 1]) - owners
    # [documents, targets]: 1 where the target is the document's, and otherwise 0.
    is_own = ops.cast(apart * apart < 1, ops.tensor(np.zeros(1, np.float64)))
    return sum_over(mesh.cp, ops.sum(is_own * ops.cast(values, is_own).reshape([1, -1]), 1))


def with_shared_prompt(sample: Sample, spec: Spec) -> Sample:
    """Mark the prompt with which all of a sample's documents begin, so that it is computed once.

    That takes a model whose tokens meet only in our causal attention and recurrences, and whose
    RoPE does not depend on a document's length. A plugin's model is not known to be one.
    """
    is_known = type(spec) in SPECS.values() and sample.source is None
    if not is_known or any(scaling.switch for scaling in spec.rope_scalings):
        return sample
    assert sample.targets is not None
    starts = np.cumsum([0, *sample.lengths[:-1]])
    first_tokens = starts[:, None] + np.arange(min(sample.lengths) - 1)  # a row for each document
    ids, targets = sample.input_ids[first_tokens], sample.targets[first_tokens]
    is_same = ((ids == ids[0]) & (targets == IGNORE)).all(0)
    return replace(sample, shared=int(np.append(is_same, False).argmin()))

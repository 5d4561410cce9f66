"""Computing the log-probabilities of a preference pair's two answers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.nn.lm_head import LMHead
from polyshard.core.parallel.mappings import sum_over
from polyshard.models import SPECS, Spec


def pairs_in(batch: Batch) -> list[Sample]:
    return [sample for sample in batch.samples if not sample.is_filler]


def log_probabilities(head: LMHead, token_losses: Tensor, batch: Batch) -> Tensor:
    """Sum the targets' losses into each answer's log-probability, as [pairs, 2].

    The sums are in fp64, since fp32 would round a long answer's by more than a reward changes. A
    batch of fillers gets one row of zeros, which keeps its backward pass whole.
    """
    ops, packed = head.ops, batch.packed
    pairs = max(1, len(pairs_in(batch)))
    document_of_row = packed.cut([packed.document_of_token()])
    owners = ops.tensor(document_of_row[np.asarray(packed.indices["target_rows"])][None])
    apart = ops.arange(2 * pairs, owners).reshape([-1, 1]) - owners
    # [documents, targets]: -1 where the target is the document's, and otherwise 0.
    signs = ops.cast(apart * apart < 1, ops.tensor(np.zeros(1, np.float64))) * -1.0
    losses = ops.cast(token_losses, signs).reshape([1, -1])
    return sum_over(head.mesh.cp, ops.sum(signs * losses, 1).reshape([pairs, 2]))


def with_shared_prompt(pair: Sample, spec: Spec) -> Sample:
    """Have the tokens with which both documents begin, and that predict nothing, computed once.

    That takes a model whose tokens meet only in causal attention, and whose RoPE does not depend on
    a document's length. A plugin's model is not known to be one.
    """
    is_known = type(spec) in SPECS.values() and pair.source is None
    if not is_known or any(scaling.switch for scaling in spec.rope_scalings):
        return pair
    assert pair.targets is not None
    first, size = pair.lengths[0], min(pair.lengths) - 1
    chosen, rejected = slice(size), slice(first, first + size)
    is_same = pair.input_ids[chosen] == pair.input_ids[rejected]
    is_same &= (pair.targets[chosen] == IGNORE) & (pair.targets[rejected] == IGNORE)
    return replace(pair, shared=int(np.append(is_same, False).argmin()))

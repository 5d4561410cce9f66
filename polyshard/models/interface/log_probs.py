"""The log-probability that a language model gives to each token of some sequences."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, shift
from polyshard.core.errors import InputError
from polyshard.core.nn.lm_head import LMHead
from polyshard.core.pipeline import calling
from polyshard.core.pipeline.executor import RESULT
from polyshard.core.pipeline.micro_batches import micro_batch
from polyshard.models.interface.padding import pad
from polyshard.models.interface.single_stack import SingleStack


def log_probs(
    model: SingleStack, input_ids: Tensor, attention_mask: Tensor | None = None
) -> Tensor:
    """Return the log-probability of each token after the first, as [batch, length - 1] in fp32.

    It is 0 where that token, or the one before it, is padding. The result is differentiable under
    every layout, as a call's logits are, and whole logits are never held.
    """
    if not isinstance(model, SingleStack):
        raise InputError(
            "log_probs takes a decoder from polyshard.load or polyshard.build, without a wrapper "
            "such as torch.compile; call any other model for its logits"
        )
    return model.ops.eager(_log_probs)(model, input_ids, attention_mask)


def _log_probs(model: SingleStack, input_ids: Tensor, mask: Tensor | None) -> Tensor:
    model.traits.check_predicts_next("give log-probabilities of next tokens")
    if model.mesh.world.size > 1:
        model.check_ranks((input_ids, mask), {}, log_probs=True)
    batch, real = model.prepare(input_ids, mask)
    if real.shape[1] < 2:
        raise InputError("input_ids has one token in a row, which predicts none; give 2 or more")

    targets = shift(np.where(real, model.ops.host(input_ids), IGNORE))
    rows: list[Array] = [row[at] for row, at in zip(targets, real, strict=True) if at.any()]
    samples = [replace(s, targets=row) for s, row in zip(batch.samples, rows, strict=False)]
    batch = micro_batch(model.mesh, samples, samples[0], replace(batch.step, readout=_of_each_row))
    result = calling.call(model, batch)[RESULT]
    return model.padded_rows(result, batch, real, is_divided=False).reshape(list(real.shape))[
        :, :-1
    ]


def _of_each_row(head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
    """Return the log-probability of each row's target, as [rows, 1], or 0 if it has none."""
    has_target = np.zeros(batch.tokens, bool)
    has_target[np.asarray(batch.packed.indices["target_rows"])] = True
    return pad(head.ops, head.token_losses(hidden, batch) * -1.0, has_target)

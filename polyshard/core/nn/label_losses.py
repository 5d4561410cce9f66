"""The losses of a few scores against their labels, as transformers' classifiers define them."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.batch.sample import IGNORE
from polyshard.core.errors import InputError
from polyshard.core.nn.layers import check_ids

Problem: TypeAlias = Literal[
    "regression", "single_label_classification", "multi_label_classification"
]


def problem_of(labels: Array, outputs: int, stated: Problem | None) -> Problem:
    """Return the stated kind of problem, or the one that the labels imply. Refuse unfit labels."""
    problem = stated
    if problem is None and outputs == 1:
        problem = "regression"
    elif problem is None:
        is_class = labels.dtype.kind in "iu" and labels.size == len(labels)
        problem = "single_label_classification" if is_class else "multi_label_classification"

    each = 1 if problem == "single_label_classification" else outputs
    if labels.size != len(labels) * each:
        raise InputError(
            f"each sequence has {labels.size // len(labels)} label(s) of {labels.dtype}, and "
            f"{problem} with {outputs} output(s) takes {each}; give an integer for a class, or "
            f"else {outputs} float(s)"
        )
    if problem == "single_label_classification":
        classes = labels[labels != IGNORE]
        if labels.dtype.kind in "iu" and ((classes < 0) | (classes >= outputs)).any():
            raise InputError(
                f"a label is outside the head's {outputs} classes; use 0 to {outputs - 1}, or "
                f"{IGNORE} for no loss"
            )
        check_ids(classes, outputs, "label")
    elif not np.isfinite(labels).all():
        raise InputError("a label is not finite; give numbers")
    elif problem == "multi_label_classification" and ((labels < 0) | (labels > 1)).any():
        raise InputError(
            "multi-label classification takes labels from 0 to 1; for other values, set "
            'problem_type to "regression"'
        )
    return problem


def label_losses(ops: Backend, scores: Tensor, labels: Array, stated: Problem | None) -> Tensor:
    """Return the loss of each row of `scores`, as [rows, 1] in fp32."""
    outputs = scores.shape[1]
    problem = problem_of(labels, outputs, stated)
    if problem == "single_label_classification":
        return class_losses(ops, scores, labels.reshape(-1))
    scores = ops.widen(scores)
    wanted = ops.tensor(labels.reshape(-1, outputs).astype(np.float64), scores)
    if problem == "regression":
        losses = (scores - wanted) * (scores - wanted)
    else:
        losses = softplus(ops, scores) - scores * wanted
    return ops.sum(losses, 1) * (1 / outputs)


def class_losses(ops: Backend, scores: Tensor, classes: Array, smoothing: float = 0) -> Tensor:
    """Return each row's cross-entropy, as [rows, 1] in fp32. It is 0 where the class is IGNORE."""
    scores, count = ops.widen(scores), scores.shape[1]
    shifted = scores - ops.max(ops.detach(scores), 1)
    log_probs = shifted - ops.log(ops.sum(ops.exp(shifted), 1))
    wanted = (classes[:, None] == np.arange(count)) * (1 - smoothing) + smoothing / count
    return ops.sum(log_probs * ops.tensor(wanted * (classes != IGNORE)[:, None] * -1.0, scores), 1)


def softplus(ops: Backend, x: Tensor) -> Tensor:
    """Return log(1 + exp(x))."""
    top = ops.detach(ops.relu(x))  # so that neither power overflows
    return top + ops.log(ops.exp(-top) + ops.exp(x - top))

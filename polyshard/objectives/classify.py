"""Classification and regression of whole documents, with transformers' losses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, LABELS, Sample
from polyshard.core.nn.document_heads import DocumentHead
from polyshard.core.nn.label_losses import problem_of
from polyshard.data.labels import REGRESSION, SINGLE, LabelSurvey
from polyshard.data.row_kinds import Rows
from polyshard.models.spec import Spec
from polyshard.models.traits import traits_of
from polyshard.objectives.objective import Objective

_JUDGED = "rows_with_accuracy"  # a report that tells a step without accuracy from a wrong one


@dataclass(frozen=True)
class Classify(Objective):
    """The mean over rows of cross-entropy, binary cross-entropy or squared error."""

    name = "classify"
    rows = Rows.LABELLED
    reports = "accuracy", _JUDGED

    def head_fields(
        self, stated: Mapping[str, Any], survey: Callable[[], LabelSurvey], *, is_new: bool
    ) -> dict[str, Any]:
        outputs, problem_type = stated.get("num_labels"), stated.get("problem_type")
        if is_new and "id2label" not in stated:
            return survey().head_fields(outputs, problem_type)
        return {"problem_type": problem_type or survey().problem_type(outputs)}

    def count(self, samples: Sequence[Sample]) -> int:
        return sum(sample.label_count for sample in samples)

    def loss(self, head: DocumentHead, hidden: Tensor, batch: Batch) -> Tensor:
        with head.ops.no_grad():
            self.report_accuracy(head, head.predict(hidden, batch), batch)
        return head.own_loss(hidden, batch)

    def report_accuracy(self, head: DocumentHead, scores: Tensor, batch: Batch) -> None:
        """Report the rows whose labels are all predicted. A regression has no accuracy."""
        ops, labels = head.ops, batch.document_values(LABELS)
        problem = problem_of(labels, scores.shape[1], head.problem_type)
        if problem == REGRESSION:
            return
        scores = ops.widen(ops.detach(scores))
        is_right = (_is_highest if problem == SINGLE else _has_signs)(ops, scores, labels)
        right = ops.sum(ops.cast(is_right, scores), 0).reshape([])
        batch.report("accuracy", right)
        batch.report(_JUDGED, right * 0.0 + float((labels != IGNORE).any()))

    def step_metrics(self, means: dict[str, float]) -> dict[str, float]:
        hidden = [_JUDGED] if means.get(_JUDGED) else [_JUDGED, "accuracy"]
        return {name: value for name, value in means.items() if name not in hidden}

    def planned_sample(self, sample: Sample, spec: Spec) -> Sample:
        outputs = traits_of(spec).outputs
        is_class = outputs > 1 and spec.problem_type in (None, SINGLE)
        labels = np.zeros(1, np.int64) if is_class else np.zeros([1, outputs], np.float32)
        return replace(sample, document_extras={LABELS: labels})

    @property
    def count_name(self) -> str:
        return "rows"


def _is_highest(ops: Backend, scores: Tensor, classes: Array) -> Tensor:
    """Return whether each row's class is the first with its highest score, as [rows, 1]."""
    columns, classes = np.arange(scores.shape[1]), classes.reshape(-1, 1)
    is_top = ops.cast(scores >= ops.max(scores, 1), scores)
    # A top score adds 1 at the row's class, and takes 1 away at any before it.
    votes = (columns == classes) * 1.0 - (columns < classes)
    return ops.sum(is_top * ops.tensor(votes, scores), 1) > 0.5


def _has_signs(ops: Backend, scores: Tensor, labels: Array) -> Tensor:
    """Return whether each row's scores are positive for just its labels, as [rows, 1]."""
    wanted = ops.tensor((labels.reshape(len(labels), -1) >= 0.5) * 1.0, scores)
    errors = ops.cast(scores > 0, scores) - wanted
    return ops.sum(errors * errors, 1) < 0.5

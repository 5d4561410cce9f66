"""Measuring an objective over a data set, and keeping track of a run's best result."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from polyshard.core.batch.batch import Objective, Step
from polyshard.core.errors import RunError
from polyshard.core.pipeline import schedules
from polyshard.core.pipeline.executor import Executor
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.pipeline.tape import BlockHooks
from polyshard.data.samples import Dataset
from polyshard.models.interface.model import Model
from polyshard.objectives.next_token import NextToken
from polyshard.objectives.reference import Reference


class NotFinite(RunError):
    """The loss over the data is infinite or NaN. Every rank raises this alike."""


def measure(
    model: Model,
    dataset: Dataset,
    micro_batch_size: int,
    *,
    objective: Objective | None = None,
    reference: Reference | None = None,
    hooks: BlockHooks | None = None,
    on_progress: Callable[[int], None] = lambda done: None,
) -> dict[str, Any]:
    """The objective's metrics over every sample once, without dropout or label smoothing."""
    mesh, count, sums = model.mesh, 0, Counter[str]()
    if objective is None or type(objective) is NextToken:
        objective = NextToken()
    stride = micro_batch_size * mesh.batch_group.size * mesh.pp.size * 2
    for start in range(0, len(dataset), stride):
        samples = dataset.in_order(start, stride)
        local, step = LocalBatch(mesh, samples), Step(objective=objective, dropout="off")
        if reference:
            reference.attach(local)
        executor = Executor(model, local.micro_batches(micro_batch_size, step), hooks)
        with model.ops.no_grad():
            executor.run(schedules.forward_only)
        values = model.ops.numpy(executor.metrics()).tolist()
        sums.update(dict(zip(executor.metric_names, values, strict=True)))
        if not math.isfinite(sums["loss"]):
            raise NotFinite(
                f"the loss over the data to evaluate is {sums['loss']}, from one of its samples "
                f"{start + 1} to {start + len(samples)}; check those rows and the weights"
            )
        count += local.totals(objective.count(local.samples))[0]
        on_progress(start + len(samples))
    means = {name: total / max(count, 1) for name, total in sums.items()}
    if type(objective) is NextToken:
        return means | {"perplexity": math.exp(min(means["loss"], 709)), "tokens": count}
    return means


@dataclass(frozen=True)
class Best:
    """The validated step with the lowest loss."""

    step: int
    loss: float
    yardstick: str | None  # a digest of the data and the settings that the loss was measured with
    stale: int = 0  # the number of validations since then

    def after(self, candidate: Best) -> Best:
        """The best once `candidate` has been validated too."""
        return candidate if candidate.loss < self.loss else replace(self, stale=self.stale + 1)

"""Measuring an objective over a data set, and keeping track of a run's best result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from polyshard.core.batch.step import Largest, Step
from polyshard.core.errors import StepFailed
from polyshard.data.samples import Dataset
from polyshard.objectives.objective import Objective
from polyshard.objectives.preparation import Preparation


def measure(
    objective: Objective,
    preparation: Preparation,
    dataset: Dataset,
    on_progress: Callable[[int], None] = lambda done: None,
) -> tuple[dict[str, float], int]:
    """Run every sample once, without dropout. Return the objective's metrics and its count."""
    objective, runner = objective.for_validation(), preparation.runner
    if (own := preparation.validate(dataset, on_progress)) is not None:
        return own, len(dataset)
    sums: dict[str, float] = {}
    count = 0
    for start in range(0, len(dataset), preparation.stride):
        samples = dataset.in_order(start, preparation.stride)
        local = preparation.before_step(runner.read(samples), 0)
        executor = runner.forward(local, Step(objective=objective, dropout="off"))
        values = runner.model.ops.numpy(executor.metrics()).tolist()
        for name, value in zip(executor.metric_names, values, strict=True):
            is_peak = isinstance(name, Largest)
            sums[name] = max(sums.get(name, value), value) if is_peak else sums.get(name, 0) + value
        if not math.isfinite(sums["loss"]):
            raise StepFailed(
                f"the loss over the data to evaluate is {sums['loss']}, from one of its samples "
                f"{start + 1} to {start + len(samples)}; check those rows and the weights"
            )
        count += local.totals(objective.count(local.samples))[0]
        on_progress(start + len(samples))
    means = {
        name: sums[name] / (1 if isinstance(name, Largest) else max(count, 1))
        for name in ("loss", *objective.reports)
    }
    return objective.validation_metrics(means), count


@dataclass(frozen=True)
class Best:
    """The validated step with the lowest loss."""

    step: int
    loss: float
    yardstick: str | None  # a digest of the data and the settings that the loss was measured with
    stale: int = 0  # the number of validations since then

    def after(self, candidate: Best) -> Best:
        """Return the best once `candidate` has been validated too."""
        return candidate if candidate.loss < self.loss else replace(self, stale=self.stale + 1)

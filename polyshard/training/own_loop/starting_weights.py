"""The weights that a loop began from, for an objective that measures against them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from polyshard.core.batch.step import Step
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.pipeline.executor import Executor
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.models.interface.model import Model
from polyshard.objectives.preparation import Runner

KIND = "starting_weight"  # of the copies in a checkpoint


class StartingWeights:
    """A copy of the weights that can change. The command needs none, as it knows its samples."""

    def __init__(self, model: Model) -> None:
        self.ops = model.ops
        self.live = [p for p in model.weights() if p.trainable or p.sharding.is_buffer]
        self._copies: list[Parameter] | None = None

    def hold(self) -> list[Parameter]:
        """Return the copies. The first call makes them, so it must come before the first update."""
        if self._copies is None:
            self._copies = [replace(p, tensor=self.ops.detach(p.tensor) * 1) for p in self.live]
        return self._copies

    def forget(self) -> None:
        """Drop the copies, so that the next `hold` takes the weights as they are then."""
        self._copies = None

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Have the model compute with the starting weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        ops = self.ops
        for live, copy in zip(self.live, self.hold(), strict=True):
            with ops.no_grad():
                values = ops.detach(live.tensor) * 1
                ops.overwrite(live.tensor, copy.tensor)
                ops.overwrite(copy.tensor, values)


@dataclass(frozen=True)
class RunnerWithStart(Runner):
    """A runner for which the base model is the model with its starting weights."""

    start: StartingWeights = field(kw_only=True)

    def forward(self, local: LocalBatch, step: Step) -> Executor:
        if not step.as_base_model:
            return super().forward(local, step)
        with self.start.in_model():
            return super().forward(local, replace(step, as_base_model=False))

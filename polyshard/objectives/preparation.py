"""An objective's work before a run and before each step, and the state that it keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.pipeline.executor import Executor
from polyshard.core.pipeline.forward import run_forward
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.pipeline.tape import BlockHooks
from polyshard.models.interface.model import Model


@dataclass(frozen=True)
class Runner:
    """A model, and the means of running a run's samples through it without gradients."""

    model: Model
    micro_batch_size: int
    arrange: Callable[[Sample], Sample]  # the objective's, for this model
    hooks: BlockHooks = field(default_factory=BlockHooks)

    @property
    def stride(self) -> int:
        """The number of samples to run at a time: enough to keep every replica and stage busy."""
        mesh = self.model.mesh
        return self.micro_batch_size * mesh.batch_group.size * mesh.pp.size * 2

    def read(self, samples: Sequence[Sample]) -> LocalBatch:
        """Read and arrange this replica's share of `samples`."""
        return LocalBatch.of(self.model.mesh, samples).map(self.arrange)

    def forward(self, local: LocalBatch, step: Step) -> Executor:
        return run_forward(self.model, local.micro_batches(self.micro_batch_size, step), self.hooks)


@dataclass(frozen=True, kw_only=True)
class Beginning:
    """The circumstances in which a run, or an evaluation, begins or resumes."""

    # The samples that it will meet, in some parts. They are read only if they are asked for.
    upcoming: Iterable[Sequence[Sample]] = ()
    stored: Mapping[str, Path] | None = None  # the files of the checkpoint that it goes on from
    is_adapter_new: bool = True  # False if the model that it began from already had that adapter
    # Gives the model the weights that the run began from, until `Preparation.begin` returns.
    load_starting_model: Callable[[], None] = lambda: None
    # Whether those weights are known only by a partial hash, so that loading must check them.
    is_start_in_doubt: bool = False
    # Takes the name of the things being worked on, and the numbers done and in all.
    on_progress: Callable[[str, int, int], None] = lambda what, done, total: None


class Preparation:
    """One run's preparation for its objective. This base class has nothing to do.

    Every rank calls each method but `files`, in the same order.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def begin(self, beginning: Beginning) -> None:
        """Do the work that comes before the first step."""

    def before_step(self, local: LocalBatch) -> LocalBatch:
        """Return this replica's samples with whatever the loss needs added to them."""
        return local

    def files(self) -> dict[str, bytes]:
        """Return the files to keep in a checkpoint, by name."""
        return {}

    def agrees_with_model(self, samples: Sequence[Sample], tolerance: float) -> bool:
        """Whether the model, as it is now, gives the figures that are kept for `samples`."""
        return True

"""Running a model forward without gradients, under any layout.

Validation, an objective's reference passes and generation all go through here.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.pipeline import schedules
from polyshard.core.pipeline.executor import Executor
from polyshard.core.pipeline.placement import Route
from polyshard.core.pipeline.stage import Stage
from polyshard.core.pipeline.tape import BlockHooks, Tape


def run_forward(
    model: Stage, batches: Sequence[Batch], hooks: BlockHooks | None = None
) -> Executor:
    """Run `batches` through all stages, and return the executor that has the results.

    Every replica calls this with equally many batches.
    Batches whose rows are not divided among tensor-parallel ranks run without sequence parallelism.
    """
    executor = Executor(model, batches, hooks)
    is_divided = batches[0].packed.sequence.size > 1
    with model.ops.no_grad(), nullcontext() if is_divided else model.mesh.undivided_tokens():
        executor.run(schedules.forward_only)
    return executor


def run_route(
    model: Stage, route: Route, batch: Batch, received: Mapping[str, Tensor]
) -> list[Tensor]:
    """Run one stage's blocks, for a caller that does the sending. Return the tensors that leave."""
    tensors = Tape(model, batch, BlockHooks(), recomputed=()).forward(route, received)
    return [tensors[written.name] for written in route.leaving]

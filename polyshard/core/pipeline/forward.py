"""Running a model forward without gradients, under any layout.

Validation, an objective's reference passes and generation all go through here.
"""

from collections.abc import Collection, Sequence
from contextlib import nullcontext

from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.pipeline import schedules
from polyshard.core.pipeline.executor import Executor
from polyshard.core.pipeline.stage import Stage
from polyshard.core.pipeline.tape import BlockHooks


def run_forward(
    model: Stage, batches: Sequence[Batch], hooks: BlockHooks | None = None
) -> Executor:
    """Run `batches` through all stages, and return the executor that has the results.

    Every replica calls this with equally many batches, or else calls `join_forward` for each.
    Batches whose rows are not divided among tensor-parallel ranks, as a decoding step's few cannot
    be, run without sequence parallelism.
    """
    executor = Executor(model, batches, hooks)
    is_divided = batches[0].packed.sequence.size > 1
    with model.ops.no_grad(), nullcontext() if is_divided else model.mesh.undivided_tokens():
        executor.run(schedules.forward_only)
    return executor


def join_forward(model: Stage, given: Collection[str] = ()) -> None:
    """Take part in the other replicas' `run_forward` of one batch, without any tokens here.

    They need this replica's experts, and at ZeRO-3 its slices of the weights. `given` names the
    tensors that their batch does not compute.
    """
    mesh = model.mesh
    if mesh.ep.size > 1:
        run_forward(model, [Batch.of([Sample.blank(0, 1, is_filler=True)], Step(dropout="off"))])
        return
    for route in model.placement.routes(given=given)[mesh.pp.rank :: mesh.pp.size]:
        for i, block in enumerate(route.blocks):
            model.gather_weights(block, route.blocks[i + 1 :])

"""Calling a model that is divided among ranks as if it were one differentiable module."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.parallel.reducer import reduced_in_place
from polyshard.core.pipeline import schedules
from polyshard.core.pipeline.executor import Executor
from polyshard.core.pipeline.stage import Stage


def call(stage: Stage, batch: Batch) -> Tensor:
    """Return the wanted tensor on every stage, as if one differentiable module had made it.

    A loss is that of all replicas together. Its backward pass runs the pipeline backwards and
    reduces the gradients. Those that come from any other result are averaged over replicas, and
    so should those be that leave through the batch's given tensors.
    """
    mesh = stage.mesh
    if batch.wanted != "output" and mesh.divides_tokens:  # only a head gathers all ranks' rows
        raise InputError("under sequence parallelism, call the whole model and not one half of it")
    if mesh.pp.size == mesh.replica_group.size == 1 and not mesh.layout.zero:
        return stage.run(batch)
    return stage.ops.eager(_call_across_ranks)(stage, batch)


def _call_across_ranks(stage: Stage, batch: Batch) -> Tensor:
    ops, pp, given = stage.ops, stage.mesh.pp, batch.given
    leaves = {name: ops.detach(x, requires_grad=True) for name, x in given.items()}
    batch = replace(batch, given=leaves)
    executor = Executor(stage, [batch])
    executor.run(schedules.forward_only)
    if batch.targets is not None:
        result, share = executor.total_loss(), 1.0
    else:
        if executor.is_last:
            result = executor.results[0]
        else:
            result = ops.zeros(stage.routes(batch)[-1].leaving[0].shape(batch), executor.like)
        result = ops.cast(result, executor.like) if pp.size > 1 else result  # as under autocast
        result, share = pp.broadcast(result, pp.size - 1), 1 / stage.mesh.batch_group.size
    if not ops.is_recording():
        return result
    result = ops.detach(result, requires_grad=True)
    return ops.apply(_Resume(executor, share), result, *given.values())


@dataclass(frozen=True)
class _Resume:
    """An autograd function whose backward pass runs the pipeline's backward schedule."""

    executor: Executor
    share: float

    def forward(self, result: Tensor, *given: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return result, ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        executor, model, mesh = self.executor, self.executor.model, self.executor.model.mesh
        if executor.result_grad is not None:
            raise InputError(
                "with pp, dp or cp above 1 a result takes one backward; call the model again"
            )
        executor.result_grad = grad * self.share
        with reduced_in_place(model.all_parameters()):
            executor.run(schedules.backward_only)
        ops, given = model.ops, executor.batches[0].given.values()
        parts = (ops.zeros(x.shape, x) if ops.grad(x) is None else ops.grad(x) for x in given)
        return grad, *(mesh.pp.all_reduce(part) * mesh.batch_group.size for part in parts)

"""Calling a model that is divided among ranks as if it were one differentiable module."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch, Exposed
from polyshard.core.errors import InputError
from polyshard.core.pipeline import schedules
from polyshard.core.pipeline.executor import RESULT, Executor
from polyshard.core.pipeline.stage import Stage
from polyshard.core.pipeline.users_backward import UsersBackward


def call(stage: Stage, batch: Batch) -> dict[Exposed, Tensor]:
    """Return the `RESULT` and the exposed tensors on every stage, as if one module had made them.

    A loss is that of all replicas together. A backward pass runs the pipeline backwards and
    reduces the gradients. Those that come from any other tensor are averaged over replicas, and
    so should those be that leave through the batch's given tensors.
    """
    mesh = stage.mesh
    is_one_graph = mesh.pp.size == mesh.replica_group.size == batch.packed.sequence.size == 1
    if is_one_graph and not stage.prefetcher and not stage.recomputed:
        result = stage.run(batch)
        return {RESULT: result, **batch.collected.exposed}
    tensors: dict[Exposed, Tensor] = stage.ops.eager(_call_across_ranks)(stage, batch)
    return tensors


def _call_across_ranks(stage: Stage, batch: Batch) -> dict[Exposed, Tensor]:
    ops, given = stage.ops, batch.given
    leaves = {name: ops.detach(x, requires_grad=True) for name, x in given.items()}
    hooks = UsersBackward(stage)
    executor = Executor(stage, [replace(batch, given=leaves)], hooks, _recomputed(stage))
    if executor.recomputed:
        hooks.remember_modes()
    executor.run(schedules.forward_only)

    tensors = dict(executor.exposed)
    if executor.is_last and not batch.has_loss:
        tensors[RESULT] = executor.results[0]
    if batch.exposes or not batch.has_loss:
        tensors = _on_every_stage(executor, tensors)
    if batch.has_loss:
        tensors[RESULT] = executor.total_loss()
    if not ops.is_recording():
        return tensors

    # Each tensor's backward pass only leaves its gradient. The pipeline's runs after them all, so
    # a tensor that the user's loss does not depend on costs nothing and gives no gradients.
    resume = _Resume(executor, hooks)
    anchor = ops.detach(ops.widen(ops.zeros([1], executor.like)), requires_grad=True)
    anchor = ops.apply(resume, anchor, *given.values())
    return {name: ops.apply(_Deposit(resume, name, x), anchor) for name, x in tensors.items()}


def _recomputed(stage: Stage) -> set[str]:
    """Return the blocks that keep only their inputs, which inside a user's checkpoint all do.

    The framework would otherwise repeat the whole call for each block's backward pass, and the
    ranks of a pipeline would do so at different times.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    if any(map(stage.ops.checkpoint_at, frames)):
        return {block.path for block in stage.blocks}
    return stage.recomputed


def _on_every_stage(executor: Executor, mine: dict[Exposed, Tensor]) -> dict[Exposed, Tensor]:
    """Broadcast each stage's tensors to the others. They travel in the weights' type, or fp32."""
    ops, pp, like = executor.ops, executor.pp, executor.like
    if pp.size == 1:
        return mine
    wide = ops.widen(ops.zeros([1], like))
    described = [(name, list(x.shape), x.dtype == wide.dtype) for name, x in mine.items()]
    tensors = {}
    for root, theirs in enumerate(pp.exchange(described)):
        for parts, shape, is_wide in theirs:
            name, kind = Exposed(*parts), wide if is_wide else like
            x = ops.cast(mine[name], kind) if root == pp.rank else ops.zeros(shape, kind)
            tensors[name] = pp.broadcast(x, root)
    return tensors


@dataclass(frozen=True)
class _Resume:
    """An autograd function whose backward pass runs the pipeline's backward schedule."""

    executor: Executor
    hooks: UsersBackward
    grads: dict[Exposed, Tensor] = field(default_factory=dict)  # that the user's loss has left

    def forward(self, anchor: Tensor, *given: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return anchor * 1, ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        executor, ops, mesh = self.executor, self.executor.ops, self.executor.model.mesh
        if executor.given_grads is not None:
            raise InputError(
                "with pp, dp or cp above 1, sequence parallelism, ZeRO-3 or recompute, a call "
                "takes one backward; add its losses up first, or call the model again"
            )
        batch, replicas = executor.batches[0], mesh.batch_group.size
        executor.given_grads = {
            name: x if batch.has_loss and name == RESULT else x * (1 / replicas)
            for name, x in self.grads.items()
        }
        self.grads.clear()
        with self.hooks.running(), ops.with_grad() if executor.recomputed else nullcontext():
            executor.run(schedules.backward_only)
        executor.given_grads = {}
        given = batch.given.values()
        parts = (ops.zeros(x.shape, x) if ops.grad(x) is None else ops.grad(x) for x in given)
        return grad, *(mesh.pp.all_reduce(part) * replicas for part in parts)


@dataclass(frozen=True)
class _Deposit:
    """An autograd function that gives one tensor of a call, and keeps its gradient for `resume`."""

    resume: _Resume
    name: Exposed
    value: Tensor

    def forward(self, anchor: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return self.resume.executor.ops.detach(self.value), ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        executor, ops = self.resume.executor, self.resume.executor.ops
        self.resume.grads[self.name] = ops.detach(grad)
        return (ops.widen(ops.zeros([1], executor.like)),)

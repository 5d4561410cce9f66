"""Runs any schedule on any stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polyshard.core.backend import Shape, Tensor
from polyshard.core.errors import InputError
from polyshard.core.nn.batch import Batch
from polyshard.core.parallel import gradients
from polyshard.core.pipeline import schedules
from polyshard.core.pipeline.placement import Block
from polyshard.core.pipeline.schedules import Kind, Pipeline, Schedule
from polyshard.core.pipeline.stage import Stage
from polyshard.core.pipeline.tape import BlockHooks, Tape


class Executor:
    """The state of some micro-batches on their way through one rank's stages."""

    def __init__(self, model: Stage, batches: Sequence[Batch], hooks: BlockHooks | None = None):
        self.model, self.batches, self.hooks = model, batches, hooks or BlockHooks()
        self.ops, self.pp = model.ops, model.mesh.pp
        self.is_last = self.pp.rank == self.pp.size - 1
        self.like = model.some_weight()  # activations travel in the weights' type
        self.routes = [model.routes(batch) for batch in batches]
        # By micro-batch and stage. A pass leaves its tensors in `pending_tensors` to be sent.
        self.pending_tensors: dict[tuple[int, int], dict[str, Tensor]] = {}
        self.tapes: dict[tuple[int, int], Tape] = {}
        self.results: list[Tensor] = []  # the last stage's outputs, detached
        self.result_grad: Tensor | None = None  # by default, that of a loss
        # Messages under way: what waits for each that comes in, and by direction for those that go.
        self._incoming: dict[tuple[int, int], dict[str, Callable[[], Tensor]]] = {}
        self._outgoing: dict[int, list[Callable[[], object]]] = {+1: [], -1: []}

    def run(self, schedule: Schedule) -> None:
        pipeline = Pipeline(self.pp.size, self.model.placement.chunks, len(self.batches))
        for kind, i, stage in schedules.actions(schedule, pipeline)[self.pp.rank]:
            route = self.routes[i][stage]
            match kind:
                case Kind.RECV_INPUT:
                    self._recv(i, stage, route.entering, -1)
                case Kind.FORWARD:
                    self._forward(i, stage)
                case Kind.SEND_OUTPUT:
                    self._send(i, stage, route.leaving, +1)
                case Kind.RECV_GRAD:
                    self._recv(i, stage, route.leaving, +1)
                case Kind.BACKWARD:
                    self._backward(i, stage)
                case Kind.SEND_GRAD:
                    self._send(i, stage, route.entering, -1)
        for direction in self._outgoing:
            self._finish_sends(direction)

    def total_loss(self) -> Tensor:
        """Of all micro-batches and replicas, on every rank."""
        ops, mesh = self.ops, self.model.mesh
        total = sum(self.results, ops.widen(ops.zeros([1], self.like)))
        return mesh.dp.all_reduce(mesh.pp.all_reduce(total)).reshape([])

    def _forward(self, i: int, stage: int) -> None:
        self.batches[i].stage(self.ops, self.like)
        tape = self.tapes[i, stage] = Tape(self.model, self.batches[i], self.hooks)
        tensors = tape.forward(self.routes[i][stage].blocks, self._received(i, stage))
        if stage == len(self.routes[i]) - 1:
            self.results.append(self.ops.detach(tensors[self.batches[i].wanted]))
        else:
            self.pending_tensors[i, stage] = tensors

    def _backward(self, i: int, stage: int) -> None:
        if stage == len(self.routes[i]) - 1:
            grad = self.result_grad
            if grad is None:
                grad = self.ops.zeros([], self.results[i]) + self.hooks.loss_scale
            grads = {self.batches[i].wanted: self.ops.cast(grad, self.results[i])}
        else:
            grads = self._received(i, stage)
        grads = self.tapes.pop((i, stage)).backward(grads)
        if stage > 0:
            self.pending_tensors[i, stage] = grads

    def _send(self, i: int, stage: int, blocks: Sequence[Block], direction: int) -> None:
        ops, link, tensors = (
            self.ops,
            self.model.link(direction),
            self.pending_tensors.pop((i, stage)),
        )
        self._finish_sends(direction)  # so that a link holds on to one pass's tensors at most
        for block in blocks:
            if (x := tensors.get(block.writes)) is None:  # a gradient that nothing here added to
                x = ops.zeros(self.shape(block, i), self.like)
            x = ops.cast(ops.detach(x), self.like)
            self._outgoing[direction].append(link.begin_send(x, 1 - link.rank))

    def _finish_sends(self, direction: int) -> None:
        while self._outgoing[direction]:
            self._outgoing[direction].pop(0)()

    def _recv(self, i: int, stage: int, blocks: Sequence[Block], direction: int) -> None:
        link = self.model.link(direction)
        self._incoming[i, stage] = {
            block.writes: link.begin_recv(self.shape(block, i), self.like, 1 - link.rank)
            for block in blocks
        }

    def _received(self, i: int, stage: int) -> dict[str, Tensor]:
        return {name: wait() for name, wait in self._incoming.pop((i, stage), {}).items()}

    def shape(self, block: Block, i: int) -> Shape:
        assert block.shape is not None, "placement sends only what has a shape"
        mesh, (tokens, *rest) = self.model.mesh, block.shape(self.batches[i])
        return tokens // mesh.tp.size if mesh.sequence else tokens, *rest


def call(stage: Stage, batch: Batch) -> Tensor:
    """The wanted tensor on every stage, as if one differentiable module had made it.

    A loss is that of all replicas together. Its backward pass runs the pipeline backwards and
    reduces the gradients. Those that come from any other result are averaged over replicas, and
    so should those be that leave through the batch's given tensors.
    """
    if stage.mesh.pp.size == stage.mesh.dp.size == 1:
        return stage.run(batch)
    return stage.ops.uncompiled(_call_across_ranks)(stage, batch)


def _call_across_ranks(stage: Stage, batch: Batch) -> Tensor:
    ops, pp, given = stage.ops, stage.mesh.pp, batch.given
    batch.given = {name: ops.detach(x, requires_grad=True) for name, x in given.items()}
    executor = Executor(stage, [batch])
    executor.run(schedules.forward_only)
    if batch.targets is not None:
        result, share = executor.total_loss(), 1.0
    else:
        shape = executor.shape(stage.routes(batch)[-1].leaving[0], 0)
        result = executor.results[0] if executor.is_last else ops.zeros(shape, executor.like)
        result = ops.cast(result, executor.like) if pp.size > 1 else result  # as under autocast
        result, share = pp.broadcast(result, pp.size - 1), 1 / stage.mesh.dp.size
    if not ops.is_recording():
        return result
    result = ops.detach(result, requires_grad=True)
    return ops.apply(_Resume(executor, share), result, *given.values())


@dataclass(frozen=True)
class _Resume:
    """Hangs the rest of the schedule on a result's backward pass."""

    executor: Executor
    share: float

    def forward(self, result: Tensor, *given: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return result, ()

    def backward(self, grad: Tensor) -> Sequence[Tensor]:
        executor, model, mesh = self.executor, self.executor.model, self.executor.model.mesh
        if executor.result_grad is not None:
            raise InputError(
                "with pp or dp above 1 a result takes one backward; call the model again"
            )
        executor.result_grad = grad * self.share
        with gradients.reducing(mesh, model.all_parameters()):
            executor.run(schedules.backward_only)
        parts = (gradients.or_zeros(model.ops, x) for x in executor.batches[0].given.values())
        return grad, *(mesh.pp.all_reduce(part) * mesh.dp.size for part in parts)

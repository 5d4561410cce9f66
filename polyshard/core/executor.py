"""Runs any schedule on any stage."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from polyshard.core import gradients, schedules
from polyshard.core.backend import Shape, Tensor
from polyshard.core.batch import Batch
from polyshard.core.placement import Block
from polyshard.core.schedules import Kind, Schedule
from polyshard.core.stage import Stage


class Executor:
    """The state of some micro-batches on their way through one stage."""

    def __init__(self, stage: Stage, batches: Sequence[Batch]) -> None:
        self.stage, self.batches = stage, batches
        self.ops, self.pp = stage.ops, stage.mesh.pp
        self.is_last = self.pp.rank == self.pp.size - 1
        self.like = stage.some_weight()  # activations travel in the weights' type
        self.routes = [stage.routes(batch)[self.pp.rank] for batch in batches]
        self.inputs: dict[int, dict[str, Tensor]] = {}
        self.outputs: dict[int, list[Tensor]] = {}
        self.output_grads: dict[int, list[Tensor]] = {}
        self.results: list[Tensor] = []  # the last stage's outputs, detached

    def run(self, schedule: Schedule) -> None:
        handlers = {
            Kind.RECV_INPUT: self._recv_input,
            Kind.FORWARD: self._forward,
            Kind.SEND_OUTPUT: self._send_output,
            Kind.RECV_GRAD: self._recv_grad,
            Kind.BACKWARD: self._backward,
            Kind.SEND_GRAD: self._send_grad,
        }
        for kind, i in schedule(self.pp.rank, self.pp.size, len(self.batches)):
            handlers[kind](i)

    def _recv_input(self, i: int) -> None:
        entering = self.routes[i].entering
        pairs = zip(entering, self._recv(entering, i, -1), strict=True)
        self.inputs[i] = {b.writes: self.ops.detach(x, requires_grad=True) for b, x in pairs}

    def _forward(self, i: int) -> None:
        tensors = self.stage.run(self.batches[i], self.inputs.get(i, {}))
        self.outputs[i] = [tensors[block.writes] for block in self.routes[i].leaving]
        if self.is_last:
            self.results.append(self.ops.detach(self.outputs[i][0]))

    def _send_output(self, i: int) -> None:
        self._send(self.outputs[i], +1)

    def _recv_grad(self, i: int) -> None:
        self.output_grads[i] = self._recv(self.routes[i].leaving, i, +1)

    def _backward(self, i: int) -> None:
        ops, outputs, pairs = self.ops, self.outputs.pop(i), []
        grads = self.output_grads.pop(i, None) or [ops.tensor(np.ones(()), y) for y in outputs]
        for y, grad in zip(outputs, grads, strict=True):
            if any(y is x for x in self.inputs.get(i, {}).values()):
                ops.set_grad(y, grad)  # it only passed through; this stage's readers add to that
            elif ops.requires_grad(y):  # not if the whole first stage is frozen
                pairs.append((y, grad))
        if pairs:
            ops.backward(*zip(*pairs, strict=True))

    def _send_grad(self, i: int) -> None:
        self._send([gradients.or_zeros(self.ops, x) for x in self.inputs.pop(i).values()], -1)

    def _send(self, tensors: Iterable[Tensor], direction: int) -> None:
        link = self.stage.links[self.pp.rank + min(direction, 0)]
        for x in tensors:
            link.send(self.ops.detach(x), 1 - link.rank)

    def _recv(self, blocks: Iterable[Block], i: int, direction: int) -> list[Tensor]:
        link = self.stage.links[self.pp.rank + min(direction, 0)]
        return [link.recv(_shape(b, self.batches[i]), self.like, 1 - link.rank) for b in blocks]


def forward_backward(stage: Stage, batches: Sequence[Batch], schedule: Schedule) -> float:
    """Leave the step's whole gradient in the parameters, and return its loss on every rank."""
    executor = Executor(stage, batches)
    executor.run(schedule)
    gradients.reduce(stage.mesh, stage.declared())
    return float(stage.ops.numpy(_total_loss(executor)))


def call(stage: Stage, batch: Batch) -> Tensor:
    """The wanted tensor on every stage, as if one differentiable module had made it.

    A loss is that of all replicas together. Its backward pass runs the pipeline backwards and
    reduces the gradients. Those that come from any other result are averaged over replicas, and
    so should those be that leave through the batch's given tensors.
    """
    if stage.mesh.pp.size == stage.mesh.dp.size == 1:
        return stage.run(batch, {})[batch.wanted]
    return stage.ops.uncompiled(_call_across_ranks)(stage, batch)


def _call_across_ranks(stage: Stage, batch: Batch) -> Tensor:
    ops, pp, given = stage.ops, stage.mesh.pp, batch.given
    batch.given = {name: ops.detach(x, requires_grad=True) for name, x in given.items()}
    executor = Executor(stage, [batch])
    executor.run(schedules.forward_only)
    if batch.targets is not None:
        result, share = _total_loss(executor), 1.0
    else:
        shape = _shape(stage.routes(batch)[-1].leaving[0], batch)
        result = executor.results[0] if executor.is_last else ops.zeros(shape, executor.like)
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
        executor, stage, mesh = self.executor, self.executor.stage, self.executor.stage.mesh
        if executor.is_last:
            executor.output_grads[0] = [grad * self.share]
        parameters = stage.all_parameters()
        gradients.keep_once(mesh, parameters)
        executor.run(schedules.backward_only)
        gradients.reduce(mesh, parameters)
        parts = (gradients.or_zeros(stage.ops, x) for x in executor.batches[0].given.values())
        return grad, *(mesh.pp.all_reduce(part) * mesh.dp.size for part in parts)


def _total_loss(executor: Executor) -> Tensor:
    ops, mesh = executor.ops, executor.stage.mesh
    total = sum(executor.results, ops.widen(ops.zeros([1], executor.like)))
    return mesh.dp.all_reduce(mesh.pp.all_reduce(total)).reshape([])


def _shape(block: Block, batch: Batch) -> Shape:
    assert block.shape is not None, "placement sends only what has a shape"
    return block.shape(batch)

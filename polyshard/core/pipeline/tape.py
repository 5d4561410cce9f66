"""Backpropagation between blocks, and activation checkpointing.

Each block has an autograd graph of its own. Stepping through them lets weights be all-gathered,
activations recomputed and gradients reduced a block at a time, without any framework's hooks.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch, Report
from polyshard.core.nn.split_backward import Deferred
from polyshard.core.pipeline.placement import Block, Route
from polyshard.core.pipeline.stage import Stage


class BlockHooks:
    """Called around each block's passes. Which calls are made never depends on the data."""

    def before_pass(self, block: Block, upcoming: Iterable[Block]) -> None:
        """Before a forward or a backward pass, with the blocks whose passes follow it."""

    def after_first_half(self, block: Block) -> None:
        """After a backward pass that has deferred some of the parameters' gradients."""

    def after_backward(self, block: Block) -> None:
        """Once the block's parameters have this micro-batch's gradients."""

    def observe(self, what: str, block: Block, batch: Batch, x: Tensor) -> None:
        """With the block's "output", and the "input gradient" of the tensor that it rewrites."""

    def span(self, name: str, **details: Any) -> AbstractContextManager[Any]:
        """Around each piece of work that a profile shows."""
        return nullcontext()


class _Entry(NamedTuple):
    block: Block
    inputs: dict[str, Any]
    results: tuple[Tensor, list[Report]] | None  # None if they are to be recomputed


class Tape:
    """One micro-batch's way through one stage. Blocks in `recomputed` keep only their inputs."""

    def __init__(
        self, stage: Stage, batch: Batch, hooks: BlockHooks, recomputed: Collection[str]
    ) -> None:
        self.stage, self.batch, self.hooks, self.recomputed = stage, batch, hooks, recomputed
        self.entries: list[_Entry] = []
        self.deferred: list[tuple[Block, list[Deferred]]] = []  # if the backward pass is split
        self.reports: list[Report] = []  # detached, and of the first forward pass only

    def forward(self, route: Route, received: Mapping[str, Tensor]) -> dict[str, Any]:
        """The named tensors after the route's blocks."""
        ops, batch = self.stage.ops, self.batch
        is_recording, tensors = ops.is_recording(), {"batch": batch, **batch.given, **received}
        needs_grad = {block.writes for block in route.with_gradients(route.entering)}
        for i, block in enumerate(route.blocks):
            self.hooks.before_pass(block, route.blocks[i + 1 :])
            has_backward = is_recording and block.path in route.differentiated
            inputs = {name: tensors[name] for name in block.inputs}
            for name in needs_grad & inputs.keys() if has_backward else ():
                inputs[name] = ops.detach(inputs[name], requires_grad=True)
            later = is_recording and block.path in self.recomputed
            with ops.no_grad() if later else nullcontext():
                output, reports = self._run(block, inputs)
            tensors[block.writes] = output
            self.reports += [each._replace(value=ops.detach(each.value)) for each in reports]
            if is_recording:
                self.hooks.observe("output", block, batch, output)
            needs_grad.discard(block.writes)
            if has_backward:
                if isinstance(output, tuple) or not (later or ops.requires_grad(output)):
                    # It stays on the tape for the hooks, and for any auxiliary loss.
                    inputs, output = inputs if reports else {}, None
                else:
                    needs_grad.add(block.writes)
                self.entries.append(_Entry(block, inputs, None if later else (output, reports)))
        return tensors

    def backward(self, grads: dict[str, Tensor], loss_grad: Tensor | None) -> dict[str, Tensor]:
        """From the gradients of the last named tensors to those of the first, in place.

        Auxiliary losses start from `loss_grad`, which is None if the result is not a loss.
        """
        ops = self.stage.ops
        while self.entries:
            block, inputs, results = self.entries.pop()
            self.hooks.before_pass(block, (entry.block for entry in reversed(self.entries)))
            output, reports = results or self._run(block, inputs)
            grad = grads.pop(block.writes, None)
            is_idle = any(output is x for x in inputs.values())  # as a dropout of 0 is
            roots = [] if grad is None or output is None or is_idle else [(output, grad)]
            for report in reports:
                if report.weight and loss_grad is not None:
                    roots.append((report.value, ops.cast(loss_grad * report.weight, report.value)))
            if roots := [root for root in roots if ops.requires_grad(root[0])]:
                with self.hooks.span(f"{block.path} backward"):
                    ops.backward(*zip(*roots, strict=True))
            if self.stage.halves.is_on:
                self.deferred.append((block, self.stage.halves.take()))
                self.hooks.after_first_half(block)
            else:
                self.hooks.after_backward(block)
            for name, x in inputs.items():
                if name == "batch" or name in self.batch.given or isinstance(x, tuple):
                    continue
                parts = grad if output is x else None, ops.grad(x)
                for part in (part for part in parts if part is not None):
                    grads[name] = grads[name] + part if name in grads else part
                if name == block.writes and name in grads:
                    self.hooks.observe("input gradient", block, self.batch, grads[name])
        self.batch.exchanges.clear()
        return grads

    def weight_gradients(self) -> None:
        """The second half of a split backward pass. It reads no weight, so none is all-gathered."""
        while self.deferred:
            block, products = self.deferred.pop(0)
            with self.hooks.span(f"{block.path} weight gradients"):
                while products:
                    products.pop(0).run(self.stage.ops)
            self.hooks.after_backward(block)

    def _run(self, block: Block, inputs: Mapping[str, Any]) -> tuple[Tensor, list[Report]]:
        with self.hooks.span(block.path):
            output = self.stage.run_block(block, self.batch, inputs)
        reports = self.batch.reports.copy()
        self.batch.reports.clear()
        return output, reports

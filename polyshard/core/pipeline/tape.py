"""Backpropagation between blocks. Each block has an autograd graph of its own.

Stepping through them is what lets weights be fetched, activations recomputed and gradients sent
off a block at a time, without any framework's hooks.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.nn.batch import Batch
from polyshard.core.pipeline.placement import Block
from polyshard.core.pipeline.stage import Stage


class BlockHooks:
    """Looks after parameters while blocks run. This one leaves them to the framework."""

    loss_scale = 1.0

    def provide(self, block: Block, upcoming: Iterable[Block]) -> None:
        """Called before each of its passes, with the blocks that are to follow it."""

    def collect(self, block: Block) -> None:
        """Called after each of its backward passes."""

    def recomputes(self, block: Block) -> bool:
        return False

    def observe(self, what: str, block: Block, batch: Batch, x: Tensor) -> None:
        """Called with its "output", and the "input gradient" of the tensor that it rewrites."""


class Tape:
    """One micro-batch's way through some blocks."""

    def __init__(self, stage: Stage, batch: Batch, hooks: BlockHooks) -> None:
        self.stage, self.batch, self.hooks = stage, batch, hooks
        self.entries: list[tuple[Block, dict[str, Any], Tensor | None]] = []

    def forward(self, blocks: Sequence[Block], received: Mapping[str, Tensor]) -> dict[str, Any]:
        """The named tensors after `blocks`."""
        ops, batch = self.stage.ops, self.batch
        is_recording, tensors = ops.is_recording(), {"batch": batch, **batch.given, **received}
        needs_grad = set(received)
        for i, block in enumerate(blocks):
            self.hooks.provide(block, blocks[i + 1 :])
            if not is_recording:
                tensors[block.writes] = self.stage.run_block(block, batch, tensors)
                continue
            inputs = {name: tensors[name] for name in block.inputs}
            for name in needs_grad & inputs.keys():
                inputs[name] = ops.detach(inputs[name], requires_grad=True)
            later = self.hooks.recomputes(block)
            with ops.no_grad() if later else nullcontext():
                output = tensors[block.writes] = self.stage.run_block(block, batch, inputs)
            self.hooks.observe("output", block, batch, output)
            needs_grad.discard(block.writes)
            if later or (not isinstance(output, tuple) and ops.requires_grad(output)):
                needs_grad.add(block.writes)
                self.entries.append((block, inputs, None if later else output))
        return tensors

    def backward(self, grads: dict[str, Tensor]) -> dict[str, Tensor]:
        """From the gradients of the last named tensors to those of the first, in place."""
        ops = self.stage.ops
        while self.entries:
            block, inputs, output = self.entries.pop()
            if (grad := grads.pop(block.writes, None)) is None:
                continue
            self.hooks.provide(block, (entry[0] for entry in reversed(self.entries)))
            if output is None:
                output = self.stage.run_block(block, self.batch, inputs)
            if not any(output is x for x in inputs.values()):  # as that of an idle dropout is
                ops.backward([output], [grad])
            self.hooks.collect(block)
            for name, x in inputs.items():
                if name == "batch" or name in self.batch.given or isinstance(x, tuple):
                    continue
                if (part := grad if output is x else ops.grad(x)) is not None:
                    grads[name] = grads[name] + part if name in grads else part
                    if name == block.writes:
                        self.hooks.observe("input gradient", block, self.batch, part)
        return grads

"""Recording the activations, their gradients and the routing of our own trainer's passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.experts.router import Contest
from polyshard.core.parallel.mappings import gather_from, gather_tokens
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.pipeline.placement import Divided, Written
from polyshard.core.pipeline.tape import BlockHooks
from polyshard.tools.parity.trace import TraceWriter, label_of
from polyshard.training.trainer import Trainer


class Observer(BlockHooks):
    """The hooks that gather each block's tensors, and add them to a trace sample by sample."""

    def __init__(self, trainer: Trainer, writer: TraceWriter) -> None:
        self.trainer = trainer
        self.writer = writer
        self.mesh = trainer.model.mesh
        # The "choices" and the "margins" of each MoE layer's latest pass, by the layer's path.
        self.routing: dict[str, dict[str, Array]] = {}

    def attach(self) -> None:
        """Have the trainer and its routers report to this observer."""
        self.trainer.observe = self.observe  # type: ignore[method-assign]
        preparation = self.trainer.preparation
        preparation.before_step = partial(self._unobserved, preparation.before_step)  # type: ignore[method-assign]

    def _unobserved(
        self, before_step: Callable[[LocalBatch, int], LocalBatch], local: LocalBatch, number: int
    ) -> LocalBatch:
        """Prepare a step with the routers unobserved, since it may sample or run a reference."""
        load = self.trainer.load
        for router in load.routers.values():
            router.observer = None
        local = before_step(local, number)
        for row, router in load.routers.items():
            router.observer = partial(self._note_routing, load.layers[row].path)
        return local

    def observe(self, what: str, written: Written, batch: Batch, x: Tensor) -> None:
        """Record one tensor that a block has written, or the gradient of one that it has read."""
        block, mesh = written.block, self.mesh
        if block.shape is None or written.name == batch.wanted:  # it has no row for each token
            return
        x = mesh.backend.detach(x)
        if isinstance(declared := written.declared(batch), Divided):
            features = declared.split(mesh.tp.size) * math.prod(declared.shape[2:])
            x = gather_from(mesh.tp, x.reshape([x.shape[0], -1]), features)
        elif mesh.layout.sequence:
            x = gather_tokens(mesh.tp, x)
        rows = mesh.backend.numpy(gather_tokens(mesh.cp, x))
        if mesh.tp.rank > 0 or mesh.cp.rank > 0:  # the first of these ranks has the same rows
            return
        scale = 1 if what == "output" else self.trainer.scaler.scale
        self._add_by_sample(what, label_of(written), rows / np.float32(scale), written, batch)
        if what == "output" and written.name == block.outputs[0]:  # once for each pass
            for kind, values in self.routing.get(block.path, {}).items():
                self._add_by_sample(kind, block.path, values, written, batch)

    def _add_by_sample(
        self, what: str, label: str, rows: Array, written: Written, batch: Batch
    ) -> None:
        """Split a micro-batch's rows as those of `written` are split, and record each sample's."""
        start = 0
        for sample in batch.samples:
            stop = start + written.shape(Batch.of([sample], batch.step))[0]
            if not sample.is_filler:
                self.writer.add_rows(what, label, sample.place, rows[start:stop])
            start = stop

    def _note_routing(self, layer: str, chosen: Tensor, contests: list[Contest]) -> None:
        """Keep a router's choices and margins until its layer's output is observed."""
        ops = self.mesh.backend
        margins = _margins(ops, contests, tokens=chosen.shape[0])
        self.routing[layer] = {
            "choices": ops.numpy(gather_tokens(self.mesh.cp, chosen)),
            "margins": ops.numpy(gather_tokens(self.mesh.cp, ops.tensor(margins))),
        }


def _margins(ops: Backend, contests: Sequence[Contest], tokens: int) -> Array:
    """Return each token's smallest gap between a score that was taken and one that was left.

    The gaps are relative to the root mean square of the scores taken. The shape is [tokens, 1].
    """
    margins: Array = np.full([tokens, 1], np.inf)
    for scores, taken in contests:
        ranked = -np.sort(-ops.numpy(scores), 1)
        if taken < ranked.shape[1]:
            gaps = ranked[:, taken - 1 : taken] - ranked[:, taken : taken + 1]
            size = np.sqrt(np.square(ranked[:, :taken], dtype=np.float64).mean()) + 1e-30
            margins = np.minimum(margins, gaps / size)
    return margins

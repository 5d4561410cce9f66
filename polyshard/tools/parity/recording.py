"""One target's steps, as each of its ranks runs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.experts.router import Contest
from polyshard.core.job import Job
from polyshard.core.nn.norms import LayerNorm, RMSNorm
from polyshard.core.parallel.mappings import gather_tokens
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Written
from polyshard.launch.supervisor import Watchdog
from polyshard.lora.adapter import FACTORS, adapter_of
from polyshard.settings import Settings
from polyshard.tools.parity.trace import TraceWriter
from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from polyshard.training.trainer import Diverged, Trainer
from polyshard.weights.checkpoints.saving import save
from polyshard.weights.export.folder import export


class Recording(Settings):
    config: RunConfig
    folder: str
    steps: int
    with_dropout: bool
    by_transformers: bool

    def run(self) -> None:
        config, job = self.config, replace(Job.current(), timeout=self.config.parallel.timeout)
        run, size = Run.prepare(config), config.train.batch_size
        steps = [run.dataset.step(config.seed, i + 1, size) for i in range(self.steps)]
        with Watchdog(job) as watchdog:
            mesh = config.join(config.parallel.layout, job)
            trainer, writer = (
                run.trainer(mesh, upcoming=steps),
                TraceWriter(Path(self.folder), mesh.rank),
            )
            if self.by_transformers:
                self._by_transformers(trainer, steps, writer)
                return
            if not self.with_dropout:
                trainer.model.eval()
            trainer.scaler.scale = min(trainer.scaler.scale, 1024)  # which skips no step
            routed: dict[str, dict[str, Array]] = {}  # of each layer's latest pass
            for row, router in trainer.load.routers.items():
                router.observer = partial(
                    _note_routing, mesh, routed, trainer.load.layers[row].path
                )
            trainer.observe = partial(_observe, trainer, writer, routed)  # type: ignore[method-assign]
            for number, samples in enumerate(steps, 1):
                watchdog.beat(f"step {number}")
                loss = trainer.forward_backward(number, samples)
                for grad in (g for g in trainer.grads if g.rows is not None or not g.replicas.rank):
                    for piece, values in grad.begin_blocks()():
                        start = [part.start for part in piece.index]
                        writer.add_block(
                            "gradient", piece.name, start, values / trainer.scaler.scale
                        )
                try:
                    norm = trainer.update(number, loss)
                except Diverged:  # the comparison will show where
                    norm = None
                writer.end_step(number, loss, norm)

    def _by_transformers(
        self, trainer: Trainer, steps: Sequence[Sequence[Sample]], writer: TraceWriter
    ) -> None:
        model, train, folder = trainer.model, trainer.config, Path(self.folder)
        factors: dict[str, Array] = {}
        for p in (p for p in model.declared() if p.name.endswith(FACTORS)):
            for piece, values in p.begin_blocks()():
                factors.setdefault(piece.name, np.zeros(piece.shape))[piece.index] = values
            p.fill(lambda piece: np.zeros(1))  # so that the export, which merges, is of the base
        save(model, folder / "start")
        export(folder / "start", base := folder / "exported")
        # Only these modules mean the same there: the others add positions, or drop out.
        layers = [b.path for b in model.blocks if b.is_layer]
        norms = [
            b.path for b in model.blocks if isinstance(model.module_of(b), LayerNorm | RMSNorm)
        ]
        frozen = {x.name for p in model.declared() if not p.trainable for x in p.pieces}

        def observe(what: str, path: str, sample: Sample, rows: Array) -> None:
            sample = trainer.objective.arrange(sample, model.spec)
            writer.add_rows(what, path, sample.place, _as_computed(what, sample, rows))

        from polyshard.tools.parity.oracle.training import trace

        results = trace(
            base, adapter_of(model), factors, frozen, train, steps, layers, norms, observe
        )
        for number, (loss, norm, grads) in enumerate(results, 1):
            for name, grad in grads.items():
                writer.add_block("gradient", name, [0] * grad.ndim, grad)
            writer.end_step(number, loss, norm)


def _as_computed(what: str, sample: Sample, rows: Array) -> Array:
    """We compute a pair's shared prompt once, so its rows get the gradients of both documents."""
    if not sample.shared:
        return rows
    second = slice(sample.lengths[0], sample.lengths[0] + sample.shared)
    kept = np.delete(rows, second, 0)
    if what == "input gradient":
        kept[: sample.shared] += rows[second]
    return kept


def _note_routing(
    mesh: Mesh,
    routed: dict[str, dict[str, Array]],
    path: str,
    chosen: Tensor,
    contests: list[Contest],
) -> None:
    """A token's margin is its closest call: the last score taken less the first one left."""
    margins = np.full([chosen.shape[0], 1], np.inf)
    for scores, taken in contests:
        ranked = -np.sort(-mesh.backend.numpy(scores), 1)
        if taken < ranked.shape[1]:
            gaps = ranked[:, taken - 1 : taken] - ranked[:, taken : taken + 1]
            size = np.sqrt(np.square(ranked[:, :taken], dtype=np.float64).mean()) + 1e-30
            margins = np.minimum(margins, gaps / size)
    ops = mesh.backend
    seen = {"choices": chosen, "margins": ops.tensor(margins)}
    routed[path] = {kind: ops.numpy(gather_tokens(mesh.cp, x)) for kind, x in seen.items()}


def _observe(
    trainer: Trainer,
    writer: TraceWriter,
    routed: dict[str, dict[str, Array]],
    what: str,
    written: Written,
    batch: Batch,
    x: Tensor,
) -> None:
    mesh: Mesh = trainer.model.mesh
    block = written.block
    if block.shape is None or written.name == batch.wanted:
        return
    x = mesh.backend.detach(x)
    x = gather_tokens(mesh.tp, x) if mesh.layout.sequence else x
    rows = mesh.backend.numpy(gather_tokens(mesh.cp, x))
    rows = rows / np.float32(1 if what == "output" else trainer.scaler.scale)
    ends = np.cumsum([written.shape(Batch.of([sample], batch.step))[0] for sample in batch.samples])
    seen = {what: rows} | (routed.get(block.path, {}) if what == "output" else {})
    for kind, values in seen.items() if mesh.tp.rank == mesh.cp.rank == 0 else ():
        for sample, part in zip(batch.samples, np.split(values, ends), strict=False):
            if not sample.is_filler:
                writer.add_rows(kind, block.path, sample.place, part)

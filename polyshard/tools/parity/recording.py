"""One target's steps, as each of its ranks runs them."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from polyshard.core.backend import Tensor
from polyshard.core.job import Job
from polyshard.core.nn.batch import Batch
from polyshard.core.nn.norms import LayerNorm, RMSNorm
from polyshard.core.optim.optimizer import Update
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Block
from polyshard.core.registry import find_backend
from polyshard.launch.supervisor import Watchdog
from polyshard.settings import Settings
from polyshard.tools.parity.trace import TraceWriter
from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from polyshard.training.trainer import Diverged, Trainer
from polyshard.weights.export import export
from polyshard.weights.saving import save


class Recording(Settings):
    config: RunConfig
    folder: str
    steps: int
    with_dropout: bool
    by_transformers: bool

    def run(self) -> None:
        config, job = self.config, replace(Job.current(), timeout=self.config.parallel.timeout)
        run = Run.prepare(config)
        with Watchdog(job) as watchdog:
            mesh = config.join(config.parallel.layout, job)
            trainer, writer = run.trainer(mesh), TraceWriter(Path(self.folder), mesh.rank)
            if self.by_transformers:
                self._by_transformers(run, trainer, writer)
                return
            if not self.with_dropout:
                trainer.model.eval()
            trainer.scaler.scale = min(trainer.scaler.scale, 1024)  # which skips no step
            trainer.observe = partial(_observe, trainer, writer)  # type: ignore[method-assign]
            for number in range(1, self.steps + 1):
                watchdog.beat(f"step {number}")
                samples = run.dataset.step(config.seed, number, config.train.batch_size)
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

    def _by_transformers(self, run: Run, trainer: Trainer, writer: TraceWriter) -> None:
        config, train, folder = run.config, run.config.train, Path(self.folder)
        save(trainer.model, folder / "start")
        export(folder / "start", folder / "exported", None, 5 * 10**9)
        # Only these modules mean the same there: the others add positions, or drop out.
        blocks = trainer.model.blocks
        norms = [b for b in blocks if isinstance(trainer.model.module_of(b), LayerNorm | RMSNorm)]
        paths = [block.path for block in blocks if block.is_layer or block in norms]
        frozen = [x.name for p in trainer.model.declared() if not p.trainable for x in p.pieces]
        steps = (
            (
                list(run.dataset.step(config.seed, number, train.batch_size)),
                train.make_optimizer().scalars(Update(number, train.learning_rate(number), 1)),
            )
            for number in range(1, self.steps + 1)
        )
        adapter = find_backend(config.backend).adapter
        assert adapter is not None
        limits = train.label_smoothing, train.clip_norm or math.inf
        results = adapter().trace(
            folder / "exported", paths, frozen, steps, *limits, writer.add_rows
        )
        for number, (loss, norm, grads) in enumerate(results, 1):
            for name, grad in grads.items():
                writer.add_block("gradient", name, [0] * grad.ndim, grad)
            writer.end_step(number, loss, norm)


def _observe(
    trainer: Trainer, writer: TraceWriter, what: str, block: Block, batch: Batch, x: Tensor
) -> None:
    mesh: Mesh = trainer.model.mesh
    if block.shape is None or block.writes == batch.wanted:
        return
    x = mesh.backend.detach(x)
    rows = mesh.backend.numpy(mesh.tp.all_gather(x) if mesh.layout.sequence else x).reshape(
        -1, x.shape[1]
    )
    rows = rows / np.float32(1 if what == "output" else trainer.scaler.scale)
    ends = np.cumsum([block.shape(Batch([sample], batch.step))[0] for sample in batch.samples])
    for sample, part in zip(batch.samples, np.split(rows, ends), strict=False):
        if sample.number >= 0 and mesh.tp.rank == 0:
            writer.add_rows(what, block.path, sample.number, part)


if __name__ == "__main__":  # a rank that `polyshard parity` started
    Recording.model_validate_json(Path(sys.argv[1]).read_bytes()).run()

"""The training step and the loop around it, as every rank runs them."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from polyshard.core import gradients
from polyshard.core.batch import Batch, Sample, Step
from polyshard.core.errors import RunError
from polyshard.core.executor import forward_backward
from polyshard.core.mesh import init
from polyshard.core.optimizer import AdamW
from polyshard.core.schedules import SCHEDULES
from polyshard.core.sharding import divide
from polyshard.models.model import Model
from polyshard.training.config import RunConfig, TrainConfig
from polyshard.training.data import step_samples
from polyshard.training.metrics import Metrics, Recorder
from polyshard.training.rates import learning_rate
from polyshard.training.run import Run


class Trainer:
    def __init__(self, model: Model, config: TrainConfig, schedule: str = "1f1b") -> None:
        self.model, self.config, self.schedule = model, config, SCHEDULES[schedule]
        self.parameters = model.declared()
        tensors, (beta1, beta2) = [p.tensor for p in self.parameters], config.betas
        self.optimizer = AdamW(model.ops, tensors, (beta1, beta2), config.eps, config.weight_decay)

    def step(self, number: int, samples: Sequence[Sample]) -> Metrics:
        """One update. Every rank is given the whole step's samples, and takes its replica's."""
        start, config = time.perf_counter(), self.config
        targets = sum(sample.target_count for sample in samples)
        lr, loss, norm = learning_rate(config, number), 0.0, 0.0
        if targets:  # with none there is nothing to learn, and even decay must not move a weight
            loss = self.forward_backward(number, samples)
            norm = gradients.norm(self.model.mesh, self.parameters)
            if not math.isfinite(loss + norm):
                raise RunError(
                    f"step {number} has loss {loss} and gradient norm {norm}; "
                    f"try a train.lr below {config.lr:g}"
                )
            clip = min(1.0, config.clip_norm / (norm + 1e-6)) if config.clip_norm else 1.0
            self.optimizer.step(lr, clip)
        tokens = sum(len(s.input_ids) for sample in samples for s in (sample, sample.source) if s)
        return Metrics(number, loss, norm, lr, tokens / (time.perf_counter() - start), targets)

    def forward_backward(self, number: int, samples: Sequence[Sample]) -> float:
        config, dp, size = self.config, self.model.mesh.dp, self.config.micro_batch_size
        targets = sum(sample.target_count for sample in samples)
        step = Step(self.model.seed, number, targets, config.label_smoothing, config.dropout)
        mine = [samples[i] for i in divide(len(samples), dp.size)[dp.rank]]
        batches = [Batch(mine[i : i + size], step) for i in range(0, len(mine), size)]
        return forward_backward(self.model, batches, self.schedule)


def train(run: Run) -> None:
    config = run.config
    mesh = init(
        config.backend, device=config.device, attention=config.attention, **config.parallel.degrees
    )
    trainer = Trainer(run.model(mesh), config.train, config.parallel.schedule)
    with Recorder(run, mesh) as recorder:
        for number in range(1, config.train.steps + 1):
            samples = step_samples(run.dataset, config.seed, number, config.train.batch_size)
            recorder.record(trainer.step(number, samples))


if __name__ == "__main__":  # a rank that `polyshard train` started
    train(Run.prepare(RunConfig.model_validate_json(Path(sys.argv[1]).read_bytes())))

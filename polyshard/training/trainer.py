"""The training step and the validation pass, as every rank runs them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from polyshard.core.base.kernels import AdamStep
from polyshard.core.errors import RunError
from polyshard.core.nn.batch import Batch, Sample, Step, micro_batches
from polyshard.core.optim.master_weights import Masters
from polyshard.core.parallel import gradients
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.pipeline import schedules
from polyshard.core.pipeline.executor import Executor
from polyshard.core.pipeline.placement import Placement
from polyshard.core.pipeline.tape import BlockHooks
from polyshard.data.samples import Dataset
from polyshard.models.model import Model
from polyshard.training.config import TrainConfig
from polyshard.training.rates import learning_rate
from polyshard.weights.checkpoint import Checkpoint

FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_PATIENCE = 1000  # updates without an overflow, after which it doubles


class Diverged(RunError):
    pass


@dataclass(frozen=True)
class Metrics:
    step: int
    loss: float  # before the update
    grad_norm: float | None  # before clipping. None if fp16 overflowed, and nothing was updated
    lr: float
    tokens_per_s: float
    flops_per_s: float  # the model's own, over all ranks: recomputation does not count
    peak_memory: int  # bytes, on this rank
    targets: int  # the tokens that the loss is a mean over
    loss_scale: float


class Trainer:
    def __init__(self, model: Model, config: TrainConfig, schedule: str = "1f1b") -> None:
        self.model, self.config, self.schedule = model, config, schedules.SCHEDULES[schedule]
        self.masters = Masters(model, recomputed(model.placement, config.recompute))
        self.is_scaled = model.mesh.precision == "fp16"
        self.masters.loss_scale = FIRST_LOSS_SCALE if self.is_scaled else 1.0
        self.updates = self.calm_updates = 0
        self.norm = 0.0  # of the gradient that the masters hold
        for block in model.blocks if config.compile else ():
            if block.is_layer:
                model.ops.compile(model.module_of(block))

    def step(self, number: int, samples: Sequence[Sample]) -> Metrics:
        """One update. Every rank is given the whole step's samples, and takes its replica's."""
        start, whole = time.perf_counter(), Batch(samples, Step())
        lr, scale = learning_rate(self.config, number), self.masters.loss_scale
        loss = 0.0
        norm: float | None = 0.0
        if whole.target_count:  # with none there is nothing to learn, and even decay must not act
            loss = self.forward_backward(number, samples)
            norm = self.update(number, loss)
        seconds = time.perf_counter() - start
        tokens = whole.tokens + (whole.source.tokens if whole.source else 0)
        rates = tokens / seconds, 6 * self.model.spec.multiply_adds(whole) / seconds
        memory = self.model.ops.peak_memory()
        return Metrics(number, loss, norm, lr, *rates, memory, whole.target_count, scale)

    def forward_backward(self, number: int, samples: Sequence[Sample]) -> float:
        """Leave the step's whole gradient with the masters, and return its loss."""
        model, config = self.model, self.config
        targets = sum(sample.target_count for sample in samples)
        step = Step(
            model.seed, number, targets, config.label_smoothing, config.dropout, one_backward=True
        )
        batches = micro_batches(model.mesh, samples, config.micro_batch_size, step)
        self.masters.begin(len(batches))
        executor = Executor(model, batches, self.masters)
        executor.run(self.schedule)
        self.masters.reduce()
        ops, square = model.ops, self.masters.squared_norm()
        both = ops.concat([ops.cast(executor.total_loss().reshape([1]), square), square], 0)
        loss, square = ops.numpy(both).tolist()  # the step's one wait for the device
        self.norm = math.sqrt(square) / self.masters.loss_scale
        return float(loss)

    def update(self, number: int, loss: float) -> float | None:
        """Apply the gradient. Returns its norm, or None if it has overflowed."""
        config, masters = self.config, self.masters
        norm = self.norm  # the same on all ranks, so all of them skip or none does
        if not math.isfinite(loss + norm):
            if math.isfinite(loss) and masters.loss_scale > 1:
                masters.loss_scale, self.calm_updates = masters.loss_scale / 2, 0
                return None
            fix = 'train.precision "bf16", or ' if self.is_scaled else ""
            raise Diverged(
                f"step {number} has loss {loss} and gradient norm {norm}; "
                f"try {fix}a train.lr below {config.lr:g}"
            )
        self.updates += 1
        self.calm_updates += 1
        factor = gradients.clipping(norm, config.clip_norm or math.inf) / masters.loss_scale
        masters.update(adam_step(config, number, self.updates, factor))
        if self.is_scaled and self.calm_updates >= LOSS_SCALE_PATIENCE:
            masters.loss_scale, self.calm_updates = masters.loss_scale * 2, 0
        return norm

    def tensors(self) -> dict[str, list[Parameter]]:
        """By the names that a checkpoint gives their kinds."""
        means, squares = zip(*(master.moments for master in self.masters.all), strict=True)
        return {"weight": self.masters.weights, "mean": list(means), "square": list(squares)}

    def state(self) -> dict[str, Any]:
        scaling = {"scale": self.masters.loss_scale, "calm_updates": self.calm_updates}
        return {"updates": self.updates, "loss_scaling": scaling if self.is_scaled else None}

    def restore(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.training is not None
        for kind, parameters in self.tensors().items():
            for parameter in parameters:
                parameter.fill(lambda piece: checkpoint.read(piece.name, piece.index, kind))  # noqa: B023
        self.updates = checkpoint.training["updates"]
        if self.is_scaled and (scaling := checkpoint.training["loss_scaling"]):
            self.masters.loss_scale, self.calm_updates = scaling["scale"], scaling["calm_updates"]


def adam_step(config: TrainConfig, number: int, count: int = 1, factor: float = 1) -> AdamStep:
    lr, betas = learning_rate(config, number), (config.betas[0], config.betas[1])
    return AdamStep(count, lr, betas, config.eps, config.weight_decay, factor)


def recomputed(placement: Placement, recompute: bool | int) -> set[str]:
    """The paths of all layers, or of that many at the start of each stage."""
    layers = ([block.path for block in stage if block.is_layer] for stage in placement.stages)
    return {path for paths in layers for path in paths[: None if recompute is True else recompute]}


def evaluate(
    model: Model,
    dataset: Dataset,
    micro_batch_size: int,
    hooks: BlockHooks | None = None,
    on_progress: Callable[[int], None] = lambda done: None,
) -> dict[str, Any]:
    """Over every target of every sample once, without dropout or label smoothing."""
    mesh, total, tokens = model.mesh, 0.0, 0
    stride = micro_batch_size * mesh.dp.size * mesh.pp.size * 2
    for start in range(0, len(dataset), stride):
        samples = [dataset.sample(i, i) for i in range(len(dataset))[start : start + stride]]
        batches = micro_batches(mesh, samples, micro_batch_size, Step(dropout="off"))
        executor = Executor(model, batches, hooks)
        with model.ops.no_grad():
            executor.run(schedules.forward_only)
        total += float(model.ops.numpy(executor.total_loss()))
        tokens += sum(sample.target_count for sample in samples)
        on_progress(start + len(samples))
    if not math.isfinite(loss := total / max(tokens, 1)):
        raise RunError(f"the loss over {dataset.tokens.files[0]} is {loss}; check the weights")
    return {"loss": loss, "perplexity": math.exp(min(loss, 709)), "tokens": tokens}

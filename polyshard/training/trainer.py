"""The training step and the validation pass, as every rank runs them."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

from polyshard.core.batch.batch import Balancing, Batch, Objective, Sample, Step
from polyshard.core.errors import RunError
from polyshard.core.optim.loss_scaling import LossScaler
from polyshard.core.optim.master_weights import MasterWeights
from polyshard.core.optim.optimizer import Optimizer, Update
from polyshard.core.parallel.grad_norm import clipping, squared_norm
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.parallel.reducer import Reducer
from polyshard.core.parallel.zero import Prefetcher
from polyshard.core.pipeline import schedules
from polyshard.core.pipeline.executor import Executor
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.pipeline.placement import Block
from polyshard.core.pipeline.tape import BlockHooks
from polyshard.models.interface.model import Model
from polyshard.objectives.dpo import DPO
from polyshard.objectives.reference import Reference
from polyshard.training.config import TrainConfig
from polyshard.training.load_balance import ExpertLoad
from polyshard.training.profile import Profile
from polyshard.weights.checkpoints.reading import Checkpoint


class Diverged(RunError):
    pass


@dataclass(frozen=True)
class Metrics:
    step: int
    loss: float  # the objective's, before the update
    grad_norm: float | None  # before clipping. None if fp16 overflowed, and nothing was updated
    lr: float
    tokens_per_s: float
    flops_per_s: float  # the model's own, over all ranks: recomputation does not count
    peak_memory: int | None  # bytes on this rank's device, if the framework can tell
    targets: int  # the count that the loss is a mean over
    loss_scale: float
    reported: dict[str, float]  # by the objective and the blocks

    def as_line(self) -> dict[str, Any]:
        line = asdict(self)
        return line | {name: x for name, x in line.pop("reported").items() if name not in line}


class Trainer(BlockHooks):
    """Joins the parts of a step: the executor, the reducer, the optimizer and ZeRO."""

    def __init__(
        self,
        model: Model,
        config: TrainConfig,
        schedule: str = "1f1b",
        objective: Objective | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        self.model, self.config, self.schedule = model, config, schedules.SCHEDULES[schedule]
        self.objective = objective or config.make_objective()
        self.masters = MasterWeights(
            model.mesh, model.declared(), optimizer or config.make_optimizer()
        )
        self.reference: Reference | None = None
        if isinstance(self.objective, DPO):
            is_live = bool(model.adapter and not model.adapter.also_train)
            self.reference = Reference(model, self, config.micro_batch_size, is_live)
        self.scaler, self.updates = LossScaler(model.mesh.precision), 0
        self.load = ExpertLoad(model, config.freeze)
        self.profile: Profile | None = None  # during the steps that are traced
        self.recomputed = model.placement.recomputed(config.recompute)
        self.held = {block.path: model.declared([block]) for block in model.blocks}
        layers = {block.path for block in model.blocks if block.is_layer}
        self.prefetcher = Prefetcher(self.held, self.masters.by_name, layers)
        # Whether linear layers add their gradients into fp32 inside their matmuls. In a compiled
        # layer, each such matmul would break the graph.
        is_mixed = model.mesh.precision != "fp32"
        self.sums_in_matmuls = is_mixed and model.ops.has_mixed_matmul and not config.compile
        if config.compile:
            model.compile_layers()

        # What `forward_backward` leaves for `update` and for the step's metrics.
        self.reducer, self.grads, self.norm = Reducer([]), list[Parameter](), 0.0
        self.count, self.tokens, self.multiply_adds, self.documents = 0, 0, 0, 0
        self.reported: dict[str, float] = {}

    def step(self, number: int, samples: Sequence[Sample]) -> Metrics:
        """One update. Of the whole step's `samples`, this rank reads only its own."""
        start, scale = time.perf_counter(), self.scaler.scale
        loss = self.forward_backward(number, samples)
        with self.span("optimizer"):
            norm = self.update(number, loss)
        seconds, lr = time.perf_counter() - start, self.config.learning_rate(number)
        flops = 6 * self.multiply_adds * self.model.placement.work_left
        speeds = self.tokens / seconds, flops / seconds
        memory = self.model.ops.peak_memory()
        return Metrics(number, loss, norm, lr, *speeds, memory, self.count, scale, self.reported)

    def forward_backward(self, number: int, samples: Sequence[Sample]) -> float:
        """Leave the step's reduced gradient in `grads`, and return its loss."""
        model, config, ops = self.model, self.config, self.model.ops
        with self.span("read samples"):
            local = LocalBatch(model.mesh, samples)
        if self.reference:
            with self.span("reference"):
                self.reference.attach(local)
        self._count(local)
        self.grads, self.reported = [], {}
        if not self.count:
            return 0.0
        # Under DPO, dropout would make the model differ from its reference before it has learnt.
        dropout: Any = "off" if self.reference else config.dropout
        terms = self.documents * len(self.load.layers)
        balancing = Balancing(config.balance_loss, terms) if terms else None
        step = Step(model.seed, number, self.objective, self.count, dropout, True, True, balancing)
        batches = local.micro_batches(config.micro_batch_size, step)

        stages = model.placement.stages_of(model.mesh.pp.rank)
        uses = [p.name for stage in stages for block in stage for p in self.held[block.path]]
        trainable = [p for p in self.masters.parameters.values() if p.trainable]
        self.reducer = Reducer(trainable, Counter(uses * len(batches)))
        executor = Executor(model, batches, self, self.recomputed, self.scaler.scale)
        with model.halves.summing(self.reducer.add_outer if self.sums_in_matmuls else None):
            executor.run(self.schedule)
        with self.span("reduce gradients"):
            self.grads = self.reducer.finish()

        square = squared_norm(model.mesh, self.grads)
        figures = ops.concat([square, ops.cast(executor.metrics(), square)], 0)
        square, *values = ops.numpy(figures).tolist()  # the one wait for the passes to end
        self.norm = math.sqrt(square) / self.scaler.scale
        self.reported = dict(zip(executor.metric_names, values, strict=True))
        self.reported |= self.load.measure(batches) if balancing else {}
        return self.reported.pop("loss")

    def _count(self, local: LocalBatch) -> None:
        mine = [self.objective.count(local.samples), 0, 0, 0]
        if local.samples:
            batch = Batch(local.samples, Step())
            tokens = sum(batch.lengths) + (batch.source.tokens if batch.source else 0)
            mine[1:] = tokens, round(self.model.spec.multiply_adds(batch)), len(batch.lengths)
        self.count, self.tokens, self.multiply_adds, self.documents = local.totals(*mine)

    def before_pass(self, block: Block, upcoming: Iterable[Block]) -> None:
        if self.model.mesh.layout.zero == 3:
            self.prefetcher.fetch(block.path, (each.path for each in upcoming))

    def span(self, name: str, **details: Any) -> AbstractContextManager[Any]:
        return self.profile.span(name, details) if self.profile else nullcontext()

    def after_first_half(self, block: Block) -> None:
        self.reducer.hold(p for p in self.held[block.path] if p.trainable)

    def after_backward(self, block: Block) -> None:
        self.reducer.collect(p for p in self.held[block.path] if p.trainable)

    def update(self, number: int, loss: float) -> float | None:
        """Apply the gradient. Returns its norm, or None if it has overflowed."""
        if not self.count:  # there is nothing to learn, and even weight decay must not act
            return 0.0
        config, norm = self.config, self.norm  # the same on all ranks, so all skip or none does
        if not math.isfinite(loss + norm):
            if math.isfinite(loss) and self.scaler.back_off():
                return None
            fix = 'train.precision "bf16", or ' if self.scaler.is_on else ""
            raise Diverged(
                f"step {number} has loss {loss} and gradient norm {norm}; "
                f"try {fix}a train.lr below {config.lr:g}"
            )
        self.updates += 1
        factor = clipping(norm, config.clip_norm or math.inf) / self.scaler.scale
        self.masters.update(self.grads, Update(self.updates, config.learning_rate(number), factor))
        if config.balance_bias_rate:
            self.load.move_biases(self.masters, config.balance_bias_rate)
        self.scaler.note_update()
        return norm

    def state(self) -> dict[str, Any]:
        return {"updates": self.updates, "loss_scaling": self.scaler.state()}

    def restore(self, checkpoint: Checkpoint) -> None:
        """All but the weights that the checkpoint leaves to its base."""
        assert checkpoint.training is not None
        for kind, parameters in self.masters.tensors().items():
            for parameter in (p for p in parameters if checkpoint.holds(p.logical_names[0])):
                parameter.fill(lambda piece: checkpoint.read(piece.name, piece.index, kind))  # noqa: B023
        self.masters.publish()
        self.updates = checkpoint.training["updates"]
        self.scaler.restore(checkpoint.training["loss_scaling"])

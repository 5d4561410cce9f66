"""Measuring each target's log-probability without gradients, and keeping it with its sample."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.core.batch.step import Step
from polyshard.core.nn.lm_head import LMHead
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.objectives.preparation import Runner


def with_log_probs(
    runner: Runner, local: LocalBatch, name: str, temperature: float, *, as_base_model: bool
) -> LocalBatch:
    """Give each sample its targets' log-probabilities as the extra `name`, on all ranks."""
    mesh, ops, recorder = local.mesh, local.mesh.backend, _Recorder(temperature)
    runner.forward(local, Step(objective=recorder, dropout="off", as_base_model=as_base_model))

    # Each target is on one context-parallel rank of the last stage, and the others add a zero.
    values = np.zeros(sum(sample.target_count for sample in local.samples) + 1, np.float32)
    if recorder.found:
        values[np.concatenate(recorder.places)] = ops.numpy(ops.concat(recorder.found, 0))[:, 0]
    values = ops.numpy(mesh.all_reduce(ops.tensor(values), ("cp", "pp")))
    own = iter(np.split(values, np.cumsum([sample.target_count for sample in local.samples])))
    return local.map(lambda x: replace(x, extras={**x.extras, name: at_targets(x, next(own))}))


def at_targets(sample: Sample, values: Array) -> Array:
    """Return an extra that has `values` at the tokens with a target, and zeros elsewhere."""
    extra = np.zeros(len(sample.input_ids), np.float32)
    extra[sample.targets != IGNORE] = values
    return extra


@dataclass
class _Recorder:
    """A loss of zero that keeps the log-probabilities of this rank's targets."""

    temperature: float
    found: list[Tensor] = field(default_factory=list)
    places: list[Array] = field(default_factory=list)  # their indices among the replica's targets
    seen: int = 0  # the number of the replica's targets in earlier micro-batches
    reports: tuple[str, ...] = ()

    def loss(self, head: LMHead, hidden: Tensor, batch: Batch) -> Tensor:
        log_probs = head.token_log_probs(hidden, batch, self.temperature)
        has_target = np.concatenate([sample.targets != IGNORE for sample in batch.samples])
        if batch.target_count:
            places = batch.packed.cut([self.seen + has_target.cumsum() - 1])
            self.places.append(places[np.asarray(batch.packed.indices["target_rows"])])
            self.found.append(log_probs)
        self.seen += int(has_target.sum())
        return head.ops.widen(head.ops.zeros([], hidden))

"""The base class of built models: padded native tensors in, logits or a loss out."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.parallel.mappings import gather_tokens
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline import calling
from polyshard.core.pipeline.micro_batches import micro_batch
from polyshard.core.pipeline.placement import Placement
from polyshard.core.pipeline.stage import Stage
from polyshard.models.interface.padding import pad
from polyshard.models.interface.rank_checks import RankChecks
from polyshard.models.spec import Spec


@dataclass(frozen=True)
class Output:
    """The result of a call, with one field set. Logits are never held whole beside a loss."""

    logits: Tensor | None = None  # [batch, length, vocabulary]; zeros at padding
    loss: Tensor | None = None
    encoder_last_hidden_state: Tensor | None = None


class Model(Stage):
    """One rank's share of a model. A replica's ranks give the same inputs, and get one output."""

    def __init__(self, mesh: Mesh, spec: Spec, placement: Placement, seed: int) -> None:
        super().__init__(mesh, placement)
        self.spec = spec
        self.seed = seed
        self.generation_config: Mapping[str, Any] = {}  # transformers' settings, kept for export
        self.original: Mapping[str, bytes] = {}  # on rank 0, what else an export carries over
        self.base: Any = None  # the folder or hub model that it came from, without any adapter
        self.calls = 0  # in training mode; the step in a dropout mask's address
        self.checks = RankChecks()

    def prepare(self, *inputs: Any, **named: Any) -> tuple[Batch, Array]:
        """Return a call's real tokens as a batch, and a mask of their places in its output."""
        raise NotImplementedError

    def check_ranks(self, inputs: Sequence[Any], named: Mapping[str, Any], **more: Any) -> None:
        """Refuse, on all ranks, a user's call in which those of a replica differ."""
        call = inspect.signature(self.prepare).bind(*inputs, **named)
        call.apply_defaults()
        self.checks.before_call(self, call.arguments | more)

    def _batch(
        self, samples: Sequence[Sample], given: Mapping[str, Tensor], wanted: str = "output"
    ) -> Batch:
        """Return a batch of this replica's samples, numbered and counted with the others'."""
        ops = self.ops
        group = self.mesh.batch_group
        first = group.rank * len(samples)
        count = sum(sample.target_count for sample in samples)
        if group.size > 1 and samples[0].targets is not None:
            counts = ops.numpy(group.all_gather(ops.tensor(np.array([len(samples), count]))))
            first = int(counts[: group.rank, 0].sum())
            count = int(counts[:, 1].sum())
        numbered = [
            replace(s, place=i, source=s.source and replace(s.source, place=i))
            for i, s in enumerate(samples, first)
        ]
        if self.training:
            self.calls += 1
        step = Step(seed=self.seed, number=self.calls, count=count)
        return micro_batch(self.mesh, numbered, numbered[0], step, given=given, wanted=wanted)

    def forward(self, *inputs: Any, **named: Any) -> Output:
        """Run the model on the arguments that `prepare` takes."""
        if self.mesh.world.size > 1:
            self.ops.eager(self.check_ranks)(inputs, named)
        batch, real = self.prepare(*inputs, **named)
        result = calling.call(self, batch)
        if batch.targets is not None:
            return Output(loss=result)
        result = gather_tokens(self.mesh.cp, result)
        if self.mesh.cp.size > 1 or self.mesh.layout.sequence:  # which may have added fillers
            result = result[: int(real.sum())]
        padded = self.ops.eager(pad)(self.ops, result, real)
        if batch.wanted == "output":
            return Output(logits=padded)
        return Output(encoder_last_hidden_state=padded)

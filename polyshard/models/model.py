"""What every model is to its user: padded native tensors in, logits or a loss out."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.group import Solo
from polyshard.core.nn.batch import Batch, Sample, Step
from polyshard.core.nn.objectives import NextToken
from polyshard.core.parallel.agreement import SEED_ALIKE, check_divided, check_same
from polyshard.core.parallel.mappings import gather_tokens
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline import calling
from polyshard.core.pipeline.micro_batches import micro_batch
from polyshard.core.pipeline.placement import Placement
from polyshard.core.pipeline.stage import Stage
from polyshard.models.padding import pad
from polyshard.models.spec import Spec


@dataclass(frozen=True)
class Output:
    """One of these is set. With a loss there are no logits: training never holds them."""

    logits: Tensor | None = None  # [batch, length, vocabulary]; zeros at padding
    loss: Tensor | None = None
    encoder_last_hidden_state: Tensor | None = None


class Model(Stage):
    """Every rank of a replica calls it with the same inputs, and gets the same output."""

    def __init__(self, mesh: Mesh, spec: Spec, placement: Placement, seed: int) -> None:
        super().__init__(mesh, placement)
        self.spec = spec
        self.seed = seed
        self.generation_config: Mapping[str, Any] = {}  # transformers' settings, kept for export
        self.base: Any = (
            None  # the folder or hub model that it was loaded from, without any adapter
        )
        self.calls = 0  # in training mode; the step in a dropout mask's address
        self._checked_modes: list[tuple[bool, ...]] = []

    def prepare(self, *inputs: Any, **named: Any) -> tuple[Batch, Array]:
        """A call's real tokens, and where they stand in its padded output."""
        raise NotImplementedError

    def check_half(self, name: str) -> None:
        """Refuse an encoder-decoder that was built without that half."""

    def check_ranks(self, inputs: Sequence[Any], named: Mapping[str, Any], **more: Any) -> None:
        """Refuse a user's call in which the ranks of a replica differ, on all of them."""
        mesh, ops = self.mesh, self.ops
        call = inspect.signature(self.prepare).bind(*inputs, **named)
        call.apply_defaults()
        given = {k: getattr(x, "encoder_last_hidden_state", x) for k, x in call.arguments.items()}
        given |= {k: ops.host(x) for k, x in given.items() if isinstance(x, list)}
        has_loss = given.get("labels") is not None or bool(given.get("next_token_loss"))
        mode = self.training, ops.is_recording(), has_loss
        given |= more | {"model.training": self.training}
        fix = "ranks that differ only in tp, cp or pp make the same call, so choose data by dp.rank"
        # Without a loss, a replica may be called on its own.
        replicas = mesh.batch_group if has_loss else Solo(ops, [mesh.rank])
        if mesh.size > mesh.batch_group.size:
            replicas.together(lambda: check_same([mesh.tp, mesh.cp, mesh.pp], given, fix))
        if mode not in self._checked_modes:
            (mesh.world if has_loss else mesh.pp).together(lambda: self._check_weights(has_loss))
            self._checked_modes.append(mode)

    def _check_weights(self, has_loss: bool) -> None:
        """A user may have added layers, or changed these."""
        mesh, declared, everything = self.mesh, self.declared(), self.all_parameters()
        added = everything[len(declared) :]
        copies = {p.name: p.tensor for p in added if p.sharding.is_copied}
        is_reduced = has_loss or (bool(added) and self.ops.is_recording())
        replicas = mesh.replica_group if is_reduced else mesh.cp
        first = {p.name: p.tensor for p in declared[:1] if not p.sharding.stack}
        check_same([mesh.tp, replicas], copies, SEED_ALIKE)
        mesh.tp.together(lambda: check_same([replicas], first, "load one model on every rank"))
        check_divided(declared)

    def _batch(
        self, samples: Sequence[Sample], given: Mapping[str, Tensor], wanted: str = "output"
    ) -> Batch:
        """This replica's samples, numbered and counted with those of the others."""
        ops, group, objective = self.ops, self.mesh.batch_group, NextToken()
        first, count = group.rank * len(samples), objective.count(samples)
        if group.size > 1 and samples[0].targets is not None:
            counts = ops.numpy(group.all_gather(ops.tensor(np.array([len(samples), count]))))
            first, count = int(counts[: group.rank, 0].sum()), int(counts[:, 1].sum())
        numbered = [
            replace(s, number=i, source=s.source and replace(s.source, number=i))
            for i, s in enumerate(samples, first)
        ]
        self.calls += self.training
        step = Step(self.seed, self.calls, objective, count)
        return micro_batch(self.mesh, numbered, numbered[0], step, given=given, wanted=wanted)

    def forward(self, *inputs: Any, **named: Any) -> Output:
        """Takes what `prepare` does."""
        if self.mesh.size > 1:
            self.ops.uncompiled(self.check_ranks)(inputs, named)
        batch, real = self.prepare(*inputs, **named)
        result = calling.call(self, batch)
        if batch.targets is not None:
            return Output(loss=result)
        if self.mesh.cp.size > 1:  # and without the fillers
            result = gather_tokens(self.mesh.cp, result)[: int(real.sum())]
        padded = self.ops.uncompiled(pad)(self.ops, result, real)
        return Output(padded) if batch.wanted == "output" else Output(None, None, padded)

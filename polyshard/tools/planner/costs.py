"""What each block costs the first tensor-parallel rank, whose shards are the largest."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyshard.core.nn.batch import Batch, Sample, Step
from polyshard.core.nn.dpo import DPO
from polyshard.core.nn.lora import Adapter
from polyshard.core.nn.objectives import NextToken
from polyshard.core.parallel.layout import Layout
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.shapes.backend import shape_mesh
from polyshard.models import Spec
from polyshard.models.build import build_empty
from polyshard.models.freezing import find_frozen
from polyshard.training.config import TrainConfig


@dataclass(frozen=True)
class Cost:
    """In bytes, for one micro-batch."""

    parameters: list[Parameter]
    output: int
    kept: int  # for its backward pass, its output included
    passing: int  # the most that one of its passes needs beyond that
    sent_forward: float
    sent_backward: float

    @functools.cached_property
    def trainable_size(self) -> int:
        return sum(p.size for p in self.parameters if p.trainable)


class Workload:
    """A model, and documents of one length. An encoder-decoder's sources have that length too.

    Under DPO a sample is two documents that share no prompt, which is the most that it can cost.
    """

    def __init__(
        self,
        spec: Spec,
        train: TrainConfig,
        length: int,
        on_gpu: bool,
        is_fused: bool = False,
        adapter: Adapter | None = None,
        is_adapter_new: bool = True,
    ) -> None:
        self.spec, self.train, self.length = spec, train, length
        self.on_gpu, self.is_fused = on_gpu, is_fused
        self.blocks, self.frozen = spec.blocks(), find_frozen(spec, train.freeze, adapter)
        self.optimizer = train.make_optimizer()
        # Whether each step also runs the base alone. Any other reference is computed beforehand.
        self.has_reference_pass = bool(
            train.has_pairs and adapter and is_adapter_new and not adapter.also_train
        )
        positions = np.tile(np.arange(length), 2 if train.has_pairs else 1)
        ids = np.zeros_like(positions)
        source = spec.source(0, ids)
        source = source and replace(source, position_ids=positions)
        self.sample = Sample(0, ids, positions, ids, source, reference=np.zeros(2))
        self.multiply_adds = spec.multiply_adds(Batch([self.sample], Step()))  # of one sample
        self.costs = functools.cache(self._costs)

    def _costs(self, tp: int, sequence: bool, samples: int) -> dict[str, Cost]:
        layout, device = Layout(tp=tp, sequence=sequence), "cuda" if self.on_gpu else "cpu"
        mesh = replace(shape_mesh(layout, 0, device, self.is_fused), precision=self.train.precision)
        model, ops = build_empty(self.spec, mesh, frozen=self.frozen), mesh.backend
        # A plugin's objective may need values or a framework, so the one that it extends stands in.
        step = Step(objective=NextToken(self.train.label_smoothing), dropout=self.train.dropout)
        step = Step(objective=DPO(), dropout="off") if self.train.has_pairs else step
        (batch,) = LocalBatch(mesh, [self.sample] * samples).micro_batches(samples, step)
        ledger, costs, outputs = model.some_weight().ledger, {}, []
        tensors: dict[str, Any] = {"batch": batch}
        for block in model.blocks:
            before, ledger.peak, ledger.sent = ledger.live, ledger.live, 0
            outputs.append(output := model.run_block(block, batch, tensors))
            kept, forward, ledger.sent, size = ledger.live - before, ledger.sent, 0, 0
            if not isinstance(output, tuple):
                if has_backward := ops.requires_grad(output):
                    ops.backward([output], [output])
                size, output = output.nbytes, ops.detach(output, requires_grad=has_backward)
            tensors[block.writes], passing = output, ledger.peak - before - kept
            parameters = model.declared([block])
            costs[block.path] = Cost(parameters, size, kept, passing, forward, ledger.sent)
        return costs

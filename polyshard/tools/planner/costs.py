"""What each block costs the first tensor-parallel rank, whose shards are the largest."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from polyshard.core.backend import Backend
from polyshard.core.job import Job
from polyshard.core.nn.batch import Batch, Sample, Step, micro_batches
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.shapes.backend import Sketch, Sketcher
from polyshard.models import Spec
from polyshard.models.build import build_empty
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
    def size(self) -> int:
        return sum(p.size for p in self.parameters)


class Workload:
    """A model, and samples of one length. An encoder-decoder's sources have that length too."""

    def __init__(
        self, spec: Spec, train: TrainConfig, length: int, on_gpu: bool, is_fused: bool = False
    ) -> None:
        self.spec, self.train, self.length = spec, train, length
        self.on_gpu, self.is_fused = on_gpu, is_fused
        self.blocks = spec.blocks()
        blank = Sample.blank(0, length)
        source = spec.source(0, blank.input_ids)
        self.sample = replace(blank, targets=np.zeros(length, np.int64), source=source)
        self.multiply_adds = spec.multiply_adds(Batch([self.sample], Step()))  # of one sample
        self.costs = functools.cache(self._costs)

    def _costs(self, tp: int, sequence: bool, samples: int) -> dict[str, Cost]:
        ops = Sketcher(Job(size=tp), self.on_gpu, self.is_fused)
        mesh = Mesh(cast(Backend, ops), {"tp": tp, "pp": 1, "dp": 1})
        model = build_empty(self.spec, mesh.but(precision=self.train.precision, sequence=sequence))
        step = Step(dropout=self.train.dropout)
        (batch,) = micro_batches(model.mesh, [self.sample] * samples, samples, step)
        ledger, costs, outputs = ops.ledger, {}, []
        tensors: dict[str, Any] = {"batch": batch}
        for block in model.blocks:
            before = ledger.peak = ledger.live
            ledger.sent, ops.backward_passes, ops.recording = 0, [], True
            outputs.append(output := model.run_block(block, batch, tensors))
            tensors[block.writes] = output
            kept, forward, ledger.sent, ops.recording = ledger.live - before, ledger.sent, 0, False
            for function, grad, saved in ops.backward_passes:
                function.backward(grad, *saved)
            size = output.nbytes if isinstance(output, Sketch) else 0
            passing = ledger.peak - before - kept
            costs[block.path] = Cost(
                model.declared([block]), size, kept, passing, forward, ledger.sent
            )
        return costs

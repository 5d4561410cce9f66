"""What each block costs the first tensor-parallel rank, whose shards are the largest.

Experts are taken to get equal shares of the tokens.
"""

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
from polyshard.core.parallel.sharding import Split, part_of
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.pipeline.placement import Block, Placement
from polyshard.core.pipeline.stage import Stage
from polyshard.core.shapes.backend import shape_mesh
from polyshard.core.shapes.tensor import ring
from polyshard.models import Spec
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
    dispatched_forward: float  # to other ranks' experts, and back
    dispatched_backward: float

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
        self.experts = min((block.experts for block in self.blocks if block.experts), default=0)
        self.costs, self._measured = functools.cache(self._costs), functools.cache(self._measure)

    def _costs(self, tp: int, sequence: bool, samples: int, ep: int) -> dict[str, Cost]:
        """Beyond two ranks, `ep` changes only the experts held and the share of rows that leave."""
        costs = self._measured(tp, sequence, samples, min(ep, 2))
        if ep <= 2:
            return costs
        more = ring(ep) / ring(2)
        return {
            path: replace(
                cost,
                parameters=[_divided(p, ep) for p in cost.parameters],
                dispatched_forward=cost.dispatched_forward * more,
                dispatched_backward=cost.dispatched_backward * more,
            )
            for path, cost in costs.items()
        }

    @functools.cached_property
    def twins(self) -> dict[str, str]:
        """From each layer to the first that has the same parameters and costs on one rank."""
        costs, firsts, twins = self._run(self.blocks, 1, False, 1, 1), dict[Any, str](), {}
        for block in (
            b for b in self.blocks if b.is_layer and b.writes in b.inputs and not b.stored_as
        ):
            cost = costs[block.path]
            held = [
                (p.name.removeprefix(block.path), p.sharding, p.trainable) for p in cost.parameters
            ]
            twins[block.path] = firsts.setdefault(
                (cost.kept, cost.passing, *block.inputs, *held), block.path
            )
        return twins

    def _measure(self, tp: int, sequence: bool, samples: int, ep: int) -> dict[str, Cost]:
        twins = {path: twin for path, twin in self.twins.items() if path != twin}
        costs = self._run(
            [b for b in self.blocks if b.path not in twins], tp, sequence, samples, ep
        )
        for path, twin in twins.items():
            held = [replace(p, name=p.name.replace(twin, path, 1)) for p in costs[twin].parameters]
            costs[path] = replace(costs[twin], parameters=held)
        return costs

    def _run(
        self, blocks: list[Block], tp: int, sequence: bool, samples: int, ep: int
    ) -> dict[str, Cost]:
        layout, device = Layout(tp, 1, ep, sequence, ep=ep), "cuda" if self.on_gpu else "cpu"
        mesh = replace(shape_mesh(layout, 0, device, self.is_fused), precision=self.train.precision)
        model, ops = Stage(mesh, Placement(blocks, 1, frozen=self.frozen)), mesh.backend
        # A plugin's objective may need values or a framework, so the one that it extends stands in.
        step = Step(objective=NextToken(self.train.label_smoothing), dropout=self.train.dropout)
        step = Step(objective=DPO(), dropout="off") if self.train.has_pairs else step
        (batch,) = LocalBatch(mesh, [self.sample] * samples * ep).micro_batches(samples, step)
        ledger, costs, outputs = model.some_weight().ledger, {}, []
        tensors: dict[str, Any] = {"batch": batch}
        for block in model.blocks:
            before, ledger.peak, ledger.sent, ledger.dispatched = ledger.live, ledger.live, 0, 0
            outputs.append(output := model.run_block(block, batch, tensors))
            kept, forward, ledger.sent, size = ledger.live - before, ledger.sent, 0, 0
            dispatched, ledger.dispatched = ledger.dispatched, 0
            if not isinstance(output, tuple):
                if has_backward := ops.requires_grad(output):
                    ops.backward([output], [output])
                size, output = output.nbytes, ops.detach(output, requires_grad=has_backward)
            tensors[block.writes], passing = output, ledger.peak - before - kept
            parameters = model.declared([block])
            traffic = forward, ledger.sent, dispatched, ledger.dispatched
            costs[block.path] = Cost(parameters, size, kept, passing, *traffic)
        return costs


def _divided(p: Parameter, ep: int) -> Parameter:
    """`p`, as the first of `ep` ranks holds it."""
    if not p.sharding.stack:
        return p
    first = Split.even(len(part_of(p.sharding.stack.size, ep, 0)), 1)
    return replace(p, sharding=replace(p.sharding, stack=first))

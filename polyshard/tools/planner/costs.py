"""What each block costs the first rank of its stage, whose shards are the largest.

Experts are taken to get equal shares of the tokens.
"""

from __future__ import annotations

import functools
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.sample import Sample
from polyshard.core.batch.step import Step
from polyshard.core.parallel.layout import Layout
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.parallel.sharding import Split, part_of
from polyshard.core.pipeline.micro_batches import LocalBatch
from polyshard.core.pipeline.placement import Block, Placement
from polyshard.core.pipeline.stage import Stage
from polyshard.core.shapes.backend import shape_mesh
from polyshard.core.shapes.tensor import ring
from polyshard.lora.adapter import Adapter, is_base_the_start
from polyshard.models import Spec
from polyshard.models.freezing import find_frozen
from polyshard.objectives.built_in import stand_in_for
from polyshard.training.config import TrainConfig

# The columns of `Cost.work`. The last four are bytes: read and written, and sent along each axis.
FLOPS, TOUCHED, TP, CP, EP = range(5)


class Cut(NamedTuple):
    """What a block's costs depend on, of a layout and its schedule."""

    tp: int = 1
    sequence: bool = False
    cp: int = 1
    ep: int = 1
    is_split: bool = False  # the backward pass


@dataclass(frozen=True)
class Cost:
    """For one micro-batch. Sizes are in bytes."""

    parameters: list[Parameter]
    outputs: dict[str, int]  # by name
    kept: int  # for its backward pass, its output included
    passing: int  # the most that one of its passes needs beyond that
    waiting: int  # between the halves of a split backward pass
    work: Array  # a row for each of the forward pass, the backward pass and its second half

    @property
    def output(self) -> int:
        return sum(self.outputs.values())

    @functools.cached_property
    def size(self) -> int:
        return sum(p.size for p in self.parameters)

    @functools.cached_property
    def trainable_size(self) -> int:
        return sum(p.size for p in self.parameters if p.trainable)


def planned_precision(train: TrainConfig, on_gpu: bool) -> str:
    """The run's precision. For "auto", any GPU is taken to have bf16, as all the presets do."""
    if train.precision != "auto":
        return train.precision
    return "bf16" if on_gpu else "fp32"


class Workload:
    """A model, and documents of one length. An encoder-decoder's sources have that length too.

    A preference pair is two documents that share no prompt, which is the most that it can cost.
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
        train = train.model_copy(update={"precision": planned_precision(train, on_gpu)})
        self.spec, self.train, self.length = spec, train, length
        self.on_gpu, self.is_fused = on_gpu, is_fused
        self.item = 4 if train.precision == "fp32" else 2  # bytes
        self.blocks, self.frozen = spec.blocks(), find_frozen(spec, train.freeze, adapter)
        self.optimizer = train.make_optimizer()
        # A user's objective may need values or a framework, which the shape backend does not have.
        self.objective = stand_in_for(train.make_objective())
        self.extra_forward_passes = self.objective.extra_forward_passes(
            is_base_the_start=is_base_the_start(adapter, is_adapter_new=is_adapter_new)
        )
        lengths = (length,) * self.objective.rows.documents
        positions = np.tile(np.arange(length), len(lengths))
        ids = np.zeros_like(positions)
        source = Sample(0, ids, positions, lengths) if spec.has_encoder else None
        self.sample = self.objective.planned_sample(Sample(0, ids, positions, lengths, ids, source))
        self.experts = min((block.experts for block in self.blocks if block.experts), default=0)
        self.costs, self._measured = functools.cache(self._costs), functools.cache(self._measure)
        self.parameters = functools.cache(self._parameters)

    def sums_in_matmul(self, p: Parameter) -> bool:
        """Whether the matmul that computes the gradient of `p` also adds it to the fp32 sum."""
        is_linear = p.in_layer and len(p.shape) == 2 and not p.sharding.stack
        return is_linear and self.is_fused and self.item == 2 and not self.train.compile

    def _costs(self, cut: Cut, samples: int) -> dict[str, Cost]:
        """Beyond two ranks, `ep` changes only the experts held and the share of rows that leave."""
        if cut.ep == 1:
            return self._measured(cut, samples)
        alone, costs = (self._measured(cut._replace(ep=ep), samples) for ep in (1, 2))
        divided = {}
        for path, cost in costs.items():
            work = cost.work.copy()
            work[:, CP] = alone[path].work[:, CP]  # the other all-to-alls are the experts'
            work[:, EP] = (cost.work[:, CP] - work[:, CP]) * ring(cut.ep) / ring(2)
            divided[path] = replace(
                cost, parameters=self.parameters(cut.tp, cut.ep)[path], work=work
            )
        return divided

    def _parameters(self, tp: int, ep: int) -> dict[str, list[Parameter]]:
        costs = self._measured(Cut(tp, tp > 1), 1)
        return {path: [_divided(p, ep) for p in cost.parameters] for path, cost in costs.items()}

    @functools.cached_property
    def twins(self) -> dict[str, str]:
        """From each layer to the first that has the same parameters and costs on one rank."""
        costs, firsts, twins = self._run(self.blocks, Cut(), 1), dict[Any, str](), {}
        for block in (
            b
            for b in self.blocks
            if b.is_layer and set(b.outputs) <= set(b.inputs) and not b.stored_as
        ):
            cost = costs[block.path]
            held = [
                (p.name.removeprefix(block.path), p.sharding, p.trainable) for p in cost.parameters
            ]
            figures = cost.kept, cost.passing, *cost.work[:, FLOPS]
            twins[block.path] = firsts.setdefault((*figures, *block.inputs, *held), block.path)
        return twins

    def _measure(self, cut: Cut, samples: int) -> dict[str, Cost]:
        twins = {path: twin for path, twin in self.twins.items() if path != twin}
        costs = self._run([b for b in self.blocks if b.path not in twins], cut, samples)
        is_first = (cut, samples) == (Cut(cut.tp, cut.tp > 1), 1)
        for path, twin in twins.items():
            if is_first:
                own = costs[twin].parameters
                held = [replace(p, name=p.name.replace(twin, path, 1)) for p in own]
            else:
                held = self.parameters(cut.tp, cut.ep)[path]
            costs[path] = replace(costs[twin], parameters=held)
        return costs

    def _run(self, blocks: list[Block], cut: Cut, samples: int) -> dict[str, Cost]:
        layout = Layout(tp=cut.tp, dp=cut.ep, cp=cut.cp, ep=cut.ep, sequence=cut.sequence)
        mesh = shape_mesh(layout, 0, "cuda" if self.on_gpu else "cpu", self.is_fused)
        mesh = replace(mesh, precision=self.train.precision)
        model = Stage(mesh, Placement(blocks, 1, frozen=self.frozen))
        dropout = self.train.dropout if self.objective.uses_dropout else "off"
        step = Step(objective=self.objective, dropout=dropout)
        (batch,) = LocalBatch.of(mesh, [self.sample] * samples * cut.ep).micro_batches(
            samples, step
        )
        tensors, graphs = {"batch": batch}, list[Tensor]()
        with model.split_backward.on() if cut.is_split else nullcontext():
            return {block.path: _cost(model, block, tensors, graphs) for block in model.blocks}


def _cost(model: Stage, block: Block, tensors: dict[str, Any], graphs: list[Tensor]) -> Cost:
    """Run a block's passes. Its outputs join `tensors`, and `graphs` keeps what it has saved."""
    ops, ledger, work = model.ops, model.some_weight().ledger, np.zeros([3, 5])

    def read(row: int) -> None:
        work[row, :EP] = ledger.flops, 2 * ledger.made, ledger.sent, ledger.dispatched
        ledger.flops, ledger.owed_flops = ledger.owed_flops, 0
        ledger.made = ledger.sent = ledger.dispatched = 0

    before = ledger.peak = ledger.live
    ledger.made = 0
    written = model.run_block(block, tensors["batch"], tensors)
    graphs.append(written)
    kept = ledger.live - before
    read(0)
    outputs = {name: x for name, x in written.items() if not isinstance(x, tuple)}
    roots = [x for x in outputs.values() if ops.requires_grad(x)]
    if roots:
        ops.backward(roots, roots)
        ledger.made += 2 * kept  # which is read, and has gradients of about its size
    tensors |= written
    for name, x in outputs.items():
        tensors[name] = ops.detach(x, requires_grad=ops.requires_grad(x))
    sizes = {name: x.nbytes for name, x in outputs.items()}
    passing = ledger.peak - before - kept
    read(1)
    deferred = model.split_backward.take()
    for each in deferred:
        each.run(ops)
    ledger.made = 0  # the weights' gradients are counted with the weights
    read(2)
    operands = (x for each in deferred for x in each.operands)
    waiting = sum({id(x.storage): x.storage.nbytes or x.nbytes for x in operands}.values())
    return Cost(model.declared([block]), sizes, kept, passing, waiting, work)


def _divided(p: Parameter, ep: int) -> Parameter:
    """`p`, as the first of `ep` ranks holds it."""
    if not p.sharding.stack:
        return p
    first = Split.even(len(part_of(p.sharding.stack.size, ep, 0)), 1)
    return replace(p, sharding=replace(p.sharding, stack=first))

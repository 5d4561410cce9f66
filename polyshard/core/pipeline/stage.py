"""The part of a model that one rank holds."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.group import Group
from polyshard.core.nn.layers import Projection
from polyshard.core.nn.module import Container, Layers, Module, walk, with_added
from polyshard.core.nn.split_backward import SplitBackward
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.parameter import Parameter
from polyshard.core.parallel.sharding import Sharding
from polyshard.core.pipeline.placement import Block, Placement, Route
from polyshard.lora.factors import Running


class Stage(Module):
    """This rank's blocks, each a submodule at its own path. The parameters start unfilled."""

    def __init__(self, mesh: Mesh, placement: Placement) -> None:
        super().__init__(mesh)
        self._place(placement)
        self._running, self.halves = Running(), SplitBackward(self.ops)
        self._compiled: dict[str, list[Projection]] = {}  # each compiled layer's, by its path

        # A group for each link: on Paddle, a chain of sends within one group hangs.
        size = mesh.pp.size
        links = range(size if placement.chunks > 1 else size - 1)
        self._links = [mesh.group("pp", positions=sorted((i, (i + 1) % size))) for i in links]
        for holders in placement.holders.values():
            if len(holders) > 1:
                mesh.group("pp", positions=holders)

        self.bound: dict[str, Sharding] = {}  # by each parameter's name, which is fixed here
        weights: dict[str, Tensor] = {}
        buffers: list[dict[Hashable, Tensor]] = [{}, {}, {}]
        for block, turn in zip(self.blocks, buffer_turns(self.blocks), strict=True):
            module = block.build(replace(mesh, layer_numbers=None))
            self._bind(block, module, mesh.precision)
            if mesh.layout.zero == 3:
                self._share_buffers(module, buffers[turn])
            elif "weight" in module.shardings:
                module.weight = weights.setdefault(block.name, module.weight)
            self._attach(block.path, module)

    def _place(self, placement: Placement) -> None:
        self.placement, self.adapter = placement, placement.frozen.adapter
        stages = placement.stages_of(self.mesh.pp.rank)
        self.blocks = list({block.path: block for stage in stages for block in stage}.values())

    def adapt(self, placement: Placement) -> None:
        """Take on a placement of the same layers that has an adapter, with factors in fp32."""
        self._place(placement)
        self.bound = {}
        for block in self.blocks:
            self._bind(block, self.module_of(block), "fp32")

    def _bind(self, block: Block, module: Module, precision: str) -> None:
        """Add any adapter, name the layers and parameters, and freeze those that do not train."""
        if self.adapter:
            mesh = replace(self.mesh, layer_numbers=None, precision=precision)
            self.adapter.attach(module, block.path, self._running, mesh)
        parts = list(walk(self.ops, module, ""))
        holders = Counter(id(getattr(part, leaf)) for _, part in parts for leaf in part.shardings)
        for path, part in parts:
            part.bound_path = block.path + path
            if isinstance(part, Projection):
                part.halves = self.halves
                if holders[id(part.weight)] == 1:  # or it has several names, and one gradient
                    part.weight_name = block.name_of(f"{path}.weight"[1:])
            for leaf, sharding in part.shardings.items():
                self.bound[name := block.name_of(f"{path}.{leaf}"[1:])] = sharding
                if name in self.placement.frozen.parameters:
                    self.ops.freeze(getattr(part, leaf))

    def _share_buffers(self, module: Module, buffers: dict[Hashable, Tensor]) -> None:
        """The nth parameter of a kind is one tensor in all blocks that use these `buffers`."""
        seen: Counter[Hashable] = Counter()
        for _, part in walk(self.ops, module, ""):
            for leaf in part.shardings:
                tensor = getattr(part, leaf)
                kind = tuple(tensor.shape), str(tensor.dtype), self.ops.requires_grad(tensor)
                seen[kind] += 1
                setattr(part, leaf, buffers.setdefault((kind, seen[kind]), tensor))

    def compile_layers(self) -> None:
        """Compile each layer in place. Layers that are alike share their graphs."""
        for block in (block for block in self.blocks if block.is_layer):
            self.ops.compile(layer := self.module_of(block))
            parts = (part for _, part in walk(self.ops, layer, ""))
            self._compiled[block.path] = [part for part in parts if isinstance(part, Projection)]

    def link(self, direction: int) -> Group:
        """To the next rank of the pipeline, or with -1 to the previous one."""
        return self._links[self.mesh.pp.rank + min(direction, 0)]

    def routes(self, batch: Batch) -> list[Route]:
        return self.placement.routes(batch.wanted, batch.given)

    def run(self, batch: Batch) -> Tensor:
        """The wanted tensor, where this is the only stage. A loss includes auxiliary losses."""
        tensors = {"batch": batch, **batch.given}
        for block in self.ops.eager(self._begin)(batch):
            tensors[block.writes] = self.run_block(block, batch, tensors)
        result = tensors[batch.wanted]
        for report in batch.reports if batch.targets is not None else ():
            result = result + report.value * report.weight if report.weight else result
        return result

    def _begin(self, batch: Batch) -> list[Block]:
        batch.stage(self.ops, self.some_weight())
        return self.routes(batch)[0].blocks

    def run_block(self, block: Block, batch: Batch, tensors: Mapping[str, Tensor]) -> Tensor:
        inputs = [tensors[r] if isinstance(r, str) else r(batch) for r in block.reads]
        module = self._caller(block, batch)
        if self.adapter is None:
            return module(*inputs)
        batches = [x for x in inputs if isinstance(x, Batch)] or [batch]
        with self._running.block(batches, self._compiled.get(block.path, ())):
            return module(*inputs)

    def _caller(self, block: Block, batch: Batch) -> Callable[..., Tensor]:
        cache = batch.cache
        if cache is None or not block.is_layer or batch.tokens > len(batch.lengths):
            return self.module_of(block)
        if block.path not in cache.replays:
            cache.replays[block.path] = self.ops.replayed(self.module_of(block))
        return cache.replays[block.path]

    def declared(self, blocks: Sequence[Block] | None = None) -> list[Parameter]:
        """Every parameter that the model was built with, once, under its bound name."""
        found: dict[str, Parameter] = {}
        for block in blocks or self.blocks:
            holders = self.placement.holders[block.name]
            for path, module in self._unwrapped(self.module_of(block), block.path):
                for leaf, sharding in module.shardings.items():
                    name = block.name_of(inner := f"{path}.{leaf}"[len(block.path) + 1 :])
                    stages = holders if len(holders) > 1 and inner not in block.unshared else ()
                    if name in self.bound and name not in found:
                        trains = self.ops.requires_grad(tensor := getattr(module, leaf))
                        found[name] = Parameter(
                            self.mesh, name, tensor, sharding, stages, trains, None, block.is_layer
                        )
        return list(found.values())

    def _unwrapped(self, module: Any, path: str) -> Iterator[tuple[str, Module]]:
        """Like `walk`, but a layer that a user has wrapped keeps the path that it was built at."""
        inside = (part for _, part in walk(self.ops, module, "") if part.bound_path == path)
        if isinstance(module := next(inside, module), Module):
            yield path, module
        for name, child in self.ops.children(module):
            yield from self._unwrapped(child, f"{path}.{name}")

    def all_parameters(self) -> list[Parameter]:
        return with_added(self.mesh, self, self.declared())

    def some_weight(self) -> Tensor:
        return next(m.weight for _, m in walk(self.ops, self, "") if "weight" in m.shardings)

    def module_of(self, block: Block) -> Module:
        module: Any = self
        for name in block.path.split("."):
            module = getattr(module, name)
        return module  # type: ignore[no-any-return]

    def _attach(self, path: str, module: Module) -> None:
        *parents, leaf = path.split(".")
        parent: Any = self
        for depth, name in enumerate(parents, 1):
            if not hasattr(parent, name):
                prefix = ".".join(parents[:depth])
                total = sum(
                    b.is_layer and b.path.rpartition(".")[0] == prefix
                    for b in self.placement.blocks
                )
                setattr(parent, name, Layers(self.mesh, total) if total else Container(self.mesh))
            parent = getattr(parent, name)
        setattr(parent, leaf, module)


def buffer_turns(blocks: Sequence[Block]) -> list[int]:
    """Which of ZeRO-3's sets of buffers each block uses.

    Layers alternate between two, so that one can be prefetched while another runs. The other
    blocks share a third, and so do tied layers, which must find their weights in one place.
    """
    layers, uses = itertools.count(), Counter(block.name for block in blocks)
    return [next(layers) % 2 if b.is_layer and uses[b.name] == 1 else 2 for b in blocks]

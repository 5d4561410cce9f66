"""The part of a model that one rank holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.batch import Batch
from polyshard.core.dropout import Dropout
from polyshard.core.mesh import Mesh
from polyshard.core.module import Container, Layers, Module, Parameter, walk
from polyshard.core.placement import Block, Placement, Route
from polyshard.core.sharding import Sharding, Split


class Stage(Module):
    """This rank's blocks, each a submodule at its own path. The parameters start unfilled."""

    def __init__(self, mesh: Mesh, placement: Placement) -> None:
        super().__init__(mesh)
        self.placement = placement
        self.blocks = placement.stages[mesh.pp.rank]
        self._routes: dict[tuple[str, ...], list[Route]] = {}

        # A group for each link: on Paddle, a chain of sends within one group hangs.
        self.links = [mesh.group("pp", (i, i + 1)) for i in range(mesh.pp.size - 1)]
        for block in placement.blocks:
            if len(holders := placement.holders(block)) > 1:
                mesh.group("pp", holders)

        weights: dict[str, Tensor] = {}
        for block in self.blocks:
            module = block.build(mesh.unfilled())
            if "weight" in module.shardings:
                module.weight = weights.setdefault(block.name, module.weight)
            self._attach(block.path, module)
            for path, part in walk(self.ops, module, block.path):
                if isinstance(part, Dropout):
                    part.site = path

    def routes(self, batch: Batch) -> list[Route]:
        key = (batch.wanted, *batch.given)
        if key not in self._routes:
            self._routes[key] = self.placement.routes(batch.wanted, batch.given)
        return self._routes[key]

    def run(self, batch: Batch, received: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The named tensors after this stage's blocks."""
        tensors = {"batch": batch, **batch.given, **received}
        for block in self.ops.uncompiled(self.routes)(batch)[self.mesh.pp.rank].blocks:
            inputs = [tensors[r] if isinstance(r, str) else r(batch) for r in block.reads]
            tensors[block.writes] = self._module(block)(*inputs)
        return tensors

    def declared(self) -> list[Parameter]:
        """Every parameter once, under its logical name."""
        found: dict[str, Parameter] = {}
        for block in self.blocks:
            holders = self.placement.holders(block)
            stages = holders if len(holders) > 1 else ()
            for path, module in walk(self.ops, self._module(block), block.name):
                for leaf, sharding in module.shardings.items():
                    name, tensor = f"{path}.{leaf}", getattr(module, leaf)
                    found.setdefault(name, Parameter(self.mesh, name, tensor, sharding, stages))
        return list(found.values())

    def all_parameters(self) -> list[Parameter]:
        """The declared ones, and any that a user has added, taken to be whole on every rank."""
        found = {id(p.tensor): p for p in self.declared()}
        for name, tensor in self.named_parameters():
            if id(tensor) not in found:
                shape = tuple(tensor.shape) or (1,)
                whole = Sharding(shape, 0, (Split.copies(shape[0], self.mesh.tp.size),))
                found[id(tensor)] = Parameter(self.mesh, name, tensor, whole)
        return list(found.values())

    def some_weight(self) -> Tensor:
        return next(m.weight for _, m in walk(self.ops, self, "") if "weight" in m.shardings)

    def _module(self, block: Block) -> Module:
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

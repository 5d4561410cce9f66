"""The part of a model that one rank holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.batch import Batch
from polyshard.core.dropout import Dropout
from polyshard.core.mesh import Mesh
from polyshard.core.module import Container, Module, Parameter
from polyshard.core.placement import Block, Placement


class Stage(Module):
    """This rank's blocks, each a submodule at its own path. The parameters start unfilled."""

    def __init__(self, mesh: Mesh, placement: Placement) -> None:
        super().__init__(mesh)
        self.placement = placement
        self.blocks = placement.stages[mesh.pp.rank]
        self.entering = placement.entering(mesh.pp.rank)
        self.leaving = placement.entering(mesh.pp.rank + 1)

        # A group for each link: on Paddle, a chain of sends within one group hangs.
        self.links = [mesh.group("pp", (i, i + 1)) for i in range(mesh.pp.size - 1)]
        for block in placement.blocks:
            if len(holders := placement.holders(block)) > 1:
                mesh.group("pp", holders)

        weights: dict[str, Tensor] = {}
        for block in self.blocks:
            module = block.build(mesh.unfilled())
            if "weight" in module.shardings:
                module.weight = weights.setdefault(block.tied_to or block.path, module.weight)
            self._attach(block.path, module)
            for path, part in module.walk(block.path):
                if isinstance(part, Dropout):
                    part.site = path

    def run(self, batch: Batch, received: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The named tensors after this stage's blocks."""
        tensors = {"batch": batch, **received}
        for block in self.blocks:
            inputs = [tensors[n] if n in tensors else getattr(batch, n) for n in block.reads]
            tensors[block.writes] = self._module(block)(*inputs)
        return tensors

    def declared(self) -> list[Parameter]:
        """Every parameter once, a tied one under the name of its source."""
        found: dict[str, Parameter] = {}
        for block in self.blocks:
            holders = self.placement.holders(block)
            stages = holders if len(holders) > 1 else ()
            for path, module in self._module(block).walk(block.tied_to or block.path):
                for leaf, sharding in module.shardings.items():
                    name, tensor = f"{path}.{leaf}", getattr(module, leaf)
                    found.setdefault(name, Parameter(self.mesh, name, tensor, sharding, stages))
        return list(found.values())

    def some_weight(self) -> Tensor:
        modules = (module for block in self.blocks for _, module in self._module(block).walk(""))
        return next(module.weight for module in modules if "weight" in module.shardings)

    def _module(self, block: Block) -> Module:
        module: Any = self
        for name in block.path.split("."):
            module = getattr(module, name)
        return module  # type: ignore[no-any-return]

    def _attach(self, path: str, module: Module) -> None:
        *parents, leaf = path.split(".")
        parent: Any = self
        for name in parents:
            if not hasattr(parent, name):
                setattr(parent, name, Container(self.mesh))
            parent = getattr(parent, name)
        setattr(parent, leaf, module)

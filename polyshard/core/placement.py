"""A model is a sequence of blocks that pass named tensors. This assigns them to stages."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from polyshard.core.backend import Shape
from polyshard.core.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.mesh import Mesh
from polyshard.core.module import Module


@dataclass(frozen=True)
class Block:
    """`writes = module(*reads)`. A read is a tensor's name, or a function of the batch."""

    path: str  # the module's dotted name in the model
    build: Callable[[Mesh], Module]
    reads: tuple[str | Callable[[Batch], Any], ...]
    writes: str
    # Of what it writes. Without one the result is never sent: each stage that reads it holds a
    # copy of the block instead.
    shape: Callable[[Batch], Shape] | None = None
    cost: float = 0  # multiply-adds a token
    is_layer: bool = False  # a stage may begin here
    stored_as: str | None = None  # if not as its path

    @property
    def name(self) -> str:
        """Of its parameters. Blocks of one name share their weight."""
        return self.stored_as or self.path

    @property
    def inputs(self) -> list[str]:
        return [read for read in self.reads if isinstance(read, str)]


@dataclass(frozen=True)
class Route:
    """One stage's part in computing one tensor."""

    blocks: list[Block]
    entering: list[Block]  # the earlier ones whose results it, or a later stage, reads
    leaving: list[Block]  # from the last stage, the one that writes the result


class Placement:
    """Each stage's blocks: balanced by cost, or with as many layers as `layers` lists."""

    def __init__(self, blocks: Sequence[Block], stages: int, layers: Sequence[int] | None = None):
        # A unit is a layer with the small blocks before it. What follows the last layer is a
        # unit too, since the output head can outweigh many layers.
        units: list[list[Block]] = [[]]
        for block in blocks:
            if block.shape is not None:
                units[-1].append(block)
                if block.is_layer:
                    units.append([])
        count = len(units) - 1
        if stages > count:
            raise InputError(f"pp is {stages}, more than the {count} layer(s); use pp <= {count}")
        balanced = _balance([sum(block.cost for block in unit) for unit in units], stages)
        balanced[-1] -= 1
        if layers is None:
            layers = balanced
        elif len(layers) != stages or sum(layers) != count or 0 in layers[:-1] or min(layers) < 0:
            raise InputError(
                f"layers is {list(layers)}; it must give each of {stages} stage(s) its number of "
                f"layers, {count} in all, and only the last may be 0, such as {balanced}"
            )
        edges = [0, *itertools.accumulate(layers[:-1]), len(units)]
        self.blocks = list(blocks)
        self.stages: list[list[Block]] = []
        for start, stop in itertools.pairwise(edges):
            copies = {block.writes: block for block in blocks if block.shape is None}
            self.stages.append([])
            for block in itertools.chain(*units[start:stop]):
                self.stages[-1] += [copies.pop(name) for name in block.inputs if name in copies]
                self.stages[-1].append(block)

    def routes(self, wanted: str = "output", given: Collection[str] = ()) -> list[Route]:
        """Each stage's, without the blocks that `wanted` does not need when `given` is at hand."""
        needed, routes = {wanted}, []

        def writers(stage: int) -> list[Block]:
            latest = {b.writes: b for b in itertools.chain(*self.stages[:stage])}
            return [latest[name] for name in sorted(needed) if name in latest]

        for stage in reversed(range(len(self.stages))):
            leaving, live = writers(stage + 1), []
            for block in reversed(self.stages[stage]):
                if block.writes in needed:
                    live.append(block)
                    needed = needed - {block.writes} | set(block.inputs).difference(given)
            routes.append(Route(live[::-1], writers(stage), leaving))
        return routes[::-1]

    def holders(self, block: Block) -> tuple[int, ...]:
        """The stages with a copy of `block`'s parameters."""
        held = ({other.name for other in blocks} for blocks in self.stages)
        return tuple(stage for stage, names in enumerate(held) if block.name in names)


def _balance(costs: Sequence[float], stages: int) -> list[int]:
    """How many consecutive items each stage takes, so that the dearest stage is cheapest."""
    before = [0, *itertools.accumulate(costs)]
    # best[n]: (dearest stage, sum of squares, counts) for the first n items. The squares break
    # ties in favour of even stages.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [])}
    for stage in range(1, stages + 1):
        best = {
            stop: min(
                (
                    max(dearest, cost := before[stop] - before[start]),
                    squares + cost**2,
                    [*counts, stop - start],
                )
                for start, (dearest, squares, counts) in best.items()
                if start < stop
            )
            for stop in range(stage, len(costs) + 1)
        }
    return best[len(costs)][2]

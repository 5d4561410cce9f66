"""A model is a sequence of blocks that pass named tensors. This assigns them to stages."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyshard.core.backend import Shape
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.lora.factors import Adapter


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
    reports: tuple[str, ...] = ()  # the names that its module gives to `Batch.report`
    experts: int = 0  # that its router chooses among, if it has one
    unshared: tuple[str, ...] = ()  # parameters that keep its path, despite `stored_as`

    @property
    def name(self) -> str:
        """The prefix of its parameters' names. Blocks of one name share their weight."""
        return self.stored_as or self.path

    def name_of(self, inner: str) -> str:
        """The name of the parameter at a path inside its module."""
        return f"{self.path if inner in self.unshared else self.name}.{inner}"

    @property
    def inputs(self) -> list[str]:
        return [read for read in self.reads if isinstance(read, str)]


class Frozen(NamedTuple):
    """What a run does not train."""

    parameters: frozenset[str] = frozenset()  # by name
    blocks: frozenset[str] = frozenset()  # the paths of those in which nothing trains
    adapter: Adapter | None = None  # that trains in place of the base
    adapted: frozenset[str] = frozenset()  # the blocks in which no matrix of the base trains


@dataclass(frozen=True)
class Route:
    """One stage's part in computing one tensor."""

    blocks: list[Block]
    entering: list[Block]  # the earlier ones whose results it, or a later stage, reads
    leaving: list[Block]  # from the last stage, the one that writes the result
    # The paths, over all stages, of the blocks that train or that read what a trained one wrote.
    differentiated: frozenset[str]

    def with_gradients(self, blocks: Sequence[Block]) -> list[Block]:
        return [block for block in blocks if block.path in self.differentiated]


class Placement:
    """Each stage's blocks: balanced by cost, or with as many layers as `layers` lists.

    Each of `ranks` holds `chunks` stages, dealt out in turn.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        ranks: int,
        layers: Sequence[int] | None = None,
        chunks: int = 1,
        frozen: Frozen | None = None,
    ) -> None:
        self.frozen = frozen or Frozen()
        self.ranks, self.chunks, stages = ranks, chunks, ranks * chunks
        # A unit is a layer with the small blocks before it. What follows the last layer is a
        # unit too, since the output head can outweigh many layers.
        units: list[list[Block]] = [[]]
        for block in blocks:
            if block.shape is not None:
                units[-1].append(block)
                if block.is_layer:
                    units.append([])
        count = len(units) - 1
        if ranks > count:
            raise InputError(f"pp is {ranks}, more than the {count} layer(s); use pp <= {count}")
        costs = tuple(sum(block.cost for block in unit) for unit in units)
        balanced = list(_balance(costs, min(stages, len(units))))
        balanced[-1] -= 1
        balanced += [0] * (stages - len(balanced))  # these only pass tensors on
        if layers is None:
            layers = balanced
        elif (
            (len(layers), sum(layers)) != (stages, count)
            or min(layers) < 0
            or 0 in layers[: min(ranks, stages - 1)]
        ):
            raise InputError(
                f"layers is {list(layers)}; it must give each of {stages} stage(s) its number of "
                f"layers, {count} in all, and leave no rank without work, such as {balanced}"
            )
        edges = [0, *itertools.accumulate(layers[:-1]), len(units)]
        self.blocks = list(blocks)
        self._routes: dict[tuple[str, ...], list[Route]] = {}
        self.stages: list[list[Block]] = []
        for start, stop in itertools.pairwise(edges):
            copies = {block.writes: block for block in blocks if block.shape is None}
            self.stages.append([])
            for block in itertools.chain(*units[start:stop]):
                self.stages[-1] += [copies.pop(name) for name in block.inputs if name in copies]
                self.stages[-1].append(block)

    def routes(self, wanted: str = "output", given: Collection[str] = ()) -> list[Route]:
        """Each stage's route, without the blocks that `wanted` does not need if it has `given`."""
        key = wanted, *given
        if key not in self._routes:
            self._routes[key] = self._find_routes(wanted, given)
        return self._routes[key]

    def _find_routes(self, wanted: str, given: Collection[str]) -> list[Route]:
        needed, routes, differentiated = {wanted}, [], self._differentiated()

        def writers(stage: int) -> list[Block]:
            latest = {b.writes: b for b in itertools.chain(*self.stages[:stage])}
            return [latest[name] for name in sorted(needed) if name in latest]

        for stage in reversed(range(len(self.stages))):
            leaving, live = writers(stage + 1), []
            for block in reversed(self.stages[stage]):
                if block.writes in needed:
                    live.append(block)
                    needed = needed - {block.writes} | set(block.inputs).difference(given)
            routes.append(Route(live[::-1], writers(stage), leaving, differentiated))
        return routes[::-1]

    def _differentiated(self) -> frozenset[str]:
        paths, has_gradient = set(), dict[str, bool]()
        for block in itertools.chain(*self.stages):
            trains = block.path not in self.frozen.blocks
            has_gradient[block.writes] = trains or any(map(has_gradient.get, block.inputs))
            if has_gradient[block.writes]:
                paths.add(block.path)
        return frozenset(paths)

    def work(self, blocks: Sequence[Block]) -> float:
        """Their cost, less the thirds that freezing saves: gradients of weights, and of inputs."""
        differentiated, frozen = (
            self.routes()[0].differentiated,
            self.frozen.blocks | self.frozen.adapted,
        )
        return (
            sum(b.cost * (2 + (b.path in differentiated) - (b.path in frozen)) for b in blocks) / 3
        )

    @functools.cached_property
    def work_left(self) -> float:
        """The share of a step's work that freezing leaves."""
        whole = sum(block.cost for block in self.blocks)
        return self.work(self.blocks) / whole if whole else 1

    def recomputed(self, recompute: bool | int) -> set[str]:
        """For activation checkpointing, the paths of all layers, or of each stage's first few."""
        layers = ([block.path for block in stage if block.is_layer] for stage in self.stages)
        first = {
            path for each in layers for path in each[: None if recompute is True else recompute]
        }
        return first & self.routes()[0].differentiated

    def stages_of(self, rank: int) -> list[list[Block]]:
        return self.stages[rank :: self.ranks]

    @functools.cached_property
    def holders(self) -> dict[str, tuple[int, ...]]:
        """From the name of a block's parameters to the ranks that hold a copy."""
        found: dict[str, set[int]] = {}
        for stage, blocks in enumerate(self.stages):
            for block in blocks:
                found.setdefault(block.name, set()).add(stage % self.ranks)
        return {name: tuple(sorted(ranks)) for name, ranks in found.items()}


@functools.lru_cache
def _balance(costs: tuple[float, ...], stages: int) -> Sequence[int]:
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
            for stop in range(stage, len(costs) + 1 - (stages - stage))
        }
    return best[len(costs)][2]

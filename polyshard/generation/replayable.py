"""Deciding whether a replay can stand for calls of some blocks, and whether it still can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import is_
from typing import Any

from polyshard.core.backend import Backend
from polyshard.core.pipeline.placement import Block
from polyshard.core.pipeline.stage import Stage


def obstacle(model: Stage, blocks: Sequence[Block]) -> str | None:
    """Return the reason why the blocks' Python must run at every step, or None if there is none."""
    if not blocks:
        return "the stage only passes tensors on"
    if model.prefetcher:
        return "ZeRO-3 gathers the weights anew for each step"
    if model.mesh.ep.size > 1:
        return "the sizes of expert parallelism's messages follow the data"
    for path, module in _modules(model, blocks):
        if not type(module).__module__.startswith("polyshard."):
            return f"{path} is a module of your own"
        if model.ops.is_altered(module) or _is_patched(
            model.ops, getattr(type(module), "forward", None)
        ):
            return f"{path} has a hook, is compiled or has another forward"
    return None


class Makeup:
    """The modules, attributes and memory that some blocks consist of at one moment."""

    def __init__(self, model: Stage, blocks: Sequence[Block]) -> None:
        self.model, self.blocks = model, blocks
        attributes = [vars(module) for _, module in _modules(model, blocks)]
        # Frameworks keep a module's parameters, children and hooks in dictionaries.
        inner = [x for each in attributes for x in each.values() if isinstance(x, dict)]
        self.views = [each.values() for each in (*attributes, *inner)]
        self.weights = [x for _, x in model.named_parameters()]
        self.members, self.addresses = self._look()

    def has_changed(self) -> bool:
        """Return whether any has been added, removed or replaced since."""
        members, addresses = self._look()
        is_same = len(members) == len(self.members) and all(map(is_, members, self.members))
        return not is_same or addresses != self.addresses

    def _look(self) -> tuple[list[Any], list[int]]:
        ops, tops = self.model.ops, [self.model.module_of(block) for block in self.blocks]
        members = [*tops, *map(ops.is_altered, tops[:1]), *chain.from_iterable(self.views)]
        return members, list(map(ops.address, self.weights))


def _is_patched(ops: Backend, forward: Any) -> bool:
    """Return whether the `forward` of one of our classes was written elsewhere."""
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    return not home.startswith("polyshard.") and forward is not getattr(ops.Module, "forward", None)


def _modules(model: Stage, blocks: Sequence[Block]) -> Iterator[tuple[str, Any]]:
    for block in blocks:
        yield from _within(model.ops, model.module_of(block), block.path)


def _within(ops: Backend, module: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, module
    for name, child in ops.children(module):
        yield from _within(ops, child, f"{path}.{name}")

"""The tensors that a stage's blocks take turns in at ZeRO-3."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from polyshard.core.backend import Tensor
from polyshard.core.nn.module import Module
from polyshard.core.pipeline.placement import Block


class Buffers:
    """ZeRO-3's tensors, which blocks take turns in."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.turns = dict(zip((block.path for block in blocks), buffer_turns(blocks), strict=True))
        self.tensors: dict[Hashable, Tensor] = {}

    def share(self, block: Block, layers: Iterable[Module]) -> None:
        """Make the nth parameter of a kind one tensor in all blocks that have the same turn."""
        seen: Counter[Hashable] = Counter()
        for layer in layers:
            for leaf in layer.shardings:
                tensor = getattr(layer, leaf)
                kind = tuple(tensor.shape), str(tensor.dtype), layer.ops.requires_grad(tensor)
                seen[kind] += 1
                key = self.turns[block.path], kind, seen[kind]
                setattr(layer, leaf, self.tensors.setdefault(key, tensor))


def buffer_turns(blocks: Sequence[Block]) -> list[int]:
    """Return the number of the set of ZeRO-3's buffers that each block uses.

    Layers alternate between two, so that one can be prefetched while another runs. The other
    blocks share a third, and so do tied layers, which must find their weights in one place.
    """
    layers, uses = itertools.count(), Counter(block.name for block in blocks)
    return [next(layers) % 2 if b.is_layer and uses[b.name] == 1 else 2 for b in blocks]

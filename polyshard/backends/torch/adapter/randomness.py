"""Random draws in a sharded model: the same on every rank, except within a divided region.

Ranks with unequal shares draw unequal amounts there. Left alone, they would then drop different
parts of what should be one activation.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from polyshard.backends.torch.attention import seed_like
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear
from polyshard.core.parallel.mesh import Mesh


def keep_in_step(model: Any, mesh: Mesh) -> None:
    if mesh.tp.size == 1:
        return
    streams = _Streams(mesh, torch.empty(0, device=mesh.device))
    model.base_model.register_forward_pre_hook(streams.agree)
    for module in model.modules():
        columns = (child for child in module.children() if isinstance(child, ColumnParallelLinear))
        if any(not column.gather_output for column in columns):
            module.register_forward_pre_hook(streams.part)
        if issubclass(type(module), RowParallelLinear):
            module.register_forward_hook(streams.rejoin)


@dataclass
class _Streams:
    """Its seeds come from torch's own generator, so gradient checkpointing can replay them."""

    mesh: Mesh
    like: torch.Tensor
    seed: int = 0

    def agree(self, *_: Any) -> None:
        """All ranks take the first one's state, which also has them sample the same tokens."""
        for owner in [torch, torch.cuda] if self.like.is_cuda else [torch]:
            state = owner.get_rng_state().to(self.like.device)
            owner.set_rng_state(self.mesh.tp.broadcast(state, 0).cpu())

    def part(self, module: Any, *_: Any) -> None:
        if module.training:
            self.seed = int(torch.randint(2**62, (), device="cpu"))
            seed_like(self.like, self.seed + 1 + self.mesh.tp.rank)

    def rejoin(self, module: Any, *_: Any) -> None:
        if module.training:
            seed_like(self.like, self.seed)

"""Random draws in a sharded model: the same on every rank, except within a divided region.

Ranks with unequal shares draw unequal amounts there. Left alone, they would then drop different
parts of what should be one activation.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from polyshard.backends.torch.attention import seed_like
from polyshard.backends.torch.huggingface.lora import is_lora
from polyshard.core.nn.layers import RowParallelLinear
from polyshard.core.parallel.mesh import Mesh


def keep_in_step(model: Any, mesh: Mesh, regions: Iterable[Any]) -> None:
    """Install hooks that keep the ranks' random draws in step.

    Each of `regions` is a module with a column layer. Its divided region lasts until a row layer.
    """
    streams = _Streams(mesh, torch.empty(0, device=mesh.device))
    model.base_model.register_forward_pre_hook(streams.synchronise)
    for module in regions:
        module.register_forward_pre_hook(streams.diverge)
    number = 0
    for module in model.modules():
        if issubclass(type(module), RowParallelLinear):
            module.register_forward_hook(streams.rejoin)
        if is_lora(module) and not getattr(module.base_layer, "gather_output", False):
            share = mesh.tp.rank if isinstance(module.base_layer, RowParallelLinear) else 0
            for dropout in module.lora_dropout.values():
                if isinstance(dropout, torch.nn.Dropout):
                    number += 1
                    own = _LoraStream(streams, 1 + number * mesh.tp.size + share)
                    dropout.register_forward_pre_hook(own.begin)
                    dropout.register_forward_hook(own.end)


@dataclass
class _Streams:
    """The random streams of a sharded model: one for each rank in a region, and one outside.

    Their seeds come from torch's own generator, so gradient checkpointing can replay them.
    """

    mesh: Mesh
    like: torch.Tensor
    seed: int = 0

    def synchronise(self, *_: Any) -> None:
        """Give all ranks the first one's state, which also makes them sample the same tokens."""
        for owner in [torch, torch.cuda] if self.like.is_cuda else [torch]:
            state = owner.get_rng_state().to(self.like.device)
            owner.set_rng_state(self.mesh.tp.broadcast(state, 0).cpu())

    def diverge(self, module: Any, *_: Any) -> None:
        if module.training:
            self.seed = int(torch.randint(2**62, (), device="cpu"))
            seed_like(self.like, self.seed + 1 + self.mesh.tp.rank)

    def rejoin(self, module: Any, *_: Any) -> None:
        if module.training:
            seed_like(self.like, self.seed)


@dataclass
class _LoraStream:
    """A stream for LoRA's dropout, which within a region may act on a whole input or on a share."""

    streams: _Streams
    offset: int  # from the region's seed; the same on ranks that must drop alike
    interrupted: Any = None

    @property
    def _owner(self) -> Any:
        return torch.cuda if self.streams.like.is_cuda else torch

    def begin(self, module: Any, *_: Any) -> None:
        if module.training:
            self.interrupted = self._owner.get_rng_state()
            seed_like(self.streams.like, self.streams.seed + self.offset)

    def end(self, module: Any, *_: Any) -> None:
        if module.training:
            self._owner.set_rng_state(self.interrupted)

"""Absolute positions, added to the embedded tokens."""

from __future__ import annotations

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.mesh import Mesh
from polyshard.core.module import Module


class LearnedPositions(Module):
    def __init__(self, mesh: Mesh, count: int, width: int, std: float) -> None:
        super().__init__(mesh)
        self.weight = self.declare_copy("weight", (count, width), std=std)

    def forward(self, x: Tensor, position_ids: Array) -> Tensor:
        return x + self.ops.uncompiled(self.rows)(position_ids)

    def rows(self, position_ids: Array) -> Tensor:
        index = self.ops.tensor(self.mesh.own_tokens(position_ids), self.weight)
        return self.ops.take_rows(self.weight, index)


class SinusoidalPositions(Module):
    """Features 2i and 2i + 1 are the sine and cosine of position / 10000 ** (2i / width)."""

    def forward(self, x: Tensor, position_ids: Array) -> Tensor:
        return x + self.ops.uncompiled(self._table)(x, position_ids)

    def _table(self, like: Tensor, position_ids: Array) -> Tensor:
        distinct, index = np.unique(self.mesh.own_tokens(position_ids), return_inverse=True)
        pair, is_cosine = np.divmod(np.arange(like.shape[-1]), 2)
        angles = distinct[:, None] / 1e4 ** (2 * pair / like.shape[-1])
        return self.ops.tensor(np.sin(angles + is_cosine * np.pi / 2)[index], like)

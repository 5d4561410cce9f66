"""Rotary position embeddings (RoPE)."""

from __future__ import annotations

from typing import Any

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.nn.module import Module
from polyshard.core.nn.positions import PositionTables
from polyshard.core.parallel.mesh import Mesh


class RotaryEmbedding(Module):
    """The tables for `Backend.rope`, from fp64 angles: narrow ones blur nearby positions."""

    def __init__(self, mesh: Mesh, dim: int, theta: float, scaling: Any) -> None:
        super().__init__(mesh)
        frequencies = theta ** -(np.arange(0, dim, 2) / dim)
        self.frequencies = scaling.stretch(frequencies) if scaling else frequencies
        self.tables = PositionTables(self.ops, self._compute)

    def forward(self, hidden: Tensor, position_ids: Array) -> tuple[Tensor, Tensor]:
        cos, sin = self.ops.uncompiled(self.tables.rows)(position_ids, hidden)
        shape = [cos.shape[0], 1, cos.shape[1]]
        return cos.reshape(shape), sin.reshape(shape)

    def _compute(self, positions: Array) -> list[Array]:
        angles = positions[:, None] * self.frequencies
        cos, sin = np.cos(angles), np.sin(angles)
        return [np.concatenate([cos, cos], -1), np.concatenate([-sin, sin], -1)]

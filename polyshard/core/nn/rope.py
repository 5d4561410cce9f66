"""Rotary position embeddings (RoPE)."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.nn.module import Module
from polyshard.core.nn.positions import PositionTables
from polyshard.core.parallel.mesh import Mesh

Rotation: TypeAlias = tuple[Tensor, Tensor]  # the cosines and sines of a batch's tokens


class RotaryEmbedding(Module):
    """A layer that gives the tables for `Backend.rope`. Angles are fp64, or nearby positions blur.

    `scaling` is a `RopeScaling` or None. With longrope, a document's own length picks its
    frequencies, so that its neighbours in a batch change nothing.
    """

    def __init__(self, mesh: Mesh, dim: int, theta: float, scaling: Any) -> None:
        super().__init__(mesh)
        frequencies = theta ** -(np.arange(0, dim, 2) / dim)
        self.frequencies = scaling.stretch(frequencies) if scaling else frequencies
        self.gain, self.switch = getattr(scaling, "gain", 1), getattr(scaling, "switch", None)
        self.tables = PositionTables(self.ops, self._compute)

    def forward(self, hidden: Tensor, position_ids: Array, batch: Batch | None = None) -> Rotation:
        cos, sin = self.ops.eager(self._look_up)(position_ids, batch, hidden)
        shape = [cos.shape[0], 1, cos.shape[1]]
        return cos.reshape(shape), sin.reshape(shape)

    def _look_up(self, position_ids: Array, batch: Batch | None, like: Tensor) -> list[Tensor]:
        if self.switch is None:
            return self.tables.rows(position_ids, like)
        if batch is None:
            raise InputError('longrope needs the batch; add "batch" to the reads of its block')
        if derive := getattr(position_ids, "derive", None):
            return [self.ops.cast(rows, like) for rows in derive(self._at_last_tokens)]
        # The tables have two rows for each position: for short documents, and for long ones.
        return self.tables.rows(2 * position_ids + (_extents(batch) > self.switch), like)

    def _at_last_tokens(self, positions: Array) -> list[Array]:
        """Return longrope's tables for tokens at which their documents end."""
        return self._compute(2 * positions + (positions >= self.switch))

    def _compute(self, rows: Array) -> list[Array]:
        if self.switch is None:
            angles = rows[:, None] * self.frequencies
        else:
            angles = rows[:, None] // 2 * self.frequencies[rows % 2]
        cos, sin = np.cos(angles) * self.gain, np.sin(angles) * self.gain
        return [np.concatenate([cos, cos], -1), np.concatenate([-sin, sin], -1)]


def _extents(batch: Batch) -> Array:
    """Return, for each row, the position at which its document ends."""
    known = [sample.extent for sample in batch.samples for _ in sample.lengths]
    positions = np.concatenate([sample.position_ids for sample in batch.samples])
    ends = positions[np.cumsum(batch.lengths) - 1] + 1
    return batch.packed.cut([np.repeat(np.maximum(ends, known), batch.lengths)])


def rotate(ops: Backend, x: Tensor, rotation: Rotation, interleaved: bool = False) -> Tensor:
    """Apply RoPE to [tokens, heads, dim], or if the tables are narrower to its first features.

    Feature i is paired with i + width/2, or if `interleaved` 2i with 2i + 1. The result always has
    the first order, which changes no score, since queries and keys both have it.
    """
    width, dim = rotation[0].shape[-1], x.shape[-1]
    if width < dim:
        turned, rest = ops.split(x, [width, dim - width], -1)
        return ops.concat([ops.cast(rotate(ops, turned, rotation, interleaved), x), rest], -1)
    if interleaved:
        x = ops.permute(x.reshape([-1, width // 2, 2]), [0, 2, 1]).reshape(list(x.shape))
    return ops.rope(x, *rotation)

"""Tables of positions, and the absolute positions that are added to the embedded tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polyshard.core.backend import Array, Backend, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.indices import on_device
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh

_LONGEST_TABLE = 1 << 18  # positions; others, and any between them, are computed for each batch


class PositionTables:
    """Functions of the position, computed in fp64 and then kept on the device.

    `compute` gives a matrix for each table, with a row for each position. The tables double when
    they are too short.
    """

    def __init__(self, ops: Backend, compute: Callable[[Array], Sequence[Array]]) -> None:
        self.ops, self.compute = ops, compute
        self.kept: dict[Any, list[Tensor]] = {}

    def rows(self, position_ids: Array, like: Tensor) -> list[Tensor]:
        ops, positions = self.ops, np.asarray(position_ids)
        if derive := getattr(position_ids, "derive", None):
            return [ops.cast(rows, like) for rows in derive(self.compute)]
        count = 1 << int(positions.max()).bit_length()
        if count > _LONGEST_TABLE or positions.dtype != np.int64 or positions.min() < 0:
            return [ops.tensor(rows, like) for rows in self.compute(positions)]
        kind = str(like.dtype), str(getattr(like, "device", ""))  # a user may convert the model
        if kind not in self.kept or self.kept[kind][0].shape[0] < count:
            self.kept = {kind: [ops.tensor(rows, like) for rows in self.compute(np.arange(count))]}
        index = on_device(ops, position_ids, like)
        return [ops.take_rows(table, index) for table in self.kept[kind]]


class LearnedPositions(Module):
    """A layer that adds a learned row for each position."""

    def __init__(self, mesh: Mesh, count: int, width: int, std: float) -> None:
        super().__init__(mesh)
        self.weight = self.declare_copy("weight", (count, width), std=std)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return x + self.ops.eager(self.rows)(batch)

    def rows(self, batch: Batch) -> Tensor:
        index = batch.own(on_device(self.ops, batch.position_ids, self.weight))
        return self.ops.take_rows(self.weight, index)


class SinusoidalPositions(Module):
    """A layer that adds the sine and cosine of position / 10000 ** (2i / width) to features 2i and
    2i + 1.
    """

    def __init__(self, mesh: Mesh, width: int) -> None:
        super().__init__(mesh)
        pair, is_cosine = np.divmod(np.arange(width), 2)
        self.frequencies, self.phases = 1e4 ** (-2 * pair / width), is_cosine * np.pi / 2

        def compute(positions: Array) -> list[Array]:
            return [np.sin(positions[:, None] * self.frequencies + self.phases)]

        self.tables = PositionTables(self.ops, compute)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        (rows,) = self.ops.eager(self.tables.rows)(batch.position_ids, x)
        return x + batch.own(rows)


class LogarithmicGain(Module):
    """A layer that gives 1 + beta * ln(1 + position // period), as [tokens, 1]."""

    def __init__(self, mesh: Mesh, beta: float, period: int) -> None:
        super().__init__(mesh)
        self.beta, self.period = beta, period
        self.tables = PositionTables(self.ops, self.compute)

    def compute(self, positions: Array) -> list[Array]:
        return [1 + self.beta * np.log1p(positions[:, None] // self.period)]

    def forward(self, like: Tensor, position_ids: Array) -> Tensor:
        (gains,) = self.ops.eager(self.tables.rows)(position_ids, like)
        return gains

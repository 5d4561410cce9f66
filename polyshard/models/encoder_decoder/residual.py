"""The residual connection around each sublayer of an encoder-decoder."""

from __future__ import annotations

from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.dropout import Dropout
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh


class Residual(Module):
    """A sublayer whose output is added to its input, with a norm before it or after the sum.

    Families differ in the names under which files hold the norm and the sublayer.
    """

    def __init__(
        self,
        mesh: Mesh,
        norm: Module,
        sublayer: Module,
        dropout: float,
        *,
        norm_first: bool = True,
        norm_name: str = "norm",
        sublayer_name: str = "sublayer",
    ) -> None:
        super().__init__(mesh)
        self.norm_first = norm_first
        self.norm_name = norm_name
        self.sublayer_name = sublayer_name
        setattr(self, norm_name, norm)
        setattr(self, sublayer_name, sublayer)
        self.dropout = Dropout(mesh, dropout)

    def forward(self, x: Tensor, batch: Batch, *rest: Any) -> Tensor:
        norm = getattr(self, self.norm_name)
        sublayer = getattr(self, self.sublayer_name)
        if self.norm_first:
            return x + self.dropout(sublayer(norm(x), batch, *rest), batch)
        return norm(x + self.dropout(sublayer(x, batch, *rest), batch))

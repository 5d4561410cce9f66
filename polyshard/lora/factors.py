"""LoRA's factors as parameters.

The factor on the divided side of a layer is divided like it, and the other is copied. So the update
joins the layer's own all-reduce, and tensor parallelism sends no more activations.
"""

from __future__ import annotations

from typing import Any

from polyshard.core.backend import Tensor
from polyshard.core.nn.dropout import Dropout
from polyshard.core.nn.layers import Projection, VocabParallelEmbedding
from polyshard.core.nn.module import Module
from polyshard.core.parallel import mappings
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Sharding, Split


class Factor(Module):
    """The matrix A or B. Inside a tensor-parallel region, its copies sum their gradients."""

    def __init__(self, mesh: Mesh, sharding: Sharding, is_inside: bool) -> None:
        super().__init__(mesh)
        self.is_inside = is_inside
        self.weight = self.declare("weight", sharding)

    def forward(self, like: Tensor) -> Tensor:
        """Return this rank's part of the matrix, in the type of `like`."""
        tp, sharding, weight = self.mesh.tp, self.shardings["weight"], self.weight
        if not sharding.is_copied:
            weight = mappings.share_rows(tp, weight, sharding.parts)
        elif self.is_inside and not self.mesh.layout.sequence:  # or else the reducer sums it
            weight = mappings.copy_to(tp, weight)
        return self.ops.cast(weight, like)

    def extra_repr(self) -> str:
        return f"local={tuple(self.weight.shape)}"


def add_factors(
    holder: Any, mesh: Mesh, layer: Projection, splits: tuple[Split, ...], rank: int, dropout: float
) -> None:
    """Give `holder` the factors and the dropout for the part of `layer` that `splits` divide.

    The factors start as PEFT's do: one is zero, so that the model is still its base.
    """
    base = layer.shardings["weight"]
    rows, columns = base.shape
    size = sum(split.size for split in splits)

    def whole(count: int) -> tuple[Split, ...]:
        return (Split.copies(count, mesh.tp.size),)

    if isinstance(layer, VocabParallelEmbedding):
        a = Sharding((size, rank), 0, splits, transposed=True)
        b = Sharding((columns, rank), 0, whole(columns), std=1)
    else:
        if base.dim == 1:  # a row-parallel layer, whose inputs are divided
            inputs, outputs = splits, whole(rows)
        else:
            inputs, outputs, rows = whole(columns), splits, size
        std = (3 * columns) ** -0.5
        a = Sharding((rank, columns), 1, inputs, std=std, uniform=True, stack=base.stack)
        b = Sharding((rows, rank), 0, outputs, stack=base.stack)
        features = inputs[0] if layer.is_inside else None
        holder.lora_dropout = Dropout(mesh, 0 if base.stack else dropout, features)
        if not layer.training:
            holder.lora_dropout.eval()
    holder.lora_A = Factor(mesh, a, layer.is_inside)
    holder.lora_B = Factor(mesh, b, layer.is_inside)

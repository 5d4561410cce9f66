"""Multi-head attention with its projections, as the halves of encoder-decoders use it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.attention import DotProductAttention, DotProductCrossAttention, project_heads
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split


@dataclass(frozen=True)
class Heads:
    """The settings of an attention layer, from which its projections are made."""

    width: int
    count: int
    dim: int
    scale: float
    dropout: float
    bias: bool
    stds: dict[str, float]  # of the initial q, k, v and o

    def split(self, mesh: Mesh) -> Split:
        return Split.even(self.count, mesh.tp.size, "attention heads")

    def project_in(self, mesh: Mesh, names: str) -> ColumnParallelLinear:
        """Return one fused projection for `names`, which are letters of "qkv"."""
        parts = dict.fromkeys(names, self.split(mesh) * self.dim)
        stds = tuple(self.stds[name] for name in names)
        return ColumnParallelLinear(
            mesh, self.width, parts, self.bias, gather_output=False, std=stds
        )

    def project_out(self, mesh: Mesh) -> RowParallelLinear:
        features = self.split(mesh) * self.dim
        return RowParallelLinear(
            mesh, features, self.width, self.bias, input_is_parallel=True, std=self.stds["o"]
        )


class SelfAttention(Module):
    def __init__(self, mesh: Mesh, heads: Heads, causal: bool) -> None:
        super().__init__(mesh)
        self.dim = heads.dim
        self.qkv = heads.project_in(mesh, "qkv")
        self.attend = DotProductAttention(
            mesh, heads.split(mesh), heads.scale, heads.dropout, causal
        )
        self.o = heads.project_out(mesh)

    def forward(self, x: Tensor, batch: Batch, bias: Tensor | None = None) -> Tensor:
        return self.o(self.attend(*project_heads(self.qkv, x, self.dim), batch, bias))


class CrossAttention(Module):
    def __init__(self, mesh: Mesh, heads: Heads) -> None:
        super().__init__(mesh)
        self.dim = heads.dim
        self.q = heads.project_in(mesh, "q")
        self.kv = heads.project_in(mesh, "kv")
        self.kv.reads_source = True
        self.attend = DotProductCrossAttention(mesh, heads.split(mesh), heads.scale, heads.dropout)
        self.o = heads.project_out(mesh)

    def forward(self, x: Tensor, batch: Batch, memory: Tensor, source: Batch) -> Tensor:
        (q,) = project_heads(self.q, x, self.dim)
        project = partial(project_heads, self.kv, memory, self.dim)
        return self.o(self.attend(q, project, batch, source))

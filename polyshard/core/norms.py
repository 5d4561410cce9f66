"""Normalisation layers. Every tensor-parallel rank holds and computes them whole."""

from __future__ import annotations

from polyshard.core.backend import Tensor
from polyshard.core.mesh import Mesh
from polyshard.core.module import Module


class RMSNorm(Module):
    def __init__(self, mesh: Mesh, width: int, eps: float, gain: float = 1) -> None:
        super().__init__(mesh)
        self.eps = eps
        self.weight = self.declare_copy("weight", (width,), mean=gain)

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight, self.eps)


class LayerNorm(Module):
    def __init__(self, mesh: Mesh, width: int, eps: float) -> None:
        super().__init__(mesh)
        self.eps = eps
        self.weight = self.declare_copy("weight", (width,), mean=1)
        self.bias = self.declare_copy("bias", (width,))

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight, self.bias, self.eps)

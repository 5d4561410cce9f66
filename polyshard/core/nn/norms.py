"""Normalisation over the last dimension. Every tensor-parallel rank holds the whole weight.

One that is `inside` a tensor-parallel region, as a norm of each head is, sees only this rank's
features, so its gradient is the sum over ranks.
"""

from __future__ import annotations

from polyshard.core.backend import Tensor
from polyshard.core.nn.module import Module
from polyshard.core.parallel import mappings
from polyshard.core.parallel.mesh import Mesh


class _Norm(Module):
    def __init__(self, mesh: Mesh, width: int, eps: float, gain: float, inside: bool) -> None:
        super().__init__(mesh)
        self.eps = eps
        self.is_summed = inside and not mesh.layout.sequence  # or else the reducer sums it
        self.weight = self.declare_copy("weight", (width,), mean=gain)

    def _shared(self, parameter: Tensor) -> Tensor:
        return mappings.copy_to(self.mesh.tp, parameter) if self.is_summed else parameter


class RMSNorm(_Norm):
    def __init__(
        self, mesh: Mesh, width: int, eps: float, gain: float = 1, *, inside: bool = False
    ) -> None:
        super().__init__(mesh, width, eps, gain, inside)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return self.forward(x.reshape([-1, x.shape[-1]])).reshape(list(x.shape))
        return self.ops.rms_norm(x, self._shared(self.weight), self.eps)


class LayerNorm(_Norm):
    def __init__(self, mesh: Mesh, width: int, eps: float, *, inside: bool = False) -> None:
        super().__init__(mesh, width, eps, 1, inside)
        self.bias = self.declare_copy("bias", (width,))

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self._shared(self.weight), self._shared(self.bias), self.eps)

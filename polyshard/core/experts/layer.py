"""A layer's routed experts: MLPs, of which each token uses a few.

Expert parallelism divides the experts, and tensor parallelism divides each of them as it does a
dense MLP.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from polyshard.core.backend import Backend, Tensor
from polyshard.core.experts.dispatch import Dispatch
from polyshard.core.kernels.grouped import Segments
from polyshard.core.nn.layers import Projection
from polyshard.core.nn.module import Module
from polyshard.core.nn.products import Matmul
from polyshard.core.parallel import mappings
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Sharding, Split


class Experts(Module):
    """This rank's experts, each of which is an MLP.

    If they are `gated`, `act` takes the gate's and the up projection's outputs side by side.
    """

    def __init__(
        self,
        mesh: Mesh,
        count: int,
        width: int,
        inner: int,
        act: Callable[[Tensor], Tensor],
        std: float,
        *,
        gated: bool = True,
    ) -> None:
        super().__init__(mesh)
        self.stack, self.act = Split.even(count, mesh.ep.size, "experts", "ep"), act
        part = Split.even(inner, mesh.tp.size, "features of an expert")
        parts = (part, part) if gated else (part,)
        up = Sharding((len(parts) * inner, width), 0, parts, std=std, stack=self.stack)
        self._up_name = "gate_up_proj" if gated else "up_proj"
        setattr(self, self._up_name, GroupedLinear(mesh, up))
        down = Sharding((width, inner), 1, (part,), std=std, stack=self.stack)
        self.down_proj = GroupedLinear(mesh, down)

    def forward(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Return the sum of each token's `chosen` experts' outputs, times their `weights`."""
        ops, dispatch = self.ops, Dispatch(self.mesh.ep, self.stack, chosen)
        rows = dispatch.scatter(mappings.enter(self.mesh, ops.cast(x, self.down_proj.weight)))
        weights = dispatch.scatter(ops.cast(weights, rows).reshape([-1, 1]))
        y = dispatch.combine(self.weighted_outputs(rows, weights, dispatch.segments))
        return mappings.leave(self.mesh, y)

    def weighted_outputs(self, rows: Tensor, weights: Tensor, segments: Segments) -> Tensor:
        """Return this rank's part of each row's output from its expert, times the row's weight."""
        hidden = self.act(getattr(self, self._up_name)(rows, segments))
        # Weighed before the last matrix, the outputs need not be kept for the backward pass.
        return self.down_proj(hidden * self.ops.cast(weights, hidden), segments)

    def extra_repr(self) -> str:
        held = self.stack.ranges[self.mesh.ep.rank]
        return f"{held.start} to {held.stop - 1} of {self.stack.size}"


class GroupedLinear(Projection):
    """One matrix of each of this rank's experts, for rows that are sorted by expert."""

    def __init__(self, mesh: Mesh, sharding: Sharding) -> None:
        super().__init__(mesh)
        self.weight = self.declare("weight", sharding)

    def forward(self, x: Tensor, segments: Segments) -> Tensor:
        return self.product(_GroupedMatmul(self.ops, segments), x, self.weight)

    def extra_repr(self) -> str:
        return f"local={tuple(self.weight.shape)}"


@dataclass(frozen=True)
class _GroupedMatmul(Matmul):
    """The matmul of each expert's rows with its matrix, which is its own autograd function."""

    ops: Backend
    segments: Segments

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.ops.requires_grad(weight):
            return self.ops.apply(self, x, weight)
        # With a frozen weight it is a linear map of `x`, which need not be kept.
        linear = partial(self.output, weight=weight)
        return self.ops.apply(mappings.Mapping(linear, partial(self.input_grad, weight=weight)), x)

    def output(self, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        return self.ops.grouped_matmul(x, weight, self.segments, True)

    def input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return self.ops.grouped_matmul(grad, weight, self.segments, False)

    def weight_grad(self, grad: Tensor, x: Tensor) -> Tensor:
        return self.ops.grouped_outer(grad, x, self.segments)

    def forward(self, x: Tensor, stack: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return self.output(x, stack), (x, stack)

    def backward(self, grad: Tensor, x: Tensor, stack: Tensor) -> Sequence[Tensor]:
        return self.input_grad(grad, stack), self.weight_grad(grad, x)

"""The Mamba-2 layer: one projection, a convolution and a recurrence, and a gated norm."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.indices import within
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear
from polyshard.core.nn.module import Module
from polyshard.core.nn.recurrent import CausalConv, Mamba2Rule, log_rates, per_head
from polyshard.core.parallel import mappings
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Sharding, Split, split_heads


@dataclass(frozen=True)
class Mamba2Settings:
    """The sizes of a Mamba-2 layer, the limits of its time step, and its initial values."""

    width: int
    heads: int
    head_dim: int
    groups: int  # of heads, which share their B and C
    state_dim: int
    taps: int
    has_bias: bool
    has_conv_bias: bool
    eps: float
    step_limit: tuple[float, float | None]
    first_steps: tuple[float, float]  # a new head's step is log-uniform between these
    least_first_step: float
    std: float  # of a new projection's weights
    depth: int | None  # the model's layers, if a new `out_proj` is scaled down by their root

    @property
    def cost(self) -> int:
        """The multiply-adds of the projections and the recurrence, for one token."""
        values, keys = self.heads * self.head_dim, self.groups * self.state_dim
        return (3 * values + 2 * keys + self.heads) * self.width + 2 * self.state_dim * values

    @property
    def out_std(self) -> float:
        if self.depth is None:
            return self.std
        return _usual_std(self.heads * self.head_dim) / math.sqrt(self.depth)

    def first_dt_bias(self, uniform: Array) -> Array:
        """Turn draws from 0 to 1 into biases whose softplus is a new head's step."""
        low, high = self.first_steps
        step = np.maximum(low * (high / low) ** uniform.astype(np.float64), self.least_first_step)
        return np.asarray(step + np.log(-np.expm1(-step)), uniform.dtype)


def _usual_std(inputs: int) -> float:
    """Return the spread of PyTorch's default weights, which Mamba's makers keep."""
    return 1 / math.sqrt(3 * inputs)


class Mamba2(Module):
    """Mamba-2. Tensor parallelism divides its groups as it does attention's KV heads."""

    def __init__(self, mesh: Mesh, settings: Mamba2Settings) -> None:
        super().__init__(mesh)
        Split.even(settings.heads, mesh.tp.size, "Mamba heads")
        heads, groups = split_heads(settings.heads, settings.groups, mesh.tp.size)
        values, keys = heads * settings.head_dim, groups * settings.state_dim
        width, taps, bias = settings.width, settings.taps, settings.has_bias
        channels = [values, keys, keys]
        self.in_proj = ColumnParallelLinear(
            mesh, width, [values, *channels, heads], bias, gather_output=False, std=settings.std
        )
        self.conv1d = CausalConv(mesh, channels, taps, settings.has_conv_bias, std=_usual_std(taps))
        self.dt_bias = self.declare("dt_bias", per_head(heads, settings.first_dt_bias))
        self.A_log = self.declare("A_log", log_rates(heads, 1, 16))
        self.D = self.declare("D", per_head(heads, np.ones_like))
        self.recur = Mamba2Rule(
            mesh, heads, groups, settings.state_dim, settings.head_dim, taps, settings.step_limit
        )
        self.norm = GroupRMSNorm(mesh, values, groups, settings.eps)
        self.out_proj = RowParallelLinear(
            mesh, values, width, bias, input_is_parallel=True, std=settings.out_std
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        ops, (gates, *channels, heads) = self.ops, self.in_proj.widths
        z, x, dt = ops.split(self.in_proj(x), [gates, sum(channels), heads], 1)
        y = self.recur(x, (dt,), self.conv1d.filters(), (self.A_log, self.dt_bias, self.D), batch)
        return self.out_proj(self.norm(y * ops.silu(z)))


class GroupRMSNorm(Module):
    """An RMSNorm of each of the equal `groups` of `features`, with a weight for every feature.

    A rank holds whole groups, or else a part of one.
    """

    def __init__(self, mesh: Mesh, features: Split, groups: Split, eps: float) -> None:
        super().__init__(mesh)
        self.groups, self.group_width, self.eps = groups, features.size // groups.size, eps
        self.is_divided = groups.shared
        self.weight = self.declare("weight", Sharding((features.size,), 0, (features,), mean=1))

    def forward(self, x: Tensor) -> Tensor:
        ops = self.ops
        if self.is_divided:
            wide = ops.widen(x)
            normed = ops.cast(wide * ops.rsqrt(self._mean_square(wide) + self.eps), x)
        else:
            ones = ops.zeros([self.group_width], x) + 1
            normed = ops.rms_norm(x.reshape([-1, self.group_width]), ones, self.eps)
        return normed.reshape(list(x.shape)) * ops.cast(self.weight, x)

    def _mean_square(self, x: Tensor) -> Tensor:
        """Return the mean over this rank's group. The ranks all-reduce a column for each group."""
        ops, tp = self.ops, self.mesh.tp
        _, is_own = within(ops, ops.arange(self.groups.size, x), self.groups.ranges[tp.rank])
        is_own = ops.cast(is_own, x)
        shares = ops.sum(x * x, 1) * is_own * (1 / self.group_width)
        return ops.sum(mappings.copy_to(tp, mappings.reduce_from(tp, shares)) * is_own, 1)

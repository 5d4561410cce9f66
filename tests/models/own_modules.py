"""A user's module, in whichever framework."""

import numpy as np

import polyshard
from polyshard_conformance.checks import random

X = random(3, 4)


def native_parameter(ops, size, seed):
    parameter = ops.parameter((size,))
    ops.assign(parameter, np.random.default_rng(seed).normal(size=size).astype(np.float32))
    return parameter


def mlp(mesh, seed=0, last_seed=0, inner=5):
    """The framework's own parameters before and after two parallel layers."""

    class MLP(mesh.backend.Module):
        def __init__(self):
            super().__init__()
            self.first = native_parameter(mesh.backend, 4, seed)
            self.last = native_parameter(mesh.backend, 4, last_seed)
            self.up = polyshard.ColumnParallelLinear(mesh, 4, [inner] * 2, gather_output=False)
            self.down = polyshard.RowParallelLinear(mesh, inner, 4, input_is_parallel=True)

        def forward(self, x):
            gate, value = self.up.split(self.up(x * self.first))
            return self.down(gate * value) * self.last

    return MLP()

"""Refusing a user's objective whose loss differs between tensor-parallel ranks."""

from __future__ import annotations

from typing import Any

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.parallel.mappings import Mapping
from polyshard.core.parallel.mesh import Mesh
from polyshard.objectives.objective import Objective

# Ranks that run the same operations on the same values get the same bits, unless a kernel sums in
# an order of its own. A term such as a z-loss may be a very small part of the whole.
_ROUNDING = 1e-6


def is_built_in(objective: Objective) -> bool:
    return type(objective).__module__.startswith("polyshard.")


class WatchedLoss:
    """An objective's loss, which keeps the gradient of the hidden states, summed over tokens."""

    def __init__(self, objective: Objective, mesh: Mesh) -> None:
        self.objective, self.mesh = objective, mesh
        self.grads: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.objective, name)

    def loss(self, head: Any, hidden: Tensor, batch: Batch) -> Tensor:
        if self.mesh.backend.requires_grad(hidden):
            hidden = self.mesh.backend.apply(Mapping(lambda x: x * 1, self._keep), hidden)
        return self.objective.loss(head, hidden, batch)

    def _keep(self, grad: Tensor) -> Tensor:
        ops = self.mesh.backend
        self.grads.append(ops.sum(ops.widen(ops.detach(grad)), 0).reshape([-1]))
        return grad

    def check(self, total: Tensor) -> None:
        """Raise on every rank if the step's `total` loss, or a gradient, differs along tp."""
        ops, tp = self.mesh.backend, self.mesh.tp
        figures = [ops.numpy(tp.all_gather(x)) for x in (total.reshape([1]), *self.grads)]
        if any(self.mesh.world.exchange(not all(map(_are_alike, figures)))):
            raise InputError(
                f"the loss of {type(self.objective).__name__} differs between tensor-parallel "
                "ranks, as when it multiplies by head.weight, which is one rank's shard; use "
                "head.log_sum_exp, head.token_losses or head.predict, which are the same on all"
            )


def _are_alike(array: Array) -> bool:
    """Compare each rank's values with the first's. An overflow is reported elsewhere."""
    if not np.isfinite(array).all():
        return True
    return bool(np.abs(array - array[0]).max() <= _ROUNDING * np.abs(array).max())

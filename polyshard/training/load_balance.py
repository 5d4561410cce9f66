"""Experts' load over a whole step: its metrics, and the update of the selection biases."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.experts.router import Router
from polyshard.core.nn.module import walk
from polyshard.core.optim.master_weights import MasterWeights
from polyshard.core.pipeline.placement import Frozen
from polyshard.lora.adapter import Adapter
from polyshard.models.freezing import is_matched
from polyshard.models.interface.model import Model
from polyshard.training.config import TrainConfig


class ExpertLoad:
    """The number of tokens that each expert of each layer had in the latest step."""

    def __init__(self, model: Model, freeze: Sequence[str]) -> None:
        self.model = model
        self.layers = [block for block in model.placement.blocks if block.experts]
        self.counts: Array = np.zeros([0, 0])  # [layers, experts], over all ranks
        self.routers = {  # this stage's, by their rows of `counts`
            row: layer
            for row, block in enumerate(self.layers)
            if block in model.blocks
            for _, layer in walk(model.ops, model.module_of(block), "")
            if isinstance(layer, Router)
        }
        self.biases: dict[int, str] = {}  # the names of those that may move
        for row, router in self.routers.items():
            if router.routing.bias:
                name = f"{router.bound_path}.{router.routing.bias[0]}"
                if not is_matched(name, freeze):
                    self.biases[row] = name

    def measure(self, batches: Sequence[Batch]) -> dict[str, float]:
        """Count the step's loads, and return two means over layers.

        They are the largest load over the mean load, and the share of experts that were idle.
        """
        ops, mesh = self.model.ops, self.model.mesh
        zeros = ops.tensor(np.zeros([1, self.layers[0].experts], np.int64))
        rows = [zeros] * len(self.layers)
        for row, router in self.routers.items():
            rows[row] = sum((batch.collected.loads[router.bound_path] for batch in batches), zeros)
        counts = ops.numpy(mesh.replica_group.all_reduce(mesh.pp.all_reduce(ops.concat(rows, 0))))
        self.counts = counts
        return {
            "expert_load": float((counts.max(1) / counts.mean(1)).mean()),
            "idle_experts": float((counts == 0).mean()),
        }

    def move_biases(self, masters: MasterWeights, rate: float) -> None:
        """Move the biases as DeepSeek-V3 does: up below the mean load, and down above it."""
        for row, name in self.biases.items():
            counts = self.counts[row]
            masters.shift(name, rate * np.sign(counts.sum() - counts * len(counts)))


def check_balancing(
    model: Model, config: TrainConfig, frozen: Frozen, adapter: Adapter | None
) -> None:
    """Refuse settings that would have no effect. `model` is the whole one."""
    kind, load = model.spec.model_type, ExpertLoad(model, config.freeze)
    routers = list(load.routers.values())
    if config.balance_loss and not routers:
        raise InputError(
            f"train.balance_loss has no effect, since this {kind} has no experts; leave it out"
        )
    if config.balance_loss:
        before = model.blocks[: model.blocks.index(load.layers[-1]) + 1]
        if frozen.blocks.issuperset(block.path for block in before):
            raise InputError(
                "train.balance_loss has no effect, since nothing trains at or before a router; "
                "leave it out"
            )
    if not config.balance_bias_rate:
        return
    if not routers or not routers[0].routing.bias:
        fix = "leave it out, and use train.balance_loss" if routers else "leave it out"
        raise InputError(
            f"train.balance_bias_rate has no effect, since this {kind} has no selection bias; {fix}"
        )
    if not load.biases:
        raise InputError(
            "train.balance_bias_rate has no effect, since train.freeze matches every selection "
            'bias; leave it out, or freeze only the routers\' matrices, with "*.gate.weight"'
        )
    if adapter and any(routers[row].bound_path not in adapter.also_train for row in load.biases):
        raise InputError(
            "train.balance_bias_rate changes the routers, which belong to the adapter's base; set "
            'lora.also_train=["gate"], or leave it out'
        )

"""A decoder in which some layers' MLP is a mixture of experts."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import model_validator

from polyshard.console import warn_once
from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.experts.balancing import BALANCE_LOSS
from polyshard.core.experts.layer import Experts
from polyshard.core.experts.router import Router, Routing
from polyshard.core.nn.module import Module
from polyshard.core.nn.rope import Rotation
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.pipeline.placement import Block
from polyshard.core.random import addressed
from polyshard.models.decoder import MLP, DecoderLayer, DecoderSpec
from polyshard.models.spec import gated

_BALANCING = frozenset({"router_aux_loss_coef", "output_router_logits"})


class SparseMLP(Module):
    def __init__(self, mesh: Mesh, spec: SparseSpec) -> None:
        super().__init__(mesh)
        routing, std, act = spec.routing, spec.initializer_range, gated(mesh, spec.gate_activation)
        self.router_name, self.jitter = spec.router_name, spec.jitter
        setattr(self, spec.router_name, Router(mesh, spec.width, routing, std))
        self.experts = Experts(mesh, routing.experts, spec.width, spec.expert_width, act, std)
        self.shared_experts = MLP(mesh, spec, spec.shared_width) if spec.shared_width else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.ops.eager(self._routed)(x, batch)  # whose shapes follow the data
        return y if self.shared_experts is None else y + self.shared_experts(x)

    def _routed(self, x: Tensor, batch: Batch) -> Tensor:
        if self.jitter and self.training and batch.step.dropout != "off":
            ops, wide = self.ops, self.ops.widen(x)  # the noise is addressed as dropout's masks are
            streams = addressed.mix(batch.own(batch.row_addresses), addressed.key(self.bound_path))
            noise = ops.uniform(streams, x.shape[1], wide) * (2 * self.jitter) + (1 - self.jitter)
            x = ops.cast(wide * noise, x)
        return self.experts(x, *getattr(self, self.router_name)(x, batch))


class SparseLayer(DecoderLayer):
    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, batch)
        return x + self.mlp(self.post_attention_layernorm(x), batch)


class SparseSpec(DecoderSpec):
    """Weights are named as in transformers' modules, where a layer's experts are stacked."""

    harmless = DecoderSpec.harmless | _BALANCING
    in_files: ClassVar[dict[str, str | tuple[str, ...]]] = {
        "mlp.experts.gate_up_proj.weight": (
            "mlp.experts.{}.gate_proj.weight",
            "mlp.experts.{}.up_proj.weight",
        ),
        "mlp.experts.down_proj.weight": ("mlp.experts.{}.down_proj.weight",),
    }
    router_name: ClassVar[str] = "gate"
    chosen_field: ClassVar[str] = "num_experts_per_tok"

    @property
    @abstractmethod
    def routing(self) -> Routing: ...

    @property
    def expert_width(self) -> int:
        return self.intermediate_size

    @property
    def shared_width(self) -> int:
        """That of the MLP which every token also passes through, or 0."""
        return 0

    @property
    def jitter(self) -> float:
        """In training, the routed input is multiplied by uniform noise this close to 1."""
        return 0.0

    def is_sparse(self, index: int) -> bool:
        return True

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        return (SparseLayer if self.is_sparse(index) else DecoderLayer)(mesh, self, index)

    def make_mlp(self, mesh: Mesh, index: int) -> Module:
        return SparseMLP(mesh, self) if self.is_sparse(index) else MLP(mesh, self)

    def cost_of(self, index: int) -> int:
        if not self.is_sparse(index):
            return super().cost_of(index)
        features = self.routing.chosen * self.expert_width + self.shared_width
        return self.attention_cost + self.width * (self.routing.experts + 3 * features)

    def blocks(self) -> list[Block]:
        sparse = {f"model.layers.{i}" for i in range(self.num_hidden_layers) if self.is_sparse(i)}
        count = self.routing.experts
        return [
            replace(block, experts=count, reports=(BALANCE_LOSS,))
            if block.path in sparse
            else block
            for block in super().blocks()
        ]

    @classmethod
    def implied(
        cls, config: Mapping[str, Any], tensors: Callable[[], Collection[str]]
    ) -> dict[str, Any]:
        if config.get("output_router_logits"):
            warn_once(
                "output_router_logits is true, which adds no balancing loss here; to train with "
                "one, set train.balance_loss"
            )
        return {}

    @classmethod
    def completed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        if "model_type" not in values:  # so they are a user's, and not a file's
            for key in sorted(values.keys() & _BALANCING):
                raise InputError(f"{key} has no effect here; set train.balance_loss instead")
        return super().completed(values)

    @model_validator(mode="after")
    def _enough_experts(self) -> SparseSpec:
        routing = self.routing
        if routing.chosen > (most := routing.experts // routing.groups * routing.best_groups):
            raise InputError(
                f"{self.chosen_field} is {routing.chosen}, more than the {most} expert(s) that a "
                f"token can choose from; use {most} or fewer"
            )
        return self

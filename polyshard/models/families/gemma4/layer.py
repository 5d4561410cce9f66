"""Gemma 4's layer, and the tensors beside the residual stream that it reads and writes."""

from __future__ import annotations

from dataclasses import replace

from polyshard.core.backend import Shape, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.experts.router import Router
from polyshard.core.nn.layers import ReplicatedLinear
from polyshard.core.nn.module import Module
from polyshard.core.nn.rope import Rotation
from polyshard.core.parallel import mappings
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split, split_heads
from polyshard.core.pipeline.placement import Block, Divided
from polyshard.models.decoder import DecoderLayer
from polyshard.models.families.gemma4.per_layer_inputs import input_of
from polyshard.models.families.gemma4.settings import Gemma4Settings
from polyshard.models.spec import activation


class Gemma4Layer(DecoderLayer):
    """Gemma 3's layer, with any experts beside its MLP and any third branch for its own input."""

    self_attn: Module
    mlp: Module

    def __init__(self, mesh: Mesh, spec: Gemma4Settings, index: int) -> None:
        super().__init__(mesh, spec, index, norms="sandwich")
        width, std = spec.width, spec.initializer_range
        self.gives_keys = spec.gives_keys(index)
        self.has_experts = spec.is_sparse(index)
        if self.has_experts:
            self.router = ScaledRouter(mesh, spec)
            self.experts = spec.make_experts(mesh)
            self.pre_feedforward_layernorm_2 = spec.make_norm(mesh)
            self.post_feedforward_layernorm_1 = spec.make_norm(mesh)
            self.post_feedforward_layernorm_2 = spec.make_norm(mesh)
        if inner := spec.hidden_size_per_layer_input:
            # These matrices are too small to repay the all-reduce that dividing them would need.
            self.per_layer_input_gate = ReplicatedLinear(mesh, width, inner, False, std=std)
            self.act = activation(mesh, spec.gate_activation)
            self.per_layer_projection = ReplicatedLinear(mesh, inner, width, False, std=std)
            self.post_per_layer_input_norm = spec.make_norm(mesh)
        self.layer_scalar = self.declare_copy("layer_scalar", (1,), mean=1, is_buffer=True)

    def forward(
        self,
        x: Tensor,
        rotation: Rotation | None,
        batch: Batch,
        own_input: Tensor | None = None,
        k: Tensor | None = None,
        v: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        y, k, v = self.self_attn(self.input_layernorm(x), rotation, batch, k, v)
        x = x + self.post_attention_layernorm(y)

        y = self.mlp(self.pre_feedforward_layernorm(x))
        if self.has_experts:
            routed = self.ops.eager(self._routed)(x, batch)  # its shapes depend on the data
            y = self.post_feedforward_layernorm_1(y) + self.post_feedforward_layernorm_2(routed)
        x = x + self.post_feedforward_layernorm(y)

        if own_input is not None:
            y = self.per_layer_projection(self.act(self.per_layer_input_gate(x)) * own_input)
            x = x + self.post_per_layer_input_norm(y)
        x = x * self.layer_scalar
        return (x, k, v) if self.gives_keys else x

    def _routed(self, x: Tensor, batch: Batch) -> Tensor:
        weights, chosen = self.router(x, batch)
        return self.experts(self.pre_feedforward_layernorm_2(x), weights, chosen)


class ScaledRouter(Module):
    """A router that normalises its input, and has a learned factor for each expert's weight."""

    def __init__(self, mesh: Mesh, spec: Gemma4Settings) -> None:
        super().__init__(mesh)
        self.eps, self.gain = spec.rms_norm_eps, spec.width**-0.5
        self.scale = self.declare_copy("scale", (spec.width,), mean=1)
        self.proj = Router(mesh, spec.width, spec.routing, spec.initializer_range)
        count = spec.routing.experts
        self.per_expert_scale = self.declare_copy("per_expert_scale", (count,), mean=1)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        ops, scales = self.ops, self.per_expert_scale
        x = ops.rms_norm(ops.widen(x), ops.widen(self.scale) * self.gain, self.eps)
        weights, chosen = self.proj(x, batch)
        # The weights are inside the tensor-parallel region, where a rank has a part of a gradient.
        if not self.mesh.layout.sequence:  # or else the reducer sums the parts
            scales = mappings.copy_to(self.mesh.tp, scales)
        taken = ops.take_rows(ops.widen(scales).reshape([-1, 1]), chosen.reshape([-1]))
        return weights * taken.reshape(list(chosen.shape)), chosen


def with_other_tensors(block: Block, spec: Gemma4Settings, index: int) -> Block:
    """Have a layer's block read its own input, and read or write any shared keys and values."""
    own, source = spec.of_layer(index), spec.key_source(index)
    shared = f"keys{source}", f"values{source}"
    own_input = input_of(index) if spec.hidden_size_per_layer_input else lambda batch: None
    block = replace(block, reads=(*block.reads, own_input, *(shared if source != index else ())))
    if not spec.gives_keys(index):
        return block

    def kv_heads(ranks: int) -> Split:
        return split_heads(own.num_attention_heads, own.kv_heads, ranks)[1]

    def shapes(batch: Batch) -> tuple[Shape, Divided, Divided]:
        each = Divided((batch.tokens, own.kv_heads, own.head_width), kv_heads)
        return spec.hidden(batch), each, each

    return replace(block, writes=("hidden", *shared), shape=shapes)

"""The classic Transformer. Its layers compute what `torch.nn.Transformer`'s do."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from pydantic import PositiveInt

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.dropout import Dropout
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import LayerNorm
from polyshard.core.nn.positions import LearnedPositions, SinusoidalPositions
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.core.pipeline.placement import Block
from polyshard.models.encoder_decoder.attention import CrossAttention, Heads, SelfAttention
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec, Half, encoder_family
from polyshard.models.spec import Activation, activation


@encoder_family
class Seq2SeqSpec(EncoderDecoderSpec):
    model_type = "seq2seq"
    positions_field = "max_position_embeddings"

    max_position_embeddings: PositiveInt = 1024
    position_embedding_type: Literal["sinusoidal", "learned"] = "sinusoidal"
    activation_function: Activation = "relu"
    norm_first: bool = False

    @property
    def scales(self) -> tuple[float, float, float]:
        return self.d_model**-0.5, self.d_model**0.5, 1

    @property
    def heads(self) -> Heads:
        dim, stds = self.head_width, dict.fromkeys("qkvo", (2 * self.d_model) ** -0.5)
        return Heads(self.d_model, self.num_heads, dim, dim**-0.5, self.dropout_rate, True, stds)

    def stack(self, half: Half, embed: Callable[[Half], Block]) -> list[Block]:
        return [embed(half), *self.entry(half), *self.layers(half)]

    def entry(self, half: Half) -> list[Block]:
        def positions(mesh: Mesh) -> Module:
            if self.position_embedding_type == "sinusoidal":
                return SinusoidalPositions(mesh, self.width)
            return LearnedPositions(mesh, self.positions, self.width, 0.5**0.5)  # a sinusoid's

        return [
            half.block("embed_positions", positions, half.stream, half.tokens),
            half.dropout("dropout", self.dropout_rate),
        ]

    def layers(self, half: Half) -> list[Block]:
        layer, cost = partial(Layer, spec=self, half=half), self.layer_cost(half, 2)
        reads = half.stream, half.tokens, *half.context
        return [
            *(
                half.block(f"layers.{i}", layer, *reads, cost=cost, is_layer=True)
                for i in range(half.layers)
            ),
            half.block("norm", self.norm, half.stream),
        ]

    def norm(self, mesh: Mesh) -> Module:
        return LayerNorm(mesh, self.width, self.layer_norm_epsilon)


class MLP(Module):
    def __init__(self, mesh: Mesh, spec: Seq2SeqSpec) -> None:
        super().__init__(mesh)
        inner = Split.even(spec.d_ff, mesh.tp.size, "MLP features")
        std = (2 / (spec.width + spec.d_ff)) ** 0.5
        self.linear1 = ColumnParallelLinear(mesh, spec.width, [inner], gather_output=False, std=std)
        self.act = activation(mesh, spec.activation_function)
        self.dropout = Dropout(mesh, spec.dropout_rate, inner)
        self.linear2 = RowParallelLinear(mesh, inner, spec.width, input_is_parallel=True, std=std)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.linear2(self.dropout(self.act(self.linear1(x)), batch))


class Residual(Module):
    """A sublayer with its norm: before it, or after the sum."""

    def __init__(self, mesh: Mesh, spec: Seq2SeqSpec, sublayer: Module) -> None:
        super().__init__(mesh)
        self.norm_first = spec.norm_first
        self.norm = spec.norm(mesh)
        self.sublayer = sublayer
        self.dropout = Dropout(mesh, spec.dropout_rate)

    def forward(self, x: Tensor, batch: Batch, *rest: Any) -> Tensor:
        if self.norm_first:
            return x + self.dropout(self.sublayer(self.norm(x), batch, *rest), batch)
        return self.norm(x + self.dropout(self.sublayer(x, batch, *rest), batch))


class Layer(Module):
    def __init__(self, mesh: Mesh, spec: Seq2SeqSpec, half: Half) -> None:
        super().__init__(mesh)
        self.self_attn = Residual(mesh, spec, SelfAttention(mesh, spec.heads, half.causal))
        if half.context:
            self.cross_attn = Residual(mesh, spec, CrossAttention(mesh, spec.heads))
        self.mlp = Residual(mesh, spec, MLP(mesh, spec))

    def forward(self, x: Tensor, batch: Batch, *context: Any) -> Tensor:
        x = self.self_attn(x, batch)
        if context:
            x = self.cross_attn(x, batch, *context)
        return self.mlp(x, batch)

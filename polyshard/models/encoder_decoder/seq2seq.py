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
from polyshard.models.encoder_decoder.residual import Residual
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec, Half, Scales, encoder_family
from polyshard.models.spec import Activation, activation


@encoder_family
class Seq2SeqSpec(EncoderDecoderSpec):
    """The encoder-decoder of "Attention Is All You Need", with post-norm or pre-norm layers."""

    model_type = "seq2seq"
    positions_field = "max_position_embeddings"

    max_position_embeddings: PositiveInt = 1024
    position_embedding_type: Literal["sinusoidal", "learned"] = "sinusoidal"
    activation_function: Activation = "relu"
    norm_first: bool = False

    @property
    def scales(self) -> Scales:
        return Scales(std=self.d_model**-0.5, after_embedding=self.d_model**0.5, before_head=1)

    @property
    def heads(self) -> Heads:
        return Heads(
            width=self.d_model,
            count=self.num_heads,
            dim=self.head_width,
            scale=self.head_width**-0.5,
            dropout=self.dropout_rate,
            bias=True,
            stds=dict.fromkeys("qkvo", (2 * self.d_model) ** -0.5),
        )

    def stack(self, half: Half, embed: Callable[[Half], Block]) -> list[Block]:
        return [embed(half), *self.entry(half), *self.layers(half)]

    def entry(self, half: Half) -> list[Block]:
        """Return the blocks between a half's embedding and its layers."""

        def positions(mesh: Mesh) -> Module:
            if self.position_embedding_type == "sinusoidal":
                return SinusoidalPositions(mesh, self.width)
            std = 0.5**0.5  # that of a sinusoid
            return LearnedPositions(mesh, self.positions, self.width, std)

        return [
            half.block("embed_positions", positions, half.stream, half.tokens),
            half.dropout("dropout", self.dropout_rate),
        ]

    def layers(self, half: Half) -> list[Block]:
        """Return a half's layers and its final norm."""
        layer = partial(Layer, spec=self, half=half)
        cost = self.layer_cost(half, mlp_matrices=2)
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


class Layer(Module):
    """Self-attention, any cross-attention to the half's context, and an MLP."""

    def __init__(self, mesh: Mesh, spec: Seq2SeqSpec, half: Half) -> None:
        super().__init__(mesh)

        def residual(sublayer: Module) -> Residual:
            norm = spec.norm(mesh)
            return Residual(mesh, norm, sublayer, spec.dropout_rate, norm_first=spec.norm_first)

        self.self_attn = residual(SelfAttention(mesh, spec.heads, half.causal))
        if half.context:
            self.cross_attn = residual(CrossAttention(mesh, spec.heads))
        self.mlp = residual(MLP(mesh, spec))

    def forward(self, x: Tensor, batch: Batch, *context: Any) -> Tensor:
        x = self.self_attn(x, batch)
        if context:
            x = self.cross_attn(x, batch, *context)
        return self.mlp(x, batch)

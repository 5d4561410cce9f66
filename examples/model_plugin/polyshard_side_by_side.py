"""A decoder whose attention and MLP run side by side, as PaLM's do, and which has no positions."""

from functools import partial

from pydantic import PositiveInt

from polyshard import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from polyshard.plugins import Block, DotProductAttention, Module, RMSNorm, Spec, Split, hookimpl


@hookimpl
def polyshard_model():
    return SideBySideSpec


class SideBySideSpec(Spec):
    model_type = "side-by-side"

    tie_word_embeddings: bool = True
    hidden_size: PositiveInt = 64
    num_hidden_layers: PositiveInt = 2
    num_attention_heads: PositiveInt = 4

    @property
    def width(self):
        return self.hidden_size

    def blocks(self):
        embed = partial(
            VocabParallelEmbedding, num_embeddings=self.vocab_size, embedding_dim=self.width
        )
        layer, norm = partial(Layer, spec=self), partial(RMSNorm, width=self.width, eps=1e-6)
        block = partial(Block, writes="hidden", shape=self.hidden)
        return [
            block("embed", embed, (lambda batch: batch.input_ids,)),
            *(
                block(
                    f"layers.{i}",
                    layer,
                    ("hidden", "batch"),
                    cost=12 * self.width**2,
                    is_layer=True,
                )
                for i in range(self.num_hidden_layers)
            ),
            block("norm", norm, ("hidden",)),
            self.head("embed", std=0.02),
        ]


class Layer(Module):
    def __init__(self, mesh, spec):
        super().__init__(mesh)
        width, self.dim = spec.width, spec.width // spec.num_attention_heads
        heads = Split.even(spec.num_attention_heads, mesh.tp.size, "attention heads")
        inner = Split.even(4 * width, mesh.tp.size, "MLP features")
        self.norm = RMSNorm(mesh, width, 1e-6)
        self.fused = ColumnParallelLinear(
            mesh, width, [heads * self.dim] * 3 + [inner], gather_output=False
        )
        self.q_norm = RMSNorm(mesh, self.dim, 1e-6, inside=True)
        self.attend = DotProductAttention(mesh, heads, self.dim**-0.5, dropout=0.0)
        self.attention_out = RowParallelLinear(
            mesh, heads * self.dim, width, input_is_parallel=True
        )
        self.mlp_out = RowParallelLinear(mesh, inner, width, input_is_parallel=True)

    def forward(self, x, batch):
        *qkv, inner = self.fused.split(self.fused(self.norm(x)))
        q, k, v = (part.reshape([part.shape[0], -1, self.dim]) for part in qkv)
        return (
            x
            + self.attention_out(self.attend(self.q_norm(q), k, v, batch))
            + self.mlp_out(self.ops.gelu(inner))
        )

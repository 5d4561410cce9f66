"""GPT-2. Activations are [tokens, features]: a batch's real tokens, laid end to end."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.nn.attention import DotProductAttention, DotProductCrossAttention, project_heads
from polyshard.core.nn.dropout import Dropout
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import LayerNorm
from polyshard.core.nn.positions import LearnedPositions
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.core.pipeline.placement import Block
from polyshard.models.spec import Activation, Spec, activation, input_ids
from polyshard.models.spelling.files import Spelling
from polyshard.settings import Probability

M = TypeVar("M", bound=Module)


class GPT2Spelling(Spelling):
    def published_keys(self, spec: GPT2Spec) -> dict[str, Any]:
        return {"n_ctx": spec.n_positions}  # llama.cpp reads this name


class GPT2Spec(Spec):
    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"
    spelling = GPT2Spelling()
    prefix = "transformer."
    positions_field = "n_positions"
    fixed = Spec.fixed | {"pruned_heads": None}
    harmless = frozenset(
        {"n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn", "summary_type"}
        | {"summary_activation", "summary_first_dropout", "summary_proj_to_labels"}
        | {"summary_use_proj"}
    )
    aliases = Spec.aliases | {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    vocab_size: PositiveInt = 50257
    n_positions: PositiveInt = 1024
    n_embd: PositiveInt = 768
    n_layer: PositiveInt = 12
    n_head: PositiveInt = 12
    n_inner: PositiveInt | None = None
    activation_function: Activation = "gelu_new"
    embd_pdrop: Probability = 0.1
    attn_pdrop: Probability = 0.1
    resid_pdrop: Probability = 0.1
    layer_norm_epsilon: PositiveFloat = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    tie_word_embeddings: bool = True
    initializer_range: NonNegativeFloat = 0.02

    @model_validator(mode="after")
    def _heads_fit(self) -> GPT2Spec:
        short = -self.n_embd % self.n_head
        if short:
            raise InputError(
                f"n_embd is {self.n_embd}; it must be a multiple of n_head ({self.n_head}), "
                f"such as {self.n_embd + short}"
            )
        return self

    @property
    def width(self) -> int:
        return self.n_embd

    @property
    def inner(self) -> int:
        """The width of an MLP's hidden layer."""
        return self.n_inner or 4 * self.n_embd

    @property
    def attends_to_states(self) -> bool:
        """Whether a call may give `encoder_hidden_states`."""
        return self.add_cross_attention

    def blocks(self) -> list[Block]:
        def embedding(mesh: Mesh) -> Module:
            return VocabParallelEmbedding(
                mesh, self.vocab_size, self.width, std=self.initializer_range
            )

        def positions(mesh: Mesh) -> Module:
            return LearnedPositions(mesh, self.n_positions, self.width, self.initializer_range)

        projections = 8 if self.add_cross_attention else 4
        layer_cost = self.width * (projections * self.width + 2 * self.inner)
        dropout = partial(Dropout, p=self.embd_pdrop)
        norm = partial(LayerNorm, width=self.width, eps=self.layer_norm_epsilon)
        return [
            Block("transformer.wte", embedding, (input_ids,), "hidden", self.hidden),
            Block("transformer.wpe", positions, ("hidden", "batch"), "hidden", self.hidden),
            Block("transformer.drop", dropout, ("hidden", "batch"), "hidden", self.hidden),
            *(
                Block(
                    f"transformer.h.{i}",
                    partial(Layer, spec=self, index=i),
                    reads=("hidden", "batch"),
                    writes="hidden",
                    shape=self.hidden,
                    cost=layer_cost,
                    is_layer=True,
                )
                for i in range(self.n_layer)
            ),
            Block("transformer.ln_f", norm, ("hidden",), "hidden", self.hidden),
            self.head("transformer.wte", self.initializer_range),
        ]


class Attention(Module):
    """Causal self-attention, or with `cross`, attention to the states that a call gives."""

    def __init__(self, mesh: Mesh, spec: GPT2Spec, index: int, cross: bool = False) -> None:
        super().__init__(mesh)
        heads = Split.even(spec.n_head, mesh.tp.size, "attention heads")
        self.head_dim = spec.width // spec.n_head
        scale = self.head_dim**-0.5 if spec.scale_attn_weights else 1.0
        if spec.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        if cross:
            self.q_attn = _project_in(mesh, spec, [heads * self.head_dim])
        self.c_attn = _project_in(mesh, spec, [heads * self.head_dim] * (2 if cross else 3))
        self.c_attn.reads_source = cross
        kind = DotProductCrossAttention if cross else DotProductAttention
        self.attend = kind(mesh, heads, scale, spec.attn_pdrop)
        self.c_proj = _project_out(mesh, spec, heads * self.head_dim)
        self.resid_dropout = Dropout(mesh, spec.resid_pdrop)

    def forward(self, x: Tensor, batch: Batch, source: Batch | None = None) -> Tensor:
        if source is None:
            y = self.attend(*project_heads(self.c_attn, x, self.head_dim), batch)
        else:
            (q,) = project_heads(self.q_attn, x, self.head_dim)
            project = partial(project_heads, self.c_attn, batch.given["memory"], self.head_dim)
            y = self.attend(q, project, batch, source)
        return self.resid_dropout(self.c_proj(y), batch)


class MLP(Module):
    def __init__(self, mesh: Mesh, spec: GPT2Spec) -> None:
        super().__init__(mesh)
        inner = Split.even(spec.inner, mesh.tp.size, "MLP features")
        self.c_fc = _project_in(mesh, spec, [inner])
        self.act = activation(mesh, spec.activation_function)
        self.c_proj = _project_out(mesh, spec, inner)
        self.dropout = Dropout(mesh, spec.resid_pdrop)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.dropout(self.c_proj(self.act(self.c_fc(x))), batch)


class Layer(Module):
    """A pre-norm layer, with any cross-attention between its self-attention and its MLP."""

    def __init__(self, mesh: Mesh, spec: GPT2Spec, index: int) -> None:
        super().__init__(mesh)
        self.ln_1 = LayerNorm(mesh, spec.width, spec.layer_norm_epsilon)
        self.attn = Attention(mesh, spec, index)
        if spec.add_cross_attention:
            self.ln_cross_attn = LayerNorm(mesh, spec.width, spec.layer_norm_epsilon)
            self.crossattention = Attention(mesh, spec, index, cross=True)
        self.ln_2 = LayerNorm(mesh, spec.width, spec.layer_norm_epsilon)
        self.mlp = MLP(mesh, spec)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.attn(self.ln_1(x), batch)
        if batch.source is not None:
            x = x + self.crossattention(self.ln_cross_attn(x), batch, batch.source)
        return x + self.mlp(self.ln_2(x), batch)


def _project_in(mesh: Mesh, spec: GPT2Spec, parts: list[Split]) -> ColumnParallelLinear:
    std = spec.initializer_range
    return _conv1d(ColumnParallelLinear(mesh, spec.width, parts, gather_output=False, std=std))


def _project_out(mesh: Mesh, spec: GPT2Spec, features: Split) -> RowParallelLinear:
    std = spec.initializer_range / (2 * spec.n_layer) ** 0.5  # two branches for each layer
    return _conv1d(RowParallelLinear(mesh, features, spec.width, input_is_parallel=True, std=std))


def _conv1d(linear: M) -> M:
    """Mark a layer's matrix as stored [in, out], as Hugging Face stores all of GPT-2's."""
    linear.shardings["weight"] = replace(linear.shardings["weight"], transposed=True)
    return linear

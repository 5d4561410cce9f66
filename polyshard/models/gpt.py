"""GPT-2. Activations are [tokens, features]: a batch's real tokens, laid end to end."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pydantic import PositiveFloat, PositiveInt, model_validator

from polyshard.core.attention.layer import DotProductAttention
from polyshard.core.backend import Array, Tensor
from polyshard.core.batch import Batch
from polyshard.core.dropout import Dropout
from polyshard.core.errors import InputError
from polyshard.core.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from polyshard.core.mesh import Mesh
from polyshard.core.module import Module
from polyshard.core.norms import LayerNorm
from polyshard.core.placement import Block
from polyshard.core.settings import Probability
from polyshard.core.sharding import Split
from polyshard.models.spec import Activation, Spec, activation

M = TypeVar("M", bound=Module)

_ALIASES = {  # as transformers accepts them
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class GPT2Spec(Spec):
    model_type = "gpt2"
    prefix = "transformer."
    positions_field = "n_positions"
    fixed = Spec.fixed | {"add_cross_attention": False, "pruned_heads": None}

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
    tie_word_embeddings: bool = True

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        values = super().normalise(values)
        for alias in _ALIASES.keys() & values.keys():
            value = values.pop(alias)
            if values.setdefault(_ALIASES[alias], value) != value:
                raise InputError(
                    f"{alias} and {_ALIASES[alias]} are one setting, and differ; keep one"
                )
        return values

    @model_validator(mode="after")
    def _heads_fit(self) -> GPT2Spec:
        if short := -self.n_embd % self.n_head:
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
        return self.n_inner or 4 * self.n_embd

    def blocks(self) -> list[Block]:
        def embedding(mesh: Mesh) -> Module:
            return VocabParallelEmbedding(
                mesh, self.vocab_size, self.width, std=self.initializer_range
            )

        positions = partial(Positions, spec=self)
        dropout = partial(Dropout, p=self.embd_pdrop)
        norm = partial(LayerNorm, width=self.width, eps=self.layer_norm_epsilon)
        return [
            Block("transformer.wte", embedding, ("input_ids",), "hidden", self.hidden),
            Block("transformer.wpe", positions, ("hidden", "position_ids"), "hidden", self.hidden),
            Block("transformer.drop", dropout, ("hidden", "batch"), "hidden", self.hidden),
            *(
                Block(
                    f"transformer.h.{i}",
                    partial(Layer, spec=self, index=i),
                    reads=("hidden", "batch"),
                    writes="hidden",
                    shape=self.hidden,
                    cost=self.width * (4 * self.width + 2 * self.inner),
                    is_layer=True,
                )
                for i in range(self.n_layer)
            ),
            Block("transformer.ln_f", norm, ("hidden",), "hidden", self.hidden),
            self.head("transformer.wte"),
        ]


class Positions(Module):
    def __init__(self, mesh: Mesh, spec: GPT2Spec) -> None:
        super().__init__(mesh)
        shape = (spec.n_positions, spec.width)
        self.weight = self.declare_copy("weight", shape, std=spec.initializer_range)

    def forward(self, x: Tensor, position_ids: Array) -> Tensor:
        ops = self.ops
        return x + ops.take_rows(self.weight, ops.uncompiled(ops.tensor)(position_ids, x))


class Attention(Module):
    def __init__(self, mesh: Mesh, spec: GPT2Spec, index: int) -> None:
        super().__init__(mesh)
        heads = Split.even(spec.n_head, mesh.tp.size, "attention heads")
        self.head_dim = spec.width // spec.n_head
        scale = self.head_dim**-0.5 if spec.scale_attn_weights else 1.0
        if spec.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        self.c_attn = _project_in(mesh, spec, [heads * self.head_dim] * 3)
        self.attend = DotProductAttention(mesh, heads, scale, spec.attn_pdrop)
        self.c_proj = _project_out(mesh, spec, heads * self.head_dim)
        self.resid_dropout = Dropout(mesh, spec.resid_pdrop)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        shape = [x.shape[0], -1, self.head_dim]
        q, k, v = (t.reshape(shape) for t in self.c_attn.split(self.c_attn(x)))
        return self.resid_dropout(self.c_proj(self.attend(q, k, v, batch)), batch)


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
    def __init__(self, mesh: Mesh, spec: GPT2Spec, index: int) -> None:
        super().__init__(mesh)
        self.ln_1 = LayerNorm(mesh, spec.width, spec.layer_norm_epsilon)
        self.attn = Attention(mesh, spec, index)
        self.ln_2 = LayerNorm(mesh, spec.width, spec.layer_norm_epsilon)
        self.mlp = MLP(mesh, spec)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.attn(self.ln_1(x), batch)
        return x + self.mlp(self.ln_2(x), batch)


def _project_in(mesh: Mesh, spec: GPT2Spec, parts: list[Split]) -> ColumnParallelLinear:
    std = spec.initializer_range
    return _conv1d(ColumnParallelLinear(mesh, spec.width, parts, gather_output=False, std=std))


def _project_out(mesh: Mesh, spec: GPT2Spec, features: Split) -> RowParallelLinear:
    std = spec.initializer_range / (2 * spec.n_layer) ** 0.5  # that many add into the residual
    return _conv1d(RowParallelLinear(mesh, features, spec.width, input_is_parallel=True, std=std))


def _conv1d(linear: M) -> M:
    """Hugging Face stores GPT-2's matrices as [in, out]."""
    linear.shardings["weight"] = replace(linear.shardings["weight"], transposed=True)
    return linear

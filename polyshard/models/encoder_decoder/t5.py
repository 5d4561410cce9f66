"""T5, original and gated (v1.1, Flan)."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any, cast, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from polyshard.core.backend import Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.nn.dropout import Dropout
from polyshard.core.nn.layers import ColumnParallelLinear, RowParallelLinear
from polyshard.core.nn.module import Layers, Module
from polyshard.core.nn.norms import RMSNorm
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.core.pipeline.placement import Block
from polyshard.models.encoder_decoder.attention import CrossAttention, Heads, SelfAttention
from polyshard.models.encoder_decoder.relative_bias import RelativeBias
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec, Half, encoder_family
from polyshard.models.spec import Activation, Spec, activation, gated


@encoder_family
class T5Spec(EncoderDecoderSpec):
    model_type = "t5"
    architecture = "T5ForConditionalGeneration"
    fixed = EncoderDecoderSpec.fixed | {"pruned_heads": None}
    harmless = frozenset({"n_positions", "classifier_dropout"})

    d_kv: PositiveInt | None = 64
    layer_norm_epsilon: PositiveFloat = 1e-6
    relative_attention_num_buckets: Annotated[int, Field(ge=4)] = 32
    relative_attention_max_distance: PositiveInt = 128
    feed_forward_proj: str = "relu"
    dense_act_fn: Activation | None = None  # these two follow feed_forward_proj by default
    is_gated_act: bool | None = None
    scale_decoder_outputs: bool | None = None  # by default, if the head is tied
    initializer_factor: NonNegativeFloat = 1.0

    @classmethod
    def implied(
        cls, config: Mapping[str, Any], tensors: Callable[[], Collection[str]]
    ) -> dict[str, Any]:
        # transformers 5 saves every T5 as tied, and a v1.1 with a head of its own all the same.
        if config.get("scale_decoder_outputs") is False and config.get("tie_word_embeddings"):
            return {"tie_word_embeddings": "lm_head.weight" not in tensors()}
        return {}

    @model_validator(mode="after")
    def _known_layers(self) -> T5Spec:
        if self.feed_forward_proj.removeprefix("gated-") not in get_args(Activation):
            raise InputError(
                f"feed_forward_proj is {self.feed_forward_proj!r}; choose from "
                f"{', '.join(get_args(Activation))}, with or without 'gated-' in front"
            )
        half = self.relative_attention_num_buckets // 2
        if self.relative_attention_max_distance <= half:
            raise InputError(
                f"relative_attention_max_distance is {self.relative_attention_max_distance}; it "
                f"must exceed half of relative_attention_num_buckets, as {half + 1} does"
            )
        return self

    @property
    def gated(self) -> bool:
        named = self.feed_forward_proj.startswith("gated-")
        return named if self.is_gated_act is None else self.is_gated_act

    @property
    def act(self) -> Activation:
        name = "gelu_new" if self.feed_forward_proj == "gated-gelu" else self.feed_forward_proj
        return self.dense_act_fn or cast(Activation, name.removeprefix("gated-"))

    @property
    def scales(self) -> tuple[float, float, float]:
        scaled = self.scale_decoder_outputs
        scaled = self.tie_word_embeddings if scaled is None else scaled
        return self.initializer_factor, 1, self.d_model**-0.5 if scaled else 1

    @property
    def heads(self) -> Heads:
        width, count, dim = self.d_model, self.num_heads, self.head_width
        fans = {"q": width * dim, "k": width, "v": width, "o": count * dim}  # q's is the scale
        stds = {name: self.std(fan) for name, fan in fans.items()}
        return Heads(width, count, dim, 1.0, self.dropout_rate, False, stds)

    def with_untied_head(self) -> Spec:
        untied = super().with_untied_head()
        return untied.model_copy(update={"scale_decoder_outputs": self.scales[2] != 1})

    def huggingface_config(self) -> dict[str, Any]:
        config = super().huggingface_config()
        usual = {"encoder_type": "t5", "hidden_steps": None}
        usual |= {"encoder_mask_type": "padding", "decoder_mask_type": "causal"}
        for key, only in usual.items():
            if (value := config.pop(key)) not in (None, only):
                raise InputError(
                    f"transformers has no T5 whose {key} is {value!r}; use the checkpoint"
                )
        return config | {
            "d_kv": self.head_width,
            "num_decoder_layers": self.decoder_layers,
            "decoder_start_token_id": self.start_token,
            "dense_act_fn": self.act,
            "is_gated_act": self.gated,
            "is_encoder_decoder": True,
            "scale_decoder_outputs": self.scales[2] != 1,
        }

    def std(self, fan_in: int) -> float:
        return self.initializer_factor / float(fan_in**0.5)

    def stack(self, half: Half, embed: Callable[[Half], Block]) -> list[Block]:
        def table(mesh: Mesh) -> Module:
            sizes = self.relative_attention_num_buckets, self.relative_attention_max_distance
            heads, std = self.heads.split(mesh), self.std(self.d_model)
            return RelativeBias(mesh, heads, *sizes, half.name == "encoder", std)

        # It has no shape, so every stage with one of these layers holds a copy of the table.
        bias = f"{half.name}.relative_attention_bias"
        stored = f"{half.name}.block.0.layer.0.SelfAttention.relative_attention_bias"
        layer, cost = partial(Layer, spec=self, half=half), self.layer_cost(half, 2 + self.gated)
        reads = half.stream, half.tokens, bias, *half.context
        return [
            embed(half),
            half.dropout("dropout", self.dropout_rate),
            Block(bias, table, (half.tokens,), bias, stored_as=stored),
            *(
                half.block(f"block.{i}", layer, *reads, cost=cost, is_layer=True)
                for i in range(half.layers)
            ),
            half.block("final_layer_norm", self.norm, half.stream),
            half.dropout("final_dropout", self.dropout_rate),
        ]

    def norm(self, mesh: Mesh) -> Module:
        return RMSNorm(mesh, self.width, self.layer_norm_epsilon, self.initializer_factor)


class MLP(Module):
    def __init__(self, mesh: Mesh, spec: T5Spec) -> None:
        super().__init__(mesh)
        inner = Split.even(spec.d_ff, mesh.tp.size, "MLP features")
        parts = {"wi_0": inner, "wi_1": inner} if spec.gated else {"wi": inner}
        self.wi = ColumnParallelLinear(
            mesh, spec.width, parts, False, gather_output=False, std=spec.std(spec.width)
        )
        self.act = (gated if spec.gated else activation)(mesh, spec.act)
        self.dropout = Dropout(mesh, spec.dropout_rate, inner)
        self.wo = RowParallelLinear(
            mesh, inner, spec.width, False, input_is_parallel=True, std=spec.std(spec.d_ff)
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.wo(self.dropout(self.act(self.wi(x)), batch))


class Residual(Module):
    def __init__(self, mesh: Mesh, spec: T5Spec, name: str, sublayer: Module) -> None:
        super().__init__(mesh)
        self.kind = name
        self.layer_norm = spec.norm(mesh)
        setattr(self, name, sublayer)
        self.dropout = Dropout(mesh, spec.dropout_rate)

    def forward(self, x: Tensor, batch: Batch, *rest: Any) -> Tensor:
        return x + self.dropout(getattr(self, self.kind)(self.layer_norm(x), batch, *rest), batch)


class Layer(Module):
    def __init__(self, mesh: Mesh, spec: T5Spec, half: Half) -> None:
        super().__init__(mesh)
        parts: dict[str, Module] = {"SelfAttention": SelfAttention(mesh, spec.heads, half.causal)}
        if half.context:
            parts["EncDecAttention"] = CrossAttention(mesh, spec.heads)
        parts["DenseReluDense"] = MLP(mesh, spec)
        self.layer = Layers(mesh, len(parts))
        for i, part in enumerate(parts.items()):
            setattr(self.layer, str(i), Residual(mesh, spec, *part))

    def forward(self, x: Tensor, batch: Batch, bias: Tensor, *context: Any) -> Tensor:
        attention, *cross_attention, mlp = self.layer
        x = attention(x, batch, bias)
        if context:
            x = cross_attention[0](x, batch, *context)
        return mlp(x, batch)

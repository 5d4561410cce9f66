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
from polyshard.models.encoder_decoder.residual import Residual
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec, Half, Scales, encoder_family
from polyshard.models.spec import Activation, Spec, activation, gated
from polyshard.models.spelling.files import Spelling

# The fields that transformers' T5 lacks, each with the only value that describes that model.
_OWN_FIELDS = {
    "encoder_type": "t5",
    "hidden_steps": None,
    "encoder_mask_type": "padding",
    "decoder_mask_type": "causal",
}


class T5Spelling(Spelling):
    unquantised = frozenset({"wo"})

    def implied_fields(
        self, config: Mapping[str, Any], tensors: Callable[[], Collection[str]]
    ) -> dict[str, Any]:
        # transformers 5 saves every T5 as tied, even a v1.1 with a head of its own.
        if config.get("scale_decoder_outputs") is False and config.get("tie_word_embeddings"):
            return {"tie_word_embeddings": "lm_head.weight" not in tensors()}
        return {}

    def config(self, spec: T5Spec) -> dict[str, Any]:
        config = super().config(spec)
        for key, only in _OWN_FIELDS.items():
            value = config.pop(key)
            if value not in (None, only):
                raise InputError(
                    f"transformers has no T5 whose {key} is {value!r}; use the checkpoint"
                )
        return config | {
            "d_kv": spec.head_width,
            "num_decoder_layers": spec.decoder_layers,
            "decoder_start_token_id": spec.start_token,
            "dense_act_fn": spec.act,
            "is_gated_act": spec.gated,
            "is_encoder_decoder": True,
            "scale_decoder_outputs": spec.scales.before_head != 1,
        }


@encoder_family
class T5Spec(EncoderDecoderSpec):
    model_type = "t5"
    architecture = "T5ForConditionalGeneration"
    spelling = T5Spelling()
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
    def scales(self) -> Scales:
        is_scaled = self.scale_decoder_outputs
        if is_scaled is None:
            is_scaled = self.tie_word_embeddings
        before_head = self.d_model**-0.5 if is_scaled else 1
        return Scales(std=self.initializer_factor, after_embedding=1, before_head=before_head)

    @property
    def heads(self) -> Heads:
        width = self.d_model
        dim = self.head_width
        # T5 does not scale its scores. The queries' initial weights are smaller instead.
        fan_ins = {"q": width * dim, "k": width, "v": width, "o": self.num_heads * dim}
        return Heads(
            width=width,
            count=self.num_heads,
            dim=dim,
            scale=1.0,
            dropout=self.dropout_rate,
            bias=False,
            stds={name: self.std(fan_in) for name, fan_in in fan_ins.items()},
        )

    def with_untied_head(self) -> Spec:
        untied = super().with_untied_head()
        return untied.model_copy(update={"scale_decoder_outputs": self.scales.before_head != 1})

    def std(self, fan_in: int) -> float:
        """Return the initial deviation of a matrix with so many inputs."""
        return self.initializer_factor / float(fan_in**0.5)

    def stack(self, half: Half, embed: Callable[[Half], Block]) -> list[Block]:
        def table(mesh: Mesh) -> Module:
            return RelativeBias(
                mesh,
                self.heads.split(mesh),
                count=self.relative_attention_num_buckets,
                farthest=self.relative_attention_max_distance,
                two_sided=half.name == "encoder",
                std=self.std(self.d_model),
            )

        # The bias's block has no shape, so every stage with one of these layers holds a copy.
        bias = f"{half.name}.relative_attention_bias"
        stored = f"{half.name}.block.0.layer.0.SelfAttention.relative_attention_bias"
        layer = partial(Layer, spec=self, half=half)
        cost = self.layer_cost(half, mlp_matrices=3 if self.gated else 2)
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
        self.act = gated(mesh, spec.act) if spec.gated else activation(mesh, spec.act)
        self.dropout = Dropout(mesh, spec.dropout_rate, inner)
        self.wo = RowParallelLinear(
            mesh, inner, spec.width, False, input_is_parallel=True, std=spec.std(spec.d_ff)
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.wo(self.dropout(self.act(self.wi(x)), batch))


class Layer(Module):
    """Self-attention, any cross-attention and an MLP, numbered as in transformers' T5Block."""

    def __init__(self, mesh: Mesh, spec: T5Spec, half: Half) -> None:
        super().__init__(mesh)
        parts: dict[str, Module] = {"SelfAttention": SelfAttention(mesh, spec.heads, half.causal)}
        if half.context:
            parts["EncDecAttention"] = CrossAttention(mesh, spec.heads)
        parts["DenseReluDense"] = MLP(mesh, spec)
        self.layer = Layers(mesh, len(parts))
        for i, (name, sublayer) in enumerate(parts.items()):
            residual = Residual(
                mesh,
                spec.norm(mesh),
                sublayer,
                spec.dropout_rate,
                norm_name="layer_norm",
                sublayer_name=name,
            )
            setattr(self.layer, str(i), residual)

    def forward(self, x: Tensor, batch: Batch, bias: Tensor, *context: Any) -> Tensor:
        attention, *cross_attention, mlp = self.layer
        x = attention(x, batch, bias)
        if context:
            x = cross_attention[0](x, batch, *context)
        return mlp(x, batch)

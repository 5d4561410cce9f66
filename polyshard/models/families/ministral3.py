"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.core.errors import InputError
from polyshard.core.nn.module import Module
from polyshard.core.nn.positions import LogarithmicGain
from polyshard.core.nn.rope import rotate
from polyshard.core.parallel.mesh import Mesh
from polyshard.models.decoder import Attention, DecoderSpec
from polyshard.models.rope_scaling import RopeScaling
from polyshard.models.spelling.decoder import DecoderSpelling

_BETA = "llama_4_scaling_beta"


class GrowingRotary(Module):
    """A layer that gives the keys' cosines and sines, and then the queries', which have the gain.

    RoPE is linear, so a gain in its tables saves every layer a pass over its queries.
    """

    def __init__(self, mesh: Mesh, rotary: Module, gain: LogarithmicGain) -> None:
        super().__init__(mesh)
        self.rotary, self.gain = rotary, gain

    def forward(self, hidden: Tensor, position_ids: Array, batch: Batch) -> tuple[Tensor, ...]:
        ops = self.ops
        wide = ops.widen(ops.zeros([1], hidden))  # so that the products are rounded once
        cos, sin = self.rotary(wide, position_ids, batch)
        gain = self.gain(wide, position_ids).reshape([cos.shape[0], 1, 1])
        return tuple(ops.cast(table, hidden) for table in (cos, sin, cos * gain, sin * gain))


class Ministral3Attention(Attention):
    def normed_and_rotated(self, q: Tensor, k: Tensor, rotation: Any) -> tuple[Tensor, Tensor]:
        return rotate(self.ops, q, rotation[2:]), rotate(self.ops, k, rotation[:2])


class Ministral3Spelling(DecoderSpelling):
    def implied_fields(self, config: Mapping[str, Any], tensors: object) -> dict[str, Any]:
        """Refuse RoPE's settings if they are only in part, since transformers then has others."""
        table = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if isinstance(table, Mapping) and (table or "rope_theta" in config):
            if table.get(_BETA) is None:
                raise InputError(f"rope_parameters has no {_BETA}; add it, as 0 if there is none")
            if table.get("rope_theta", config.get("rope_theta")) is None:
                raise InputError("rope_parameters has no rope_theta; add it")
        return {}

    def config(self, spec: Ministral3Spec) -> dict[str, Any]:
        config = super().config(spec)
        config["rope_scaling"] |= {_BETA: config.pop(_BETA)}
        return config


class Ministral3Spec(DecoderSpec):
    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"
    spelling = Ministral3Spelling()
    token_ids = DecoderSpec.token_ids | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 11}

    vocab_size: PositiveInt = 131072
    intermediate_size: PositiveInt = 14336
    num_hidden_layers: PositiveInt = 34
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262144
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    rope_scaling: RopeScaling = RopeScaling(
        rope_type="yarn",
        factor=16.0,
        original_max_position_embeddings=16384,
        beta_fast=32.0,
        beta_slow=1.0,
        mscale=1.0,
        mscale_all_dim=1.0,
    )
    llama_4_scaling_beta: NonNegativeFloat = 0.1  # files have it among RoPE's settings
    sliding_window: PositiveInt | None = None

    def make_rotary(self, mesh: Mesh, theta: float, scaling: RopeScaling | None) -> Module:
        period = self.rope_scaling.original_max_position_embeddings
        gain = LogarithmicGain(mesh, self.llama_4_scaling_beta, period)
        return GrowingRotary(mesh, super().make_rotary(mesh, theta, scaling), gain)

    def make_attention(self, mesh: Mesh, index: int) -> Module:
        return Ministral3Attention(mesh, self, index)

    def window_of(self, index: int) -> int | None:
        return self.sliding_window

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Take the gain's beta out of RoPE's table."""
        values = super().normalise(values)
        table = values.get("rope_scaling")
        if isinstance(table, dict):  # which is a copy by now
            table.pop("max_position_embeddings", None)  # transformers writes it, and never reads it
            beta = table.pop(_BETA, None)
            if beta is not None and values.setdefault(_BETA, beta) != beta:
                raise InputError(f"{_BETA} is both {values[_BETA]} and {beta}; keep one")
        return values

    @model_validator(mode="after")
    def _has_yarn(self) -> Ministral3Spec:
        if self.rope_scaling.rope_type != "yarn":
            raise InputError(
                f"rope_type is {self.rope_scaling.rope_type!r}; a ministral3 takes 'yarn', which "
                "stretches nothing if its factor is 1"
            )
        return self

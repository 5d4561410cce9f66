"""Phi-3 and Phi-4: matrices that are fused on disk, partial RoPE, and dropout on each branch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from polyshard.core.errors import InputError
from polyshard.core.nn.module import Module
from polyshard.core.parallel.mesh import Mesh
from polyshard.models.decoder import DecoderLayer
from polyshard.models.partial_rope import PartialRopeSpec
from polyshard.models.spelling.decoder import DecoderSpelling
from polyshard.settings import Probability


class Phi3Spelling(DecoderSpelling):
    def config(self, spec: Phi3Spec) -> dict[str, Any]:
        scaling = spec.rope_scaling
        if scaling is None or not scaling.switch:
            return super().config(spec)
        if spec.head_width != spec.hidden_size // spec.num_attention_heads:
            raise InputError("transformers takes no head_dim beside longrope; use the checkpoint")
        config = super().config(spec)
        if scaling.factor == spec.positions / scaling.switch and not scaling.attention_factor:
            # transformers 4 takes a table of exactly these three keys, and works out the rest.
            factors = {"short_factor": scaling.short_factor, "long_factor": scaling.long_factor}
            config["rope_scaling"] = {"type": "longrope", **factors}
        return config


class Phi3Spec(PartialRopeSpec):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    spelling = Phi3Spelling()
    stores_fused = frozenset({"qkv_proj", "gate_up_proj"})
    # Published configs have these, and transformers reads none of them.
    harmless = PartialRopeSpec.harmless | {
        "embd_pdrop",
        "attention_bias",
        "mlp_bias",
        "lm_head_bias",
    }
    token_ids = PartialRopeSpec.token_ids | {
        "bos_token_id": 1,
        "eos_token_id": 32000,
        "pad_token_id": 32000,
    }

    vocab_size: PositiveInt = 32064
    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 8192
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    resid_pdrop: Probability = 0.0
    sliding_window: PositiveInt | None = None

    def make_layer(self, mesh: Mesh, index: int) -> Module:
        return DecoderLayer(mesh, self, index, dropout=self.resid_pdrop)

    def window_of(self, index: int) -> int | None:
        return self.sliding_window

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Read "su" and "yarn" as longrope, whose older names they are in this family."""
        values = super().normalise(values)
        scaling = values.get("rope_scaling")
        if isinstance(scaling, Mapping):
            kind = scaling.get("rope_type", scaling.get("type", "default"))
            if kind not in ("default", "longrope", "su", "yarn"):
                raise InputError(f"rope_type is {kind!r}; a phi3 takes 'default' or 'longrope'")
            kind = kind if kind == "default" else "longrope"
            values["rope_scaling"] = {**scaling, "type": kind, "rope_type": kind}
        return values

"""Gemma 3's text model: QK norms in place of the cap on scores, and a RoPE for each layer type."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from polyshard.core.errors import InputError
from polyshard.core.nn.module import Module
from polyshard.core.nn.norms import ZeroCenteredRMSNorm
from polyshard.core.parallel.mesh import Mesh
from polyshard.core.parallel.sharding import Split
from polyshard.models.families.gemma2 import GemmaSpec
from polyshard.models.rope_scaling import RopeScaling
from polyshard.models.spelling.decoder import DecoderSpelling
from polyshard.models.spelling.rope import unfold_rope_parameters

_LOCAL = "rope_local_base_freq", "rope_local_scaling"


class TwoRopesSpelling(DecoderSpelling):
    """The spelling of a `TwoRopesSpec`, whose `rope_parameters` has a table for each layer type."""

    def rope_parameters(self, spec: TwoRopesSpec) -> dict[str, Any]:
        fields = spec.model_dump()
        keys = {"full_attention": ("rope_theta", "rope_scaling"), "sliding_attention": _LOCAL}
        return {
            kind: {"rope_type": "default", "rope_theta": fields[theta]} | (fields[scaling] or {})
            for kind, (theta, scaling) in keys.items()
        }


class TwoRopesSpec(GemmaSpec):
    """A Gemma with one RoPE for its full layers, and another for those with a window."""

    rope_theta: PositiveFloat = 1e6  # like rope_scaling, of the full layers only
    rope_local_base_freq: PositiveFloat = 1e4
    rope_local_scaling: RopeScaling | None = None

    def rope_of(self, index: int) -> tuple[float, RopeScaling | None] | None:
        local = self.rope_local_base_freq, self.rope_local_scaling
        return local if self.window_of(index) else super().rope_of(index)

    @classmethod
    def normalise(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Unfold transformers 5's `rope_parameters`, which has a table for each layer type."""
        types = values.get("rope_parameters") or {}
        if not (isinstance(types, dict) and {"full_attention", "sliding_attention"} >= {*types}):
            raise InputError("rope_parameters must hold full_attention and sliding_attention")
        tables = [x for x in (values.get("rope_scaling"), *types.values()) if isinstance(x, dict)]
        if any(not table.get("truncate", True) for table in tables):
            raise InputError(f"transformers ignores truncate in a {cls.model_type}; leave it out")
        values = {**values, "rope_parameters": types.get("sliding_attention")}
        values = unfold_rope_parameters(values, *_LOCAL)
        return super().normalise(values | {"rope_parameters": types.get("full_attention")})


class Gemma3Spelling(TwoRopesSpelling):
    def implied_fields(self, config: Mapping[str, Any], tensors: object) -> dict[str, Any]:
        older = config.get("rope_scaling")
        if isinstance(older, dict) and "type" in older and "rope_type" not in older:
            raise InputError("transformers ignores this rope_scaling's type; rename it rope_type")
        return {}

    def architecture(self, spec: Gemma3TextSpec) -> str:
        # The classifier with the shorter name is the one that also sees images.
        return super().architecture(spec).replace("Gemma3ForSequence", "Gemma3TextForSequence")

    def config(self, spec: Gemma3TextSpec) -> dict[str, Any]:
        config = super().config(spec)
        del config["rope_local_scaling"]  # transformers 4 has no such setting
        if spec.rope_local_scaling not in (None, RopeScaling()):
            config["rope_parameters"] = self.rope_parameters(spec)
        return config


class Gemma3TextSpec(TwoRopesSpec):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    spelling = Gemma3Spelling()
    harmless = GemmaSpec.harmless | {"_sliding_window_pattern"}

    vocab_size: PositiveInt = 262208
    max_position_embeddings: PositiveInt = 131072
    sliding_window_pattern: PositiveInt = 6

    def make_qk_norm(self, mesh: Mesh, heads: Split) -> Module:
        return ZeroCenteredRMSNorm(mesh, self.head_width, self.rms_norm_eps, inside=True)

    def slides(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

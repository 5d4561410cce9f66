"""The config.json of LLaMA's descendants, as both transformers 4 and 5 read it."""

from __future__ import annotations

from typing import Any

from polyshard.console import warn_once
from polyshard.models.rope_scaling import ORIGINAL, RopeScaling
from polyshard.models.spelling.files import Spelling


class DecoderSpelling(Spelling):
    """The spelling of a `DecoderSpec`, which adds derived sizes and RoPE's two forms."""

    def config(self, spec: Any) -> dict[str, Any]:
        if spec.needs_whole_heads and spec.hidden_size % spec.num_attention_heads:
            warn_once(
                f"transformers will not load this {spec.model_type}, since its num_attention_heads "
                "does not divide its hidden_size"
            )
        config = super().config(spec)
        config |= {"head_dim": spec.head_width, "num_key_value_heads": spec.kv_heads}
        if config.get("layer_types") is None:
            config.pop("layer_types", None)  # even a null makes transformers read a ministral

        scaling = spec.rope_scaling
        if not isinstance(scaling, RopeScaling):
            return config
        if scaling.rope_type == "default":
            config["rope_scaling"] = None  # some families of transformers 4 refuse such a table
        elif scaling.switch and ORIGINAL not in config:
            # transformers 4 looks for that length only here, and then disregards the factor.
            config[ORIGINAL] = scaling.switch
            if scaling.factor != spec.positions / scaling.switch:
                config["rope_scaling"] |= {"attention_factor": scaling.gain}
        return config

    def rope_parameters(self, spec: Any) -> dict[str, Any]:
        """Return RoPE's settings as the one table in which transformers 5 joins them."""
        config = spec.huggingface_config()
        scaling = config["rope_scaling"] or {}
        table = {"rope_type": scaling.get("type", "default"), "rope_theta": spec.rope_theta}
        if "partial_rotary_factor" in config:
            table["partial_rotary_factor"] = config["partial_rotary_factor"]
        return table | scaling

    def layer_types(self, spec: Any) -> list[str]:
        """Return transformers' name for the kind of attention in each layer."""
        windows = map(spec.window_of, range(spec.num_hidden_layers))
        return ["sliding_attention" if window else "full_attention" for window in windows]

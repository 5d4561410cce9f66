"""Nemotron-H's config.json, which has two forms of its layers' kinds and two of infinity."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from polyshard.core.errors import InputError
from polyshard.models.spelling.decoder import DecoderSpelling

_PATTERN, _KINDS, _LIMIT = "hybrid_override_pattern", "layers_block_type", "time_step_limit"
_KIND_OF_LETTER = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_OLDER_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}

# Keys that choose kernels or their precision, describe `mtp`, or are read by no implementation.
HARMLESS = frozenset(
    """
    auto_map use_mamba_kernels chunk_size mamba_chunk_size mamba_ssm_cache_dtype residual_in_fp32
    num_logits_to_keep moe_shared_expert_overlap num_nextn_predict_layers mtp_layers_block_type
    mtp_hybrid_override_pattern expand mamba_expand mamba_proj_bias n_shared_experts hidden_dropout
    time_step_rank mamba_num_groups mamba_state_dim norm_eps rms_norm_eps rope_theta rope_scaling
    """.split()  # noqa: SIM905
)


class NemotronHSpelling(DecoderSpelling):
    published_body = "backbone."
    has_classifier = False
    refused_by_peft = frozenset({"out_proj"})  # Mamba's fused kernel would skip the factors

    def skips_tensor(self, name: str, fields: Mapping[str, Any]) -> bool:
        return name.startswith("mtp.")  # the layers that predict a second token

    def config(self, spec: Any) -> dict[str, Any]:
        """Return a config with the pattern, since NVIDIA's own code cannot read the list."""
        config = super().config(spec)
        letters = {kind: letter for letter, kind in _KIND_OF_LETTER.items()}
        config[_PATTERN] = "".join(letters[kind] for kind in config.pop(_KINDS))
        config[_LIMIT] = [math.inf if x is None else x for x in config[_LIMIT]]
        return config


def respelled(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with a list of today's kinds and its length, and with None for infinity."""
    values = dict(values)
    if isinstance(limit := values.get(_LIMIT), list | tuple):
        values[_LIMIT] = [None if x in (math.inf, {"__float__": "Infinity"}) else x for x in limit]
    kinds, pattern = values.pop(_KINDS, None), values.pop(_PATTERN, None)
    if isinstance(kinds, list):
        kinds = [_OLDER_KINDS.get(str(kind), kind) for kind in kinds]
    if pattern is not None:
        if not isinstance(pattern, str) or not set(pattern) <= _KIND_OF_LETTER.keys():
            raise InputError(
                f"{_PATTERN} is {pattern!r}; give a letter for each layer: M for Mamba, * for "
                "attention, - for an MLP or E for experts"
            )
        spelled = [_KIND_OF_LETTER[letter] for letter in pattern]
        if kinds not in (None, spelled):
            raise InputError(f"{_PATTERN} and {_KINDS} are one setting, and differ; keep one")
        kinds = spelled
    if kinds is None:
        return values
    count = {"num_hidden_layers": len(kinds)} if isinstance(kinds, list) else {}
    return count | values | {_KINDS: kinds}

"""How config.json and the tensor files spell Gemma 4."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from polyshard.core.errors import InputError
from polyshard.models.families.gemma3 import TwoRopesSpelling
from polyshard.models.families.gemma4.settings import Gemma4Settings
from polyshard.models.spelling.keys import with_defaults

_KEY_TENSOR = re.compile(r"(?:model\.)?layers\.(\d+)\.self_attn\.(?:[kv]_proj|[kv]_norm)\.\w+")
# The fields of RoPE, which transformers reads only as parts of `rope_parameters`.
_ROPE = "rope_theta", "rope_scaling", "rope_local_base_freq", "rope_local_scaling"
_SIZES = "head_dim", "num_key_value_heads"


class Gemma4Spelling(TwoRopesSpelling):
    has_classifier = False

    def implied_fields(self, config: Mapping[str, Any], tensors: object) -> dict[str, Any]:
        ignored = next(filter(config.get, _ROPE), None)
        if ignored and not config.get("rope_parameters"):
            raise InputError(f"transformers ignores this {ignored}; put it in rope_parameters")
        rows, tokens = (config.get(x, 262144) for x in ("vocab_size_per_layer_input", "vocab_size"))
        are_sizes = isinstance(rows, int) and isinstance(tokens, int)  # or else parsing refuses
        if are_sizes and rows < tokens and config.get("hidden_size_per_layer_input") != 0:
            raise InputError(
                f"vocab_size_per_layer_input is {rows}, so the last of the {tokens} tokens have no "
                f"per-layer input; call resize_token_embeddings({tokens}) in transformers, and save"
            )
        return {}

    def skips_tensor(self, name: str, fields: Mapping[str, Any]) -> bool:
        """Skip the key and value weights that files have for layers which take another's keys."""
        found = _KEY_TENSOR.fullmatch(name)
        layers, shared = fields["num_hidden_layers"], fields["num_kv_shared_layers"]
        are_counts = isinstance(layers, int) and isinstance(shared, int)
        return bool(found and are_counts and layers - shared <= int(found[1]) < layers)

    def config(self, spec: Gemma4Settings) -> dict[str, Any]:
        config = {key: value for key, value in super().config(spec).items() if key not in _ROPE}
        if spec.hidden_size_per_layer_input:
            config["vocab_size_per_layer_input"] = spec.per_layer_vocab_size
        config["layer_types"] = self.layer_types(spec)
        return config | {"rope_parameters": self.rope_parameters(spec)}


def unfold_per_layer_config(
    kind: type[Gemma4Settings], values: Mapping[str, Any]
) -> dict[str, Any]:
    """Turn `per_layer_config`, which has sizes by a layer's number, into the full layers' sizes."""
    values = dict(values)
    if "per_layer_config" not in values:
        return values
    tables = values.pop("per_layer_config") or {}
    if not isinstance(tables, Mapping) or not all(isinstance(x, Mapping) for x in tables.values()):
        raise InputError("per_layer_config must have a table of sizes for each layer that it lists")
    known = with_defaults(kind, values)
    layers = ("num_hidden_layers", "layer_types")
    bare = kind.parse({key: known[key] for key in layers}, "model")
    usual, last = {key: known[key] for key in _SIZES}, bare.num_hidden_layers - 1
    given = {str(key).lstrip("0") or "0": usual | dict(table) for key, table in tables.items()}
    full = given.get(str(last), usual)
    expected = {str(i): usual if bare.window_of(i) else full for i in range(last + 1)}
    if full.keys() != usual.keys() or dict.fromkeys(expected, usual) | given != expected:
        raise InputError(
            "per_layer_config is supported only where it gives all full layers one head_dim and "
            "one num_key_value_heads, and changes nothing else; correct it"
        )
    heads = None if full[_SIZES[1]] == usual[_SIZES[1]] else full[_SIZES[1]]
    if heads and not known["attention_k_eq_v"]:
        raise InputError(
            "per_layer_config gives the full layers another num_key_value_heads, which is "
            "supported only with attention_k_eq_v; take that size out of it"
        )
    return values | {"global_head_dim": full["head_dim"], "num_global_key_value_heads": heads}

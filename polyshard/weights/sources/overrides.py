"""Applying the fields that a user gives to those of a stored model."""

from collections.abc import Mapping
from typing import Any

from polyshard.models import Spec
from polyshard.models.families.qwen3_5 import Qwen3_5TextSpec
from polyshard.models.sliding import SlidingSpec

# Each list with an entry for every layer, and the fields that decide its entries if it is absent.
_RULES = {
    "no_rope_layers": {"no_rope_layer_interval"},
    "layer_types": {
        "use_sliding_window",
        "max_window_layers",
        "sliding_window_pattern",
        "full_attention_interval",
        "no_rope_layer_interval",
        "no_rope_layers",
    },
}


def overridden(kind: type[Spec], stored: Mapping[str, Any], given: Mapping[str, Any]) -> Spec:
    """Return the spec with the `stored` fields, and the `given` ones in their place.

    A rule that the user changes replaces the stored list, which would otherwise win over it.
    """
    fields = dict(stored)
    if issubclass(kind, SlidingSpec | Qwen3_5TextSpec):
        changed = {key for key, value in given.items() if stored.get(key) != value}
        for listed, rules in _RULES.items():
            if changed & rules:
                fields.pop(listed, None)
    return kind.parse(fields | kind.normalise(given), "model")

"""The keywords that transformers' loops pass to a model, and that change nothing here."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from polyshard.core.errors import InputError, suggest

_NO_CACHE = "a call keeps no cache, so leave it out and decode with polyshard.generate"
# Each keyword's harmless values beside None, and what to do about any other.
_NEUTRAL: dict[str, tuple[tuple[bool, ...], str]] = {
    "use_cache": ((False, True), "give False"),
    "return_dict": ((True,), "leave it out, and read the result's attributes"),
    "output_attentions": ((False,), "fused attention never holds its weights, so leave it out"),
    "output_router_logits": ((False,), "leave it out, and give balance_loss for a balancing loss"),
    "output_hidden_states": ((False,), "only a call of the model itself returns them"),
    "past_key_values": ((), _NO_CACHE),
    "cache_position": ((), _NO_CACHE),
    "token_type_ids": ((), "this model has no token types, so leave it out"),
    "head_mask": ((), "leave it out"),
}


def without_neutral(named: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return the `known` arguments. Refuse any other, unless its value changes nothing."""
    for name, value in named.items():
        if name in known:
            continue
        if name not in _NEUTRAL:
            raise InputError(f"this model takes no {name}; {suggest(name, known)}")
        harmless, fix = _NEUTRAL[name]
        if not any(value is each for each in (None, *harmless)):
            raise InputError(f"{name} is given a value that is not supported; {fix}")
    return {name: value for name, value in named.items() if name in known}

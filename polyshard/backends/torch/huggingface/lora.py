"""PEFT's LoRA layers in a model that is being sharded. PEFT itself is never imported.

The factor on the divided side of a layer takes the layer's own rule, and the other stays whole.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from polyshard.core.errors import InputError


def is_from_peft(module: Any) -> bool:
    return type(module).__module__.startswith("peft.")


def is_lora(module: Any) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def without_peft_model(model: Any) -> Any:
    """Return the transformers model inside a PeftModel, or `model` itself if it is not wrapped."""
    return model.get_base_model() if is_from_peft(model) else model


def divided_layers(parent: Any, name: str, kind: str) -> Iterator[tuple[Any, str]]:
    """Yield the owner and name of each attribute that a rule for `parent.name` applies to."""
    layer = getattr(parent, name)
    if not is_from_peft(layer):
        yield parent, name
        return
    if not is_lora(layer) or layer.lora_variant:
        raise InputError(
            "of PEFT's methods only plain LoRA on a linear layer can be sharded; leave this layer "
            "out of the adapter, or use polyshard.load and polyshard.add_lora"
        )
    yield layer, "base_layer"
    factors = layer.lora_A if kind == "row" else layer.lora_B
    yield from ((factors, adapter) for adapter in factors)

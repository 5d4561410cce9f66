"""The parameters of a transformers or PEFT model, under our names and in our layouts."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch

from polyshard.core.backend import Array, Tensor
from polyshard.weights.sources.text_names import IN_MEMORY


@dataclass(frozen=True)
class Weight:
    """One parameter of the model, with the name that the same tensor has in Polyshard."""

    name: str
    parameter: Tensor
    # PEFT keeps all experts' LoRA factors in one matrix, and we keep a stack of this many.
    joined_experts: int = 1
    is_interleaved: bool = False  # whether it is of experts whose gate and up features alternate

    def view(self, x: Tensor) -> Tensor:
        """View the parameter, or a tensor of its shape such as its gradient, in our layout."""
        if self.joined_experts == 1:
            return x
        if ".lora_A." in self.name:
            return x.view(self.joined_experts, -1, x.shape[1])
        return x.view(len(x), -1, self.joined_experts).permute(2, 0, 1)

    def values(self) -> Array:
        """Return a copy of the parameter, in our layout."""
        values: Array = self.view(self.parameter.detach()).numpy().copy()
        return values

    def fill(self, values: Array) -> None:
        """Overwrite the parameter with values in our layout."""
        self.view(self.parameter.detach()).copy_(torch.tensor(values))


def weights_of(model: Any) -> dict[str, Weight]:
    """Return the model's parameters by our names for them."""
    weights = {}
    is_interleaved = not all(getattr(x, "is_concatenated", True) for x in model.modules())
    for name, parameter in model.named_parameters():
        joined_experts = 1
        if ".lora_" in name:
            wrapper = model.get_submodule(name.partition(".lora_")[0])
            joined_experts = getattr(wrapper, "num_experts", 1)
            if joined_experts > 1:  # PEFT nests a wrapper for each stack, and names none of them
                stack = f"experts.{wrapper.parameter_name}"
                name = re.sub(r"experts(\.base_layer)*", stack, name)
        name = our_name(name)
        weights[name] = Weight(name, parameter, joined_experts, is_interleaved)
    return weights


def our_name(name: str) -> str:
    """Translate the name of a transformers or PEFT model's tensor into ours."""
    name = name.removeprefix("base_model.model.")
    name = IN_MEMORY.ours(name) or name
    name = re.sub(r"\.(default|base_layer|modules_to_save)\b", "", name)
    name = re.sub(r"lora_embedding_([AB])$", r"lora_\1.weight", name)
    # `loading._LowRank` is a parametrization of a module's `weight`, or of a stack of experts.
    name = re.sub(r"\.parametrizations\.weight\.0\.(lora_[AB])$", r".\1.weight", name)
    name = re.sub(r"\.parametrizations\.(\w+)\.0\.(lora_[AB])$", r".\1.\2.weight", name)
    name = re.sub(r"\.parametrizations\.(\w+)\.original$", r".\1", name)
    name = re.sub(r"(\.experts\.\w+_proj)_bias$", r"\1.bias", name)
    return re.sub(r"\.experts\.\w+_proj$", r"\g<0>.weight", name)

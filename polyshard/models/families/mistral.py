"""Mistral: LLaMA with a sliding window, in every layer unless `layer_types` says otherwise."""

from pydantic import PositiveInt

from polyshard.models.sliding import SlidingSpec


class MistralSpec(SlidingSpec):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    token_ids = SlidingSpec.token_ids | {"bos_token_id": 1, "eos_token_id": 2}

    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072


class MinistralSpec(MistralSpec):
    """The type under which transformers saves a Mistral that has `layer_types`."""

    model_type = "ministral"
    architecture = "MinistralForCausalLM"

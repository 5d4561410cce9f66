"""LLaMA: the shared decoder, with optional biases."""

from polyshard.models.decoder import DecoderSpec


class LlamaSpec(DecoderSpec):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    needs_whole_heads = True
    harmless = DecoderSpec.harmless | {"is_llama_config"}

    attention_bias: bool = False
    mlp_bias: bool = False

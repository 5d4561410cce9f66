"""bitsandbytes as the oracle of QLoRA. It is imported inside the functions, as PyTorch is."""

import inspect
import json

from tests import oracle

NF4 = {"quantize": "nf4"}


def quantised(matrix):
    """Return bitsandbytes' bytes and scales for an array, and the values that they stand for."""
    import bitsandbytes.functional as bnb
    import torch

    _never_compile()
    codes, state = bnb.quantize_4bit(torch.tensor(matrix), blocksize=64, quant_type="nf4")
    return codes.numpy().ravel(), state.absmax.numpy(), bnb.dequantize_4bit(codes, state).numpy()


def load(base, auto=None, **settings):
    """Load a model as transformers does with `load_in_4bit`, and round its experts too.

    `auto` names transformers' class, for any but a language model.
    """
    import torch
    import transformers

    from polyshard.tools.parity.oracle.four_bits import round_to_nf4

    _never_compile()
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32} | settings
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    keywords = {"dtype": "float32", "quantization_config": config, "device_map": "cpu"}
    if auto:
        keywords["attn_implementation"] = "eager"
    model = (getattr(transformers, auto).from_pretrained if auto else oracle.load)(base, **keywords)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # with which eval mode computes in bf16
    # transformers leaves the experts' stacks as they are.
    stacks = [name for name, x in model.named_parameters() if x.ndim == 3 and ".experts." in name]
    if stacks:
        model.set_experts_implementation("eager")
        round_to_nf4(model, stacks)
    return model


def every_matrix(name):
    """Return the fields of PEFT's config that adapt all that it can of one of `oracle.MODELS`."""
    fields = {"target_modules": "all-linear", "fan_in_fan_out": name.startswith("gpt2")}
    if name == "nemotron_h":
        fields["exclude_modules"] = ["out_proj"]
    if name in oracle.MIXTURES:
        up = "up_proj" if name == "nemotron_h" else "gate_up_proj"
        fields["target_parameters"] = [f"experts.{up}", "experts.down_proj"]
    return fields


def layers_of(model):
    """Return the paths of a transformers model's 4-bit layers."""
    return {path for path, x in model.named_modules() if type(x).__name__ == "Linear4bit"}


def _never_compile():
    """bitsandbytes would compile its plain PyTorch form for seconds, at each new odd shape."""
    from bitsandbytes.backends.default import ops

    ops._dequantize_4bit_compute = inspect.unwrap(ops._dequantize_4bit_compute)


def with_adapter(folder, **settings):
    """Load a PEFT folder, to train, on its base in 4 bits."""
    import peft

    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    model = load(folder / base, **settings)
    return peft.PeftModel.from_pretrained(model, folder, is_trainable=True).eval()

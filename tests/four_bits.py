"""bitsandbytes as the oracle of QLoRA. It is imported inside the functions, as PyTorch is."""

import json

from tests import oracle

NF4 = {"quantize": "nf4"}


def quantised(matrix):
    """Return bitsandbytes' bytes and scales for an array, and the values that they stand for."""
    import bitsandbytes.functional as bnb
    import torch

    codes, state = bnb.quantize_4bit(torch.tensor(matrix), blocksize=64, quant_type="nf4")
    return codes.numpy().ravel(), state.absmax.numpy(), bnb.dequantize_4bit(codes, state).numpy()


def load(base, **settings):
    """Load a model as transformers does with `load_in_4bit`, and round its experts too."""
    import torch
    import transformers

    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32} | settings
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = oracle.load(base, "float32", quantization_config=config, device_map="cpu")
    for path, module in model.named_modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # with which eval mode computes in bf16
        if path.endswith(".experts"):
            _round_experts(module)
    return model


def _round_experts(experts):
    """Quantise each expert's matrices, which transformers leaves as they are in their stacks."""
    is_transposed = getattr(experts, "is_transposed", False)
    for name, stack in experts.named_parameters():
        for expert in stack.data if stack.ndim == 3 else ():
            parts = 2 if name == "gate_up_proj" and not is_transposed else 1
            for matrix in (expert.T if is_transposed else expert).chunk(parts):
                matrix.copy_(matrix.new_tensor(quantised(matrix.contiguous().numpy())[2]))


def with_adapter(folder):
    """Load a PEFT folder, to train, on its base in 4 bits."""
    import peft

    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    return peft.PeftModel.from_pretrained(load(folder / base), folder, is_trainable=True).eval()

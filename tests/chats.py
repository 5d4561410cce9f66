"""Small chat tokenizers, and conversations to give them."""

import json
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START, END, OPEN, CLOSE = 256, 257, 258, 259
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>{% endif %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "stock",
            "description": "Counts a part.",
            "parameters": {"type": "object", "properties": {"part": {"type": "string"}}},
        },
    }
]
CALL = {"type": "function", "function": {"name": "stock", "arguments": {"part": "bolt"}}}


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_tokenizer(folder="tokenizer", template=TEMPLATE, **config):
    """A token for each byte, then <s>, which opens every text, </s>, <|open|> and <|close|>."""
    from tokenizers import Tokenizer, processors

    from polyshard.tokenization.tokenizer import Bytes

    made = Tokenizer.from_str(Bytes().files["tokenizer.json"].decode())
    made.add_special_tokens(["<s>", "</s>", "<|open|>", "<|close|>"])
    made.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    Path(folder).mkdir(exist_ok=True)
    made.save(f"{folder}/tokenizer.json")
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    config = usual | {"chat_template": template} | config
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def write_model(folder="base", **fields):
    """A LLaMA with no tokenizer."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 32, "eos_token_id": END}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "bos_token_id": None}
    config = transformers.LlamaConfig(**sizes | fields)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def write_tiny_smol(folder):
    """A LLaMA that learns the sample chats in seconds, with SmolLM2's tokenizer and template."""
    import torch
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(SMOL, **sizes, **heads)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder

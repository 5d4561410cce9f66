"""A small GRPO run whose rewards a test chooses."""

from pathlib import Path

from tests import chats

PROMPTS = ["say one:", "a longer prompt:", "q", "and so on:"]
ROWS = [{"prompt": text, "wanted": 40 * i} for i, text in enumerate(PROMPTS)]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
TRAIN = {"objective": "grpo", "num_generations": 3, "max_completion_length": 5, "steps": 3}
TRAIN |= {"batch_size": 4, "lr_schedule": "constant", "lr": 3e-3, "eps": 1e-4}


def write_task(folder, rows=ROWS):
    """Write a model and prompts, and return the sections of a config for them."""
    chats.write_model(model := Path(folder, "model"), **SIZES, initializer_range=0.3)
    chats.write_tokenizer(model, pad_token="</s>")
    path = chats.write_rows(Path(folder, "prompts.jsonl"), rows)
    return {"model": {"from": str(model)}, "data": {"path": path}}


def near(completion_ids, wanted, **others):
    return [-abs(ids[0] - x) / 100 for ids, x in zip(completion_ids, wanted, strict=True)]

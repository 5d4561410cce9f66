"""A small model whose weights are built so that it calls tools, with those tools and a run."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from tests import chats
from tests.helpers import shards

needs_parser = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.20"), reason="it cannot read calls of tools"
)

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for x in tools %}{{ x.function.name }} {% endfor %}"
    "<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for x in m.tool_calls or [] %}<tool_call>{{ x.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALLS = [  # each is one token
    '{"name": "add", "arguments": {"a": 2, "b": 3}}',
    '{"name": "add", "arguments": {"a": 4, "b": 40}}',
    '{"name": "add", "arguments": {"a": 1}}',
    '{"name": "add", "arguments": {"a": 1, "b": "x"}}',
    '{"name": "subtract", "arguments": {}}',
    '{"name": "add", "arguments": ',
]
OPEN, CLOSE, END = "<tool_call>", "</tool_call>", "<|im_end|>"
# The tokens that are likely after each token. After any other, a turn ends.
FOLLOWING = {
    "\n": [OPEN, OPEN, OPEN, "y", "n"],
    "y": [OPEN, END],
    OPEN: [*CALLS, *CALLS[:2]],
    **{call: [CLOSE] for call in CALLS},
    CLOSE: [END, END, END, OPEN],
}
ROWS = [{"prompt": chats.turns(text)} for text in ("2 + 3?", "hello", "and 4 + 40, please")]
TRAIN = {"objective": "grpo", "num_generations": 6, "max_completion_length": 140, "steps": 2}
TRAIN |= {"batch_size": len(ROWS), "lr_schedule": "constant", "lr": 1e-3, "eps": 1e-4}
CODE = '''
import json, pathlib

def note(name, *values):
    with pathlib.Path(__file__).with_name(name).open("a") as file:
        file.write(json.dumps(values) + "\\n")

def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    note("calls.jsonl", a, b)
    return a + b

def answered(prompts, completions, completion_ids, **others):
    for values in zip(prompts, completion_ids, completions):
        note("scored.jsonl", *values)
    return [len(x) + 2.0 * any(m["content"] == "5" for m in x) for x in completions]
'''


def write_model(folder):
    """Each token that matters has a direction of its own, which the blocks only disturb."""
    import torch
    import transformers

    special = ["<|im_start|>", OPEN, CLOSE]
    chats.write_tokenizer(folder, TEMPLATE, eos_token=END, extra_special_tokens=special)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="</s>")
    tokenizer.add_tokens(CALLS)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_attention_heads": 4}
    chats.write_model(folder, **sizes, eos_token_id=tokenizer.eos_token_id, initializer_range=0.05)

    def id_of(text):
        [token] = tokenizer.encode(text, add_special_tokens=False)
        return token

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    table, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    table[:, -1], head[id_of(END), -1] = 1, 4
    for direction, (token, following) in enumerate(FOLLOWING.items()):
        table[id_of(token), [direction, -1]] = torch.tensor([1.0, 0.0])
        for each in following:
            head[id_of(each), direction] = 3 + following.count(each) / 8
    model.save_pretrained(folder)
    return str(folder)


def settings(source, folder, rows=ROWS, **train):
    """Write the prompts and the code, and return a run's settings."""
    Path(folder, "code.py").write_text(CODE)
    code = {"tools": [f"{folder}/code.py:add"], "rewards": [f"{folder}/code.py:answered"]}
    return {
        "model": {"from": source},
        "data": {
            "path": chats.write_rows(Path(folder, "prompts.jsonl"), rows),
            # With one row, every replica but one has no episode.
            "validation": chats.write_rows(Path(folder, "held_out.jsonl"), rows[:1]),
        },
        "train": TRAIN | code | train,
        "out": f"{folder}/run",
    }


def noted(folder, name):
    """Return the lines that the code has written, and forget them."""
    path = Path(folder, f"{name}.jsonl")
    lines = list(map(json.loads, path.read_text().splitlines()))
    path.unlink()
    return lines


def ours(mesh, values):
    """Train on a rank. Return the metrics of each step and a validation, and step 1's gradients."""
    run = Run.read(RunConfig.parse(values | {"parallel": mesh.layout.degrees}))
    trainer, figures, grads = run.trainer(mesh), [], None
    for number in range(1, run.config.train.steps + 1):
        loss = trainer.forward_backward(number, run.dataset.in_order(0, len(run.dataset)))
        grads = grads or [(piece, x.copy()) for piece, x in shards(trainer.grads)]
        figures.append({"loss": loss, "grad_norm": trainer.update(number, loss)} | trainer.reported)
    return [*figures, trainer.preparation.validate(run.validation, lambda done: None)], grads

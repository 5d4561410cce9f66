"""Prompts, rewards and a small model for GRPO, with our run on them and TRL's."""

import functools
import json
from pathlib import Path

from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from polyshard.users_code import function_of
from tests import chats
from tests.helpers import shards

STEPS, GENERATIONS, LONGEST = 4, 3, 7
ENDS = [chats.END, *range(40)]  # so many that completions end at all lengths
PROMPTS = ["say one:", "a longer prompt:", "q", "say one:", "no opinion:"]
ROWS = [{"prompt": text, "wanted": 40 * i} for i, text in enumerate(PROMPTS)]
TRAIN = {"objective": "grpo", "num_generations": GENERATIONS, "max_completion_length": LONGEST}
TRAIN |= {"steps": STEPS, "batch_size": len(ROWS), "lr_schedule": "constant", "lr": 3e-3}
TRAIN |= {"eps": 1e-4, "reward_weights": [1.0, 0.5]}
REWARDS = """
import json, pathlib

def near(prompts, completion_ids, wanted, **others):
    with pathlib.Path(__file__).with_name("scored.jsonl").open("a") as file:
        file.write("".join(json.dumps(x) + "\\n" for x in zip(wanted, completion_ids)))
    return [
        None if text == "no opinion:" and ids[0] % 2 else -abs(ids[0] - target) / 100
        for text, ids, target in zip(prompts, completion_ids, wanted)
    ]

async def long(prompts, completions, **others):
    return [None if p == "no opinion:" else len(x) / 4 for p, x in zip(prompts, completions)]
"""


def write_model(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    chats.write_model(folder, **sizes, initializer_range=0.3, eos_token_id=ENDS)
    return chats.write_tokenizer(folder, pad_token="</s>")


def write_task(folder):
    """Write the prompts and the rewards, and return the rewards' names."""
    chats.write_rows(folder / "prompts.jsonl", ROWS)
    (folder / "rewards.py").write_text(REWARDS)
    return [f"{folder}/rewards.py:{name}" for name in ("near", "long")]


def scored(folder):
    """Return each prompt's completions in the order in which they were scored, and forget them."""
    path, found = folder / "scored.jsonl", {}
    for wanted, ids in map(json.loads, path.read_text().splitlines()):
        found.setdefault(wanted, []).append(ids)
    path.unlink()
    return found


def ours(mesh, model, folder, parallel, train, lora=None):
    """Train on a rank. Return each step's metrics and gradients, and the last weights."""
    rewards = [f"{folder}/rewards.py:{name}" for name in ("near", "long")]
    sections = {"model": model, "train": TRAIN | {"rewards": rewards} | train, "lora": lora}
    sections |= {"data": {"path": f"{folder}/prompts.jsonl"}, "out": "-"}
    if "from" not in model:
        sections["data"]["tokenizer"] = "bytes"
    run = Run.read(RunConfig.parse(sections | {"parallel": mesh.layout.degrees | parallel}))
    trainer, figures, grads = run.trainer(mesh), [], []
    for number in range(1, run.config.train.steps + 1):
        loss = trainer.forward_backward(number, run.dataset.in_order(0, len(run.dataset)))
        grads.append([(piece, values.copy()) for piece, values in shards(trainer.grads)])
        figures.append({"loss": loss, "grad_norm": trainer.update(number, loss)} | trainer.reported)
    return figures, grads, shards(trainer.masters.weights)


def by_trl(source, folder, completions, train):
    """Train with TRL on fixed `completions`, as `scored` gives them. Return what `ours` does."""
    import datasets
    import torch
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    left = {wanted: iter(each) for wanted, each in completions.items()}

    def rollout(prompts, trainer):
        rows = [row for row in ROWS for _ in range(GENERATIONS)]
        assert prompts == [row["prompt"] for row in rows]
        ids = [next(left[row["wanted"]]) for row in rows]
        prompt_ids = tokenizer(prompts)["input_ids"]
        return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": None}

    settings = TRAIN | train
    low, high = settings.get("clip_range", (0.2, 0.2))
    same = {key: x for key, x in settings.items() if hasattr(trl.GRPOConfig, key)}
    same |= {"beta": settings.get("kl_coef", 0.0), "epsilon": low, "epsilon_high": high}
    same |= {"learning_rate": settings["lr"], "adam_epsilon": settings["eps"], "adam_beta2": 0.95}
    same |= {"per_device_train_batch_size": len(ROWS) * GENERATIONS, "max_steps": STEPS}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    plain |= {"logging_steps": 1, "report_to": [], "disable_tqdm": True, "shuffle_dataset": False}
    peer = trl.GRPOTrainer(
        model=str(source),
        reward_funcs=[function_of(f"{folder}/rewards.py:{name}") for name in ("near", "long")],
        args=trl.GRPOConfig(str(Path(folder, "trl")), lr_scheduler_type="constant", **same | plain),
        train_dataset=datasets.Dataset.from_list(ROWS),
        rollout_func=rollout,
    )
    grads = [{} for _ in range(STEPS)]

    def keep(name, parameter):  # before clipping
        grads[peer.state.global_step][name] = parameter.grad.numpy().copy()

    for name, parameter in peer.model.named_parameters():
        assert parameter.dtype == torch.float32
        parameter.register_post_accumulate_grad_hook(functools.partial(keep, name))
    peer.train()
    lines = [line for line in peer.state.log_history if "loss" in line]
    return lines, grads, {name: x.detach().numpy() for name, x in peer.model.named_parameters()}

"""Rows and small models for the objectives that judge whole documents, and their peers' runs."""

import functools
from pathlib import Path

import numpy as np

from polyshard.training.config import RunConfig
from polyshard.training.run import Run
from polyshard_conformance.checks import assert_close
from tests import chats
from tests.helpers import merge, shards

STEPS = 3
TRAIN = {"steps": STEPS, "batch_size": 5, "micro_batch_size": 2, "lr_schedule": "constant"}
TRAIN |= {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.0}
PAIRS = [
    {"prompt": "say one:", "chosen": " one", "rejected": " seventeen", "margin": 0.5},
    {"prompt": "a longer one:", "chosen": " an answer too</s>", "rejected": " no", "margin": 2.0},
    {"prompt": "q:", "chosen": " yes", "rejected": " yep", "margin": 0.0},
    {"prompt": "count:", "chosen": " 1 2 3 4", "rejected": " 1 2", "margin": 1.25},
    {"prompt": "last:", "chosen": " x", "rejected": " the wrong one", "margin": 0.75},
]
# The padding token, </s>, stands within one text and at the end of another.
TEXTS = ["a fine film", "dull</s> and long", "ok", "not what I had hoped for</s>", "see it!"]
LABELS = {  # by the problem: the head's outputs, and each text's label
    "single_label_classification": (3, [2, 0, 1, 0, 2]),
    "multi_label_classification": (3, [[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 1, 1], [0, 0, 1]]),
    "regression": (1, [0.9, -0.4, 0.25, -1.0, 1.5]),
}
LAYOUTS = {
    "tp=1": [{}],
    "tp=2": [{}, {"sequence": True}],
    "pp=2": [{}, {"schedule": "zero-bubble"}],
    "dp=2": [{"zero": zero} for zero in range(4)],
    "cp=2": [{}],
    "tp=2,cp=2": [{"sequence": True, "zero": 3}],
    "pp=2,dp=2": [{"schedule": "interleaved", "zero": 2}],
}


def labelled(labels):
    return [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]


def write_language_model(folder, **tokenizer):
    """A LLaMA whose config and tokenizer have no padding token, unless `tokenizer` gives one."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    chats.write_model(folder, **sizes, initializer_range=0.2)
    return chats.write_tokenizer(folder, **tokenizer)


def write_classifier(folder, outputs):
    """That model with a head from transformers, which pads with its end token."""
    import transformers

    write_language_model(base := f"{folder}-base")
    transformers.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=outputs, pad_token_id=chats.END
    ).save_pretrained(folder)
    return chats.write_tokenizer(folder, pad_token="</s>")


def config_of(source, data, parallel=(), model=(), reading=(), **train):
    sections = {"model": {"from": str(source), **dict(model)}, "train": TRAIN | train}
    sections |= {"data": {"path": str(data), **dict(reading)}, "parallel": dict(parallel)}
    return RunConfig.parse(sections | {"out": "-"})


def ours(mesh, source, data, options, train, reading=()):
    """Train on a rank. Return each step's metrics, the first gradients and the last weights."""
    parallel = mesh.layout.degrees | options
    run = Run.read(config_of(source, data, parallel, reading=reading, **train))
    trainer, figures, grads = run.trainer(mesh), [], None
    for number in range(1, STEPS + 1):
        loss = trainer.forward_backward(number, run.dataset.in_order(0, len(run.dataset)))
        grads = grads or [(piece, values.copy()) for piece, values in shards(trainer.grads)]
        figures.append({"loss": loss, "grad_norm": trainer.update(number, loss)} | trainer.reported)
    return figures, grads, shards(trainer.masters.weights)


def assert_trains_like(expected, ranks, layout, source, data, train, reading=()):
    """Compare `ours` under each variant of a layout with a peer's run."""
    figures, grads, weights = expected
    for options in LAYOUTS[layout]:
        results = ranks.run(layout, ours, source, data, options, train, reading)
        found, our_grads, our_weights = zip(*results, strict=True)
        assert all(each == found[0] for each in found)
        for step, theirs in zip(found[0], figures, strict=True):
            assert_close(step, theirs)
        assert_close(merge(our_grads), grads)
        assert_close(merge(our_weights), weights)


def _gradients(model):
    return {name: x.grad.numpy().copy() for name, x in model.named_parameters()}


def _weights(model):
    return {name: x.detach().numpy() for name, x in model.named_parameters()}


def in_a_plain_loop(model, step):
    """Train with torch's AdamW. `step` returns the loss and any other metrics."""
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), TRAIN["lr"], (0.9, 0.95), TRAIN["eps"], 0)
    figures, grads = [], None
    for _ in range(STEPS):
        loss, metrics = step()
        loss.backward()
        grads = grads or _gradients(model)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        figures.append({"loss": loss.item(), "grad_norm": norm.item()} | metrics)
        optimizer.step()
        optimizer.zero_grad()
    return figures, grads, _weights(model)


@functools.cache
def by_transformers(source, problem, texts=(tuple(TEXTS),)):
    """Train the stored classifier on one padded batch, with transformers' own loss."""
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    inputs = tokenizer(*map(list, texts), padding=True, return_tensors="pt")
    labels = torch.tensor(LABELS[problem][1])
    labels = labels if problem == "single_label_classification" else labels.float()

    def step():
        output = model(**inputs, labels=labels)
        assert model.config.problem_type == problem
        if problem == "regression":
            return output.loss, {}
        scores = output.logits
        is_right = (
            scores.argmax(1) == labels if labels.ndim == 1 else ((scores > 0) == labels).all(1)
        )
        return output.loss, {"accuracy": is_right.float().mean().item()}

    return in_a_plain_loop(model, step)


def trl_trainer(source, rows, **settings):
    import datasets
    import trl

    same = {"learning_rate": TRAIN["lr"], "adam_epsilon": TRAIN["eps"], "adam_beta2": 0.95}
    same |= {"per_device_train_batch_size": 5, "max_steps": STEPS, "lr_scheduler_type": "constant"}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    plain |= {"logging_steps": 1, "report_to": [], "disable_tqdm": True}
    return trl.RewardTrainer(
        model=str(source),
        args=trl.RewardConfig(str(Path(source).parent / "trl"), **same | plain | settings),
        train_dataset=datasets.Dataset.from_list(rows),
    )


@functools.cache
def by_trl(source, centring):
    """Train the stored reward model with TRL's trainer, on the whole step at once."""
    peer, grads = trl_trainer(source, PAIRS, center_rewards_coefficient=centring), {}

    def keep_first(name, parameter):  # before clipping
        grads.setdefault(name, parameter.grad.numpy().copy())

    for name, parameter in peer.model.named_parameters():
        parameter.register_post_accumulate_grad_hook(functools.partial(keep_first, name))
    peer.train()
    names = "loss", "grad_norm", "accuracy", "margin", "min_reward", "mean_reward", "max_reward"
    lines = [line for line in peer.state.log_history if "loss" in line]
    return [{name: line[name] for name in names} for line in lines], grads, _weights(peer.model)


def scores_by_transformers(folder, texts):
    """Score texts as a user of an export does: in one batch, which its tokenizer pads."""
    import torch
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        scores = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    return np.asarray(scores, np.float64), model.config

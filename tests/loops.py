"""Batches, meshes and an fp64 loop in transformers, for the tests of `polyshard.Trainer`."""

from dataclasses import replace

import numpy as np

from polyshard.core.parallel.sharding import part_of
from tests import oracle
from tests.helpers import shards

# See `test_parity.CONFIG` for the reason for this eps.
KEYS = {"lr": 3e-3, "eps": 1e-5, "weight_decay": 0.1, "micro_batch_size": 2}


def with_options(mesh, **options):
    """Return what `init` gives with `sequence` and `zero`, without making new process groups."""
    return replace(mesh, layout=replace(mesh.layout, **options))


def batch(number, rows=5):
    """Return a step's rows, padded on the right, with a prompt that has no labels."""
    rng = np.random.default_rng(number)
    ids = rng.integers(4, 32, (rows, 9))
    mask = np.arange(9) < rng.integers(4, 10, (rows, 1))
    labels = np.where(mask & (np.arange(9) > 1), ids, -100)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "labels": labels}


def own_rows(mesh, inputs):
    rows = part_of(len(inputs["input_ids"]), mesh.dp.size, mesh.dp.rank)
    return {name: values[rows.start : rows.stop] for name, values in inputs.items()}


def weights(trainer):
    return shards(trainer.masters.weights)


def reference(model, loss_of, batches, frozen=()):
    """Train a transformers model as `KEYS` ask. Return its figures, first gradients and weights."""
    import torch

    named = dict(model.named_parameters())
    for name, p in named.items():
        p.requires_grad_(not any(part in name for part in frozen))
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in named.values()]
    optimizer = torch.optim.AdamW(groups, KEYS["lr"], (0.9, 0.95), KEYS["eps"])
    figures, gradients = [], None
    for inputs in batches:
        loss = loss_of(model, {name: torch.tensor(x) for name, x in inputs.items()})
        loss.backward()
        gradients = gradients or oracle.gradients(model)
        figures.append([loss.item(), torch.nn.utils.clip_grad_norm_(named.values(), 1.0).item()])
        optimizer.step()
        optimizer.zero_grad()
    return figures, gradients, {oracle.our_name(k): p.detach().numpy() for k, p in named.items()}


def token_losses(model, inputs):
    """Return each position's cross-entropy for the next label, and its logits, in fp64."""
    import torch

    logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, :-1]
    targets = inputs["labels"][:, 1:]
    return torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none"), logits


def mean_loss(model, inputs):
    return token_losses(model, inputs)[0].sum() / (inputs["labels"][:, 1:] != -100).sum()

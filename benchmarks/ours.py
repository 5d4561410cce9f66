"""Polyshard's side. Each function returns `step(number)`, which returns what both must agree on."""

import numpy as np
from work import BETAS, CLIP, DECAY, EPS, LR

import polyshard
from polyshard.core.batch import Sample, shift
from polyshard.training.config import TrainConfig
from polyshard.training.trainer import Trainer


def train(work, backend="torch", micro_batch_size=None, compile=False, **degrees):
    model = polyshard.load(work.folder, polyshard.init(backend, device=work.device, **degrees))
    settings = {
        "lr": LR,
        "betas": list(BETAS),
        "eps": EPS,
        "weight_decay": DECAY,
        "clip_norm": CLIP,
    }
    size = micro_batch_size or len(work.lengths)
    config = TrainConfig(**settings, lr_schedule="constant", micro_batch_size=size, compile=compile)
    trainer, spec = Trainer(model, config), model.spec
    last = trainer.masters.weights[-1]

    def sample(i, ids, real, labels):
        whole = Sample(
            i, ids[real], np.arange(real.sum()), shift(labels[real]) if not work.targets else None
        )
        if not work.targets:
            return whole
        labels = labels[labels >= 0]
        return Sample(i, spec.shift_right(labels), np.arange(len(labels)), labels, whole)

    def step(number):
        rows = zip(*work.batch(number, spec.vocab_size), strict=True)
        metrics = trainer.step(number, [sample(i, *row) for i, row in enumerate(rows)])
        model.ops.numpy(last.tensor[:1])  # waits for a framework that queues its work
        step.flops = metrics.flops_per_s / metrics.tokens_per_s * work.tokens
        return metrics.loss

    return step


def generate(work):
    model = polyshard.load(work.folder, polyshard.init("torch", device=work.device))

    def step(number):
        prompts = work.batch(number, model.spec.vocab_size)[0]
        return polyshard.generate(model, prompts, max_new_tokens=work.new_tokens, end_tokens=[])[0]

    return step

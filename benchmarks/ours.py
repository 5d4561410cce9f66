"""Polyshard's side. Each function returns `step(number)`, which returns what both must agree on."""

from dataclasses import replace

import numpy as np
from work import BETAS, CLIP, DECAY, EPS, LR

import polyshard
from polyshard.core.nn.batch import Sample, shift
from polyshard.models.build import build_empty
from polyshard.training.config import TrainConfig
from polyshard.training.trainer import Trainer
from polyshard.weights.stored import open_store
from polyshard.weights.tensors import Weights


def samples(work, spec, number):
    def sample(i, ids, real, labels, positions):
        if not work.targets:
            return Sample(i, ids[real], positions[real], shift(labels[real]))
        source, labels = Sample(i, ids[real], positions[real], None), labels[labels >= 0]
        return Sample(i, spec.shift_right(labels), np.arange(len(labels)), labels, source)

    rows = zip(*work.batch(number, spec.vocab_size), work.positions(number), strict=True)
    return [sample(i, *row) for i, row in enumerate(rows)]


def train(work, backend="torch", micro_batch_size=None, compile=False, **degrees):
    mesh, store = polyshard.init(backend, device=work.device, **degrees), open_store(work.folder)
    mesh.backend.check_precision(work.precision)
    model = build_empty(spec := store.spec(), replace(mesh, precision=work.precision))
    model.eval()  # as the peers load theirs: without dropout
    settings = {
        "lr": LR,
        "betas": list(BETAS),
        "eps": EPS,
        "weight_decay": DECAY,
        "clip_norm": CLIP,
    }
    size = micro_batch_size or len(work.lengths)
    config = TrainConfig(**settings, lr_schedule="constant", micro_batch_size=size, compile=compile)
    trainer = Trainer(model, config)
    Weights(store, spec).fill(trainer.masters.weights)
    trainer.masters.publish()
    last = trainer.masters.weights[-1]

    def step(number):
        metrics = trainer.step(number, samples(work, spec, number))
        model.ops.numpy(last.tensor[:1])  # waits for a framework that queues its work
        step.flops = metrics.flops_per_s / metrics.tokens_per_s * work.tokens
        return metrics.loss

    return step


def generate(work):
    mesh = polyshard.init("torch", device=work.device)
    model = polyshard.load(work.folder, mesh, precision=work.precision)

    def step(number):
        prompts = work.batch(number, model.spec.vocab_size)[0]
        return polyshard.generate(model, prompts, max_new_tokens=work.new_tokens, end_tokens=[])[0]

    return step

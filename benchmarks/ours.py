"""Polyshard's side of each comparison.

`train`, `train_random` and `generate` each return a function `step(number)`, whose result the two
sides must agree on.
"""

from dataclasses import replace

import numpy as np
from work import BETAS, CLIP, DECAY, DPO_BETA, EPS, LORA_ALPHA, LORA_RANK, LR

import polyshard
from polyshard.core.batch.sample import Sample, shift
from polyshard.lora.config import LoraConfig
from polyshard.models.build import build_empty
from polyshard.models.freezing import find_frozen
from polyshard.objectives.preparation import Beginning
from polyshard.training.config import ParallelConfig, TrainConfig
from polyshard.training.trainer import Trainer
from polyshard.weights.loading import open_store
from polyshard.weights.sources.store import Weights


def samples(work, spec, number):
    """Return the samples of step `number`. Under DPO, each is a pair of the batch's rows."""

    def sample(i, ids, real, labels, positions):
        if not work.targets:
            return Sample.from_positions(i, ids[real], positions[real], shift(labels[real]))
        source = Sample.from_positions(i, ids[real], positions[real])
        labels = labels[labels >= 0]
        inputs = spec.shift_right(labels)
        return Sample.from_positions(i, inputs, np.arange(len(labels)), labels, source)

    rows = zip(*work.batch(number, spec.vocab_size), work.positions(number), strict=True)
    made = [sample(i, *row) for i, row in enumerate(rows)]
    if work.prompt:
        return [pair(i, made[2 * i : 2 * i + 2]) for i in range(len(made) // 2)]
    return made


def pair(number, both):
    """Join two samples into one of two documents."""
    fields = ((x.input_ids, x.position_ids, x.targets) for x in both)
    return Sample.from_positions(number, *map(np.concatenate, zip(*fields, strict=True)))


def train(work, backend="torch", micro_batch_size=None, compile=False, recompute=False, **options):
    parallel = ParallelConfig.parse(options)
    mesh = polyshard.init(backend, device=work.device, **parallel.layout.shown)
    mesh.backend.check_precision(work.precision)
    store = open_store(f"{work.folder}/adapter" if work.has_lora else work.folder)
    spec = store.spec()
    frozen = find_frozen(spec, [], store.adapter)
    model = build_empty(
        spec, replace(mesh, layout=parallel.layout, precision=work.precision), frozen=frozen
    )
    model.eval()  # as the peers load theirs: without dropout
    settings = {
        "lr": LR,
        "betas": list(BETAS),
        "eps": EPS,
        "weight_decay": DECAY,
        "clip_norm": CLIP,
        "micro_batch_size": micro_batch_size or len(work.lengths),
        "compile": compile,
        "recompute": recompute,
        "precision": work.precision,
    }
    if work.prompt:
        settings |= {"objective": "dpo", "dpo_beta": DPO_BETA}
    trainer = Trainer.of_run(
        model, TrainConfig(**settings, lr_schedule="constant"), parallel.schedule
    )
    Weights(store, spec).fill(trainer.masters.weights)
    trainer.masters.publish()
    return steps(work, trainer)


def spec_of(work):
    kind = polyshard.Qwen3MoeSpec if "num_experts" in work.model else polyshard.LlamaSpec
    return kind(**work.model)


def train_random(work, lora_dropout=0.0, **settings):
    """Train a model that is drawn on the device, since a large one is slow to load."""
    spec, mesh = spec_of(work), polyshard.init("torch", device=work.device)
    lora = LoraConfig(r=LORA_RANK, alpha=LORA_ALPHA, dropout=lora_dropout)
    frozen = find_frozen(spec, [], lora.resolve(spec) if work.has_lora else None)
    model = build_empty(spec, replace(mesh, precision=work.precision), frozen=frozen)
    config = TrainConfig(lr=1e-5, lr_schedule="constant", precision=work.precision, **settings)
    trainer = Trainer.of_run(model, config)
    for p in trainer.masters.weights:
        if len(p.shape) == 1 or (work.has_lora and p.trainable):
            p.initialise(seed=0)
        else:
            p.tensor.data.normal_(std=spec.initializer_range)
    trainer.masters.publish()
    return steps(work, trainer)


def steps(work, trainer):
    model, spec = trainer.model, trainer.model.spec
    last = [p for p in trainer.masters.weights if p.trainable][-1]

    def step(number):
        if number < 0:  # the reference pass over the pairs of step -number
            trainer.preparation.begin(Beginning(upcoming=[samples(work, spec, -number)]))
            return 0.0
        metrics = trainer.take_step(number, samples(work, spec, number))
        model.ops.numpy(last.tensor[:1])  # waits for a framework that queues its work
        step.flops = metrics.flops_per_s / metrics.tokens_per_s * work.tokens
        return metrics.loss

    return step


def generate(work, backend="torch"):
    mesh = polyshard.init(backend, device=work.device)
    model = polyshard.load(work.folder, mesh, precision=work.precision)

    def step(number):
        prompts, count = work.request(number, model.spec.vocab_size)
        limits = {"max_new_tokens": count, "end_tokens": list(work.end_tokens)}
        if not work.samples:
            return polyshard.generate(model, prompts, **limits)
        records = polyshard.sample(
            model, prompts, n=work.samples, temperature=1.0, seed=abs(number), **limits
        )
        return [record.ids for record in records]

    return step

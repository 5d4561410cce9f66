"""Short distillation runs: ours on a rank, and the definition's in fp64 with transformers."""

import numpy as np

from polyshard.core.nn import chunked_loss
from polyshard.training.run import Run
from tests import oracle, tuning
from tests.helpers import shards


def steps_of(count, has_source=False):
    return [tuning.examples(number, has_source, pairs=False) for number in range(1, count + 1)]


def trainer_of(mesh, student, teacher, options=(), **train):
    parallel = mesh.layout.degrees | {"ep": mesh.ep.size} | dict(options)
    config = tuning.config_of(student, parallel, objective="distill", teacher=str(teacher), **train)
    return Run.without_data(config).trainer(mesh)


def our_gradients(mesh, student, teacher, options, train, chunk_rows=None):
    """Return the loss of a step of five rows, and this rank's shards of its gradient."""
    trainer = trainer_of(mesh, student, teacher, options, **train)
    rows = steps_of(1, trainer.model.spec.has_encoder)[0]
    usual = chunked_loss.CHUNK_ROWS, chunked_loss.CHUNK_LOGITS_CPU
    chunked_loss.CHUNK_ROWS, chunked_loss.CHUNK_LOGITS_CPU = (
        (chunk_rows, 0) if chunk_rows else usual
    )
    try:
        loss = trainer.forward_backward(1, tuning.as_samples(rows))
    finally:
        chunked_loss.CHUNK_ROWS, chunked_loss.CHUNK_LOGITS_CPU = usual
    return loss, shards(trainer.grads)


def our_curve(mesh, student, teacher, options, train):
    """Return each step's loss and gradient norm, and this replica's samples by step and place."""
    trainer = trainer_of(mesh, student, teacher, options, **train)
    before_step, trained_on = trainer.preparation.before_step, {}

    def watched(local, number):
        local = before_step(local, number)
        for x in local.samples:
            trained_on[number, x.place] = x.input_ids.tolist(), x.targets.tolist()
        return local

    trainer.preparation.before_step = watched
    steps = steps_of(3, trainer.model.spec.has_encoder)
    metrics = [trainer.take_step(i, tuning.as_samples(rows)) for i, rows in enumerate(steps, 1)]
    return np.array([[m.loss, m.grad_norm] for m in metrics]), trained_on


def divergence(student, teacher, rows, distill_beta=0.0, temperature=1.0):
    """Return the mean loss over the targets of `tuning.examples`, from whole logits."""
    import torch

    def logits_of(model):
        found = []
        for source, ((ids, targets),) in rows:
            inputs = {"input_ids": np.array(ids)[None]}
            if source is not None:
                inputs = {"input_ids": source[None], "decoder_input_ids": inputs["input_ids"]}
            found.append(oracle.call(model, **inputs).logits[0, np.array(targets) != -100])
        return torch.cat(found).double() / temperature

    def kl(p, r):
        return (p * (p / r).log()).sum(1).mean()

    both = logits_of(student), logits_of(teacher).detach()
    s, q = (x[:, : min(x.shape[1] for x in both)].softmax(1) for x in both)
    if distill_beta in (0, 1):
        return kl(s, q) if distill_beta else kl(q, s)
    m = distill_beta * q + (1 - distill_beta) * s
    return distill_beta * kl(q, m) + (1 - distill_beta) * kl(s, m)


def exact_gradients(student, teacher, train):
    model = oracle.load(student)
    rows = steps_of(1, model.config.is_encoder_decoder)[0]
    settings = {key: train[key] for key in ("distill_beta", "temperature") if key in train}
    loss = divergence(model, oracle.load(teacher), rows, **settings)
    loss.backward()
    return loss.item(), {tuning.our_name(k): x for k, x in oracle.gradients(model).items()}

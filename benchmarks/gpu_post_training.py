"""`make gpu`'s timings of GRPO and distillation, and the trainers whose costs are counted."""

import numpy as np

import polyshard
from polyshard.core.batch.sample import Sample, shift
from polyshard.data.prompt_sets import PromptRow, prompt_sample


def even_share(completion_ids, **others):
    """Reward each completion with the share of its ids that are even."""
    return [np.mean(np.array(ids) % 2 == 0) for ids in completion_ids]


def grpo(model, work, **settings):
    """Return a function that takes a step of GRPO on the work's prompts."""
    settings |= {"num_generations": work.samples, "max_completion_length": work.new_tokens}
    trainer = polyshard.Trainer(model, objective="grpo", rewards=[even_share], **settings)

    def sample(place, ids):
        row = PromptRow(f"prompt {place}", ids.tolist(), work.new_tokens)
        return prompt_sample(model.spec, place, ids, row)

    return _steps(trainer, work, sample)


def distill(model, work, **settings):
    """Return a function that takes a step on the work's rows. Its saved model is the teacher."""
    trainer = polyshard.Trainer(model, objective="distill", teacher=work.folder, **settings)

    def sample(place, ids):
        return Sample.from_positions(place, ids, np.arange(len(ids)), shift(ids))

    return _steps(trainer, work, sample)


def _steps(trainer, work, sample):
    def step(number):
        rows, _, _ = work.batch(number, trainer.model.spec.vocab_size)
        metrics = trainer.take_step(number, [sample(i, ids) for i, ids in enumerate(rows)])
        trainer.model.ops.numpy(trainer.masters.weights[-1].tensor[:1])  # waits for the update
        return metrics

    return step


def make_step(work):
    """Return GRPO's step for the saved model, or distillation's for a student of that model."""
    mesh = polyshard.init("torch", device=work.device)
    settings = {"precision": work.precision, "micro_batch_size": 4}
    if work.samples:
        return grpo(polyshard.load(work.folder, mesh), work, **settings)
    layers = max(1, work.model["num_hidden_layers"] // 4)
    student = polyshard.LlamaSpec(**work.model | {"num_hidden_layers": layers})
    return distill(polyshard.build(student, mesh), work, **settings)

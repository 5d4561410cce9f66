"""The oracle's training loop. Documents run one at a time, whole and unpadded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from polyshard.core.backend import Array
from polyshard.core.batch.sample import Sample
from polyshard.objectives.definitions import Scored, definition_of
from polyshard.tools.parity.oracle.experts import Routers, Routing
from polyshard.tools.parity.oracle.optimizers import Optimizers
from polyshard.tools.parity.oracle.weights import Weight, weights_of
from polyshard.training.config import TrainConfig


class SampleResult(NamedTuple):
    """One sample, after its forward and backward passes."""

    sample: Sample
    documents: list[Scored]
    routings: list[Routing]  # empty unless the model has experts


class StepResult(NamedTuple):
    """The figures of one step, from before its clipping and its update."""

    loss: float  # the objective's, without the load-balancing loss
    grad_norm: float
    grads: dict[str, Array]  # under our names and in our layouts


def train(
    model: Any,
    config: TrainConfig,
    steps: Sequence[Sequence[Sample]],
    *,
    learning_rate: Callable[[int], float],
    on_sample: Callable[[SampleResult], None] = lambda result: None,
    on_progress: Callable[[str], None] = lambda doing: None,
) -> Iterator[StepResult]:
    """Train a transformers or PEFT model in place and in its own dtype, and yield each step.

    The parameters that require gradients train, under a built-in objective and optimizer. `steps`
    are the samples as the data gives them, and `learning_rate` takes a step's number, from 1.
    """
    objective = config.make_objective()
    definition = definition_of(objective)
    assert definition is not None, "only a built-in objective has a definition"

    at_start: dict[tuple[int, int], list[float]] = {}  # by the step and the sample's index in it
    if objective.needs_starting_model:
        for number, samples in enumerate(steps, 1):
            on_progress(f"the starting model, on the samples of step {number}")
            for index, sample in enumerate(samples):
                with torch.no_grad():
                    documents = _score(model, sample)
                at_start[number, index] = [x.of_targets().sum().item() for x in documents]

    weights = [weight for weight in weights_of(model).values() if weight.parameter.requires_grad]
    optimizers = Optimizers(weights, config)
    routers = Routers(model)
    for number, samples in enumerate(steps, 1):
        on_progress(f"step {number}")
        balance_terms = len(routers.modules) * sum(len(sample.lengths) for sample in samples)
        step_loss = 0.0
        step_routings = []
        for index, sample in enumerate(samples):
            documents = _score(model, sample, at_start.get((number, index)))
            routings = routers.take()
            loss = definition(documents, samples)
            balance_loss = sum(routing.balance_loss / balance_terms for routing in routings)
            (loss + config.balance_loss * balance_loss).backward()
            step_loss += loss.item()
            step_routings += routings
            on_sample(SampleResult(sample, documents, routings))

        grads = _gradients(weights)
        norm = float(np.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in grads.values())))
        if objective.count(samples):  # with nothing to learn, even weight decay must not act
            if config.clip_norm:
                total_norm = torch.tensor(norm, dtype=model.dtype)
                torch.nn.utils.clip_grads_with_norm_(
                    model.parameters(), config.clip_norm, total_norm
                )
            optimizers.step(learning_rate(number))
            routers.move_biases(step_routings, config.balance_bias_rate, config.freeze)
        model.zero_grad()
        yield StepResult(step_loss, norm, grads)


def _score(model: Any, sample: Sample, at_start: Sequence[float] | None = None) -> list[Scored]:
    """Run each of a sample's documents through the model, for its scores or log-probabilities."""
    documents = []
    for index in range(len(sample.lengths)):
        document = _document(sample, index)
        if document.source is None:
            inputs = {"input_ids": document.input_ids, "position_ids": document.position_ids}
            for name, values in document.extras.items():  # the model's own inputs
                inputs[name] = values.astype(np.int64) if values.dtype.kind == "i" else values
        else:
            source = document.source
            inputs = {"input_ids": source.input_ids, "decoder_input_ids": document.input_ids}
        tensors = {name: torch.tensor(values)[None] for name, values in inputs.items()}
        logits = model(**tensors, use_cache=False).logits[0]
        outputs = logits if logits.ndim == 1 else logits.log_softmax(1, dtype=model.dtype)
        start = at_start[index] if at_start else 0.0
        documents.append(Scored(document, outputs, start, model.config.problem_type))
    return documents


def _document(sample: Sample, index: int) -> Sample:
    """Return one document of a sample, with its own extras."""
    start = sum(sample.lengths[:index])
    own = slice(start, start + sample.lengths[index])
    return replace(
        sample.document(index),
        extras={name: values[own] for name, values in sample.extras.items()},
        document_extras={k: x[index : index + 1] for k, x in sample.document_extras.items()},
    )


def _gradients(weights: Sequence[Weight]) -> dict[str, Array]:
    """Return a copy of each gradient that the step has left."""
    return {
        weight.name: weight.view(weight.parameter.grad).numpy().copy()
        for weight in weights
        if weight.parameter.grad is not None
    }

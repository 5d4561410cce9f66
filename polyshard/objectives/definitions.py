"""Each built-in objective's loss as its paper defines it, for the oracle of `polyshard parity`.

A definition works on a model's whole outputs, through the methods of PyTorch's tensors, and shares
no code with the objective's own `loss`.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.sample import IGNORE, Sample
from polyshard.objectives.classify import Classify
from polyshard.objectives.distill import Distill
from polyshard.objectives.dpo import DPO
from polyshard.objectives.grpo import GRPO
from polyshard.objectives.next_token import NextToken
from polyshard.objectives.objective import Objective
from polyshard.objectives.orpo import ORPO
from polyshard.objectives.preference_losses import IPO, Hinge, SimPO
from polyshard.objectives.reward import Reward

# Among the `document_extras` of a sample whose documents are a prompt's completions.
REWARDS = "rewards"  # [completions, rewards], with NaN for None
IS_TRUNCATED = "is_truncated"


class Earlier(Enum):
    """An earlier state of the model that trains."""

    START = "as the run began"
    SAMPLER = "as it first met the step's samples"


class Scored(NamedTuple):
    """One document, with what a model predicts for it."""

    document: Sample
    outputs: Tensor  # log-probabilities as [tokens, vocabulary], or a classifier's [labels] scores
    # Computes those without a gradient, for an earlier state or for the name of another model.
    outputs_under: Callable[[Earlier | str], Tensor]
    problem_type: str | None = None  # a classifier's

    def under(self, model: Earlier | str) -> Scored:
        return self._replace(outputs=self.outputs_under(model))

    def at(self, temperature: float) -> Scored:
        return self._replace(outputs=(self.outputs.double() / temperature).log_softmax(1))

    def of_targets(self) -> Tensor:
        """Return the log-probability of each target, in fp64."""
        rows = np.flatnonzero(self.targets >= 0)
        return self.outputs[rows, self.targets[rows]].double()

    @property
    def at_start(self) -> float:
        """The targets' summed log-probability under the starting model."""
        return float(self.under(Earlier.START).of_targets().sum())

    def log_ratio(self) -> Tensor:
        """Return the targets' summed log-probability, less that under the starting model."""
        return self.of_targets().sum() - self.at_start

    def per_target(self, total: Tensor) -> Tensor:
        return total / max(self.document.target_count, 1)

    @property
    def targets(self) -> Array:
        assert self.document.targets is not None
        return self.document.targets


# Takes one sample's documents and all the step's samples, and returns that sample's part of the
# step's loss.
Definition: TypeAlias = Callable[[Sequence[Scored], Sequence[Sample]], Tensor]


def definition_of(objective: Objective) -> Definition | None:
    """Return the definition of a built-in objective, or None for any other, even a subclass."""
    definition = _DEFINITIONS.get(type(objective))
    return partial(definition, objective) if definition else None


def sampling_distribution(objective: Objective, scored: Scored) -> Tensor:
    """Return the log-probabilities from which the token after each of a document's is drawn."""
    assert isinstance(objective, GRPO | Distill)
    return scored.at(objective.temperature).outputs.detach()


def without_masked_targets(objective: Objective, sample: Sample) -> Sample:
    """Return a sample without the targets that the objective leaves out of its loss and count."""
    if not (isinstance(objective, GRPO) and objective.mask_truncated_completions):
        return sample
    assert sample.targets is not None
    is_masked = np.repeat(sample.document_extras[IS_TRUNCATED], sample.lengths)
    return replace(sample, targets=np.where(is_masked, IGNORE, sample.targets))


def _next_token(
    objective: NextToken, documents: Sequence[Scored], step: Sequence[Sample]
) -> Tensor:
    smoothing, total = objective.label_smoothing, 0
    for scored in documents:
        total = total - (1 - smoothing) * scored.of_targets().sum()
        if smoothing:
            rows = np.flatnonzero(scored.targets >= 0)
            total = total - smoothing * scored.outputs[rows].double().mean(1).sum()
    return total / max(sum(sample.target_count for sample in step), 1)


def _dpo(objective: DPO, documents: Sequence[Scored], step: Sequence[Sample]) -> Tensor:
    chosen, rejected = (scored.log_ratio() for scored in documents)
    return -_log_sigmoid(objective.beta * (chosen - rejected)) / len(step)


def _hinge(objective: Hinge, documents: Sequence[Scored], step: Sequence[Sample]) -> Tensor:
    chosen, rejected = (scored.log_ratio() for scored in documents)
    return (1 - objective.beta * (chosen - rejected)).relu() / len(step)


def _ipo(objective: IPO, documents: Sequence[Scored], step: Sequence[Sample]) -> Tensor:
    chosen, rejected = (scored.per_target(scored.log_ratio()) for scored in documents)
    return (chosen - rejected - 1 / (2 * objective.beta)) ** 2 / len(step)


def _simpo(objective: SimPO, documents: Sequence[Scored], step: Sequence[Sample]) -> Tensor:
    chosen, rejected = (scored.per_target(scored.of_targets().sum()) for scored in documents)
    margin = objective.beta * (chosen - rejected) - objective.simpo_gamma
    return -_log_sigmoid(margin) / len(step)


def _orpo(objective: ORPO, documents: Sequence[Scored], step: Sequence[Sample]) -> Tensor:
    means = (scored.per_target(scored.of_targets().sum()) for scored in documents)
    chosen, rejected = (mean - (-mean.expm1()).log() for mean in means)
    odds_loss = -objective.beta * _log_sigmoid(chosen - rejected) / len(step)
    first = documents[0]
    if first.document.source:
        tokens = sum(sample.document(0).target_count for sample in step)
        return odds_loss - first.of_targets().sum() / tokens
    following = first.document.input_ids[1:]
    total = first.outputs[np.arange(len(following)), following].double().sum()
    return odds_loss - total / sum(sample.lengths[0] - 1 for sample in step)


def _reward(objective: Reward, documents: Sequence[Scored], step: Sequence[Sample]) -> Tensor:
    chosen, rejected = (scored.outputs[0].double() for scored in documents)
    margin = float(documents[0].document.document_extras.get("margin", [0])[0])
    centring = objective.center_rewards_coefficient * (chosen + rejected) ** 2
    return (centring - _log_sigmoid(chosen - rejected - margin)) / len(step)


def _classify(objective: Classify, documents: Sequence[Scored], step: Sequence[Sample]) -> Tensor:
    (scored,) = documents
    scores, (label,) = scored.outputs.double(), scored.document.document_extras["labels"]
    if label.dtype.kind == "i":
        return -scores.log_softmax(0)[int(label)] / len(step)
    wanted = scores.new_tensor(label)
    if scored.problem_type == "regression" or (not scored.problem_type and len(scores) == 1):
        return ((scores - wanted) ** 2).mean() / len(step)
    likelihoods = wanted * _log_sigmoid(scores) + (1 - wanted) * _log_sigmoid(-scores)
    return -likelihoods.mean() / len(step)


def _grpo(objective: GRPO, documents: Sequence[Scored], step: Sequence[Sample]) -> Tensor:
    completions = len(step) * len(documents)
    tokens = max(sum(sample.target_count for sample in step), 1)
    group = [_total_reward(objective, x.document.document_extras[REWARDS][0]) for x in documents]
    batch = [_total_reward(objective, row) for x in step for row in x.document_extras[REWARDS]]
    total = 0
    for scored, reward in zip(documents, group, strict=True):
        advantage = _advantage(objective, reward, group, batch)
        divisor = {
            "grpo": completions * max(scored.document.target_count, 1),
            "dr_grpo": completions * objective.max_completion_length,
        }.get(objective.loss_type, tokens)
        total = total + _token_losses(objective, scored, advantage).sum() / divisor
    return total


def _total_reward(objective: GRPO, rewards: Array) -> float | None:
    weights = objective.reward_weights or [1] * len(rewards)
    terms = [float(w * x) for w, x in zip(weights, rewards, strict=True) if not np.isnan(x)]
    return sum(terms) if terms else None


def _advantage(
    objective: GRPO,
    reward: float | None,
    group: Sequence[float | None],
    batch: Sequence[float | None],
) -> float:
    in_group, in_batch = ([x for x in rewards if x is not None] for rewards in (group, batch))
    if reward is None or len(in_group) == 1:
        return 0.0
    lead = reward - statistics.mean(in_group)
    if objective.scale_rewards in ("none", False):
        return lead
    peers = in_batch if objective.scale_rewards == "batch" else in_group
    return lead / (statistics.stdev(peers) + 1e-4)


def _token_losses(objective: GRPO, scored: Scored, advantage: float) -> Tensor:
    temperature = objective.temperature
    low, high = objective.clip_range or (0.2, 5.0 if objective.loss_type == "cispo" else 0.2)
    log_probs = scored.at(temperature).of_targets()
    log_ratios = log_probs - scored.under(Earlier.SAMPLER).at(temperature).of_targets()
    ratios = log_ratios.exp()
    if objective.importance_sampling_level == "sequence":
        ratios = scored.per_target(log_ratios.sum()).exp().expand(len(log_probs))
    if objective.loss_type == "cispo":
        losses = -ratios.clamp(max=high).detach() * advantage * log_probs
    else:
        losses = -(ratios * advantage).minimum(ratios.clamp(1 - low, 1 + high) * advantage)
    if objective.kl_coef:
        lead = scored.under(Earlier.START).at(temperature).of_targets() - log_probs
        losses = losses + objective.kl_coef * log_ratios.exp() * (lead.expm1() - lead)
    return losses


def _distill(objective: Distill, documents: Sequence[Scored], step: Sequence[Sample]) -> Tensor:
    beta, total = objective.distill_beta, 0
    for scored in documents:
        rows = np.flatnonzero(scored.targets >= 0)
        both = scored.outputs, scored.outputs_under(objective.teacher)
        shared = min(x.shape[1] for x in both)  # the ids that both vocabularies have
        student, teacher = (
            (x[rows, :shared].double() / objective.temperature).log_softmax(1) for x in both
        )
        if beta in (0, 1):
            total = total + (_kl(student, teacher) if beta else _kl(teacher, student))
        else:
            mixed = (teacher + math.log(beta)).logaddexp(student + math.log(1 - beta))
            total = total + beta * _kl(teacher, mixed) + (1 - beta) * _kl(student, mixed)
    return total / max(sum(sample.target_count for sample in step), 1)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    """Return the sum of KL(p || q) over rows of log-probabilities."""
    return (p.exp() * (p - q)).sum()


def _log_sigmoid(x: Tensor) -> Tensor:
    return -(-x).logaddexp(x.new_zeros(()))


_DEFINITIONS: dict[type, Callable[[Any, Sequence[Scored], Sequence[Sample]], Tensor]] = {
    NextToken: _next_token,
    DPO: _dpo,
    Hinge: _hinge,
    IPO: _ipo,
    SimPO: _simpo,
    ORPO: _orpo,
    Reward: _reward,
    Classify: _classify,
    GRPO: _grpo,
    Distill: _distill,
}

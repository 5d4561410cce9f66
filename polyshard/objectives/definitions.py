"""Each built-in objective's loss as its paper defines it, for the oracle of `polyshard parity`.

A definition works on a model's whole outputs, through the methods of PyTorch's tensors, and shares
no code with the objective's own `loss`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyshard.core.backend import Array, Tensor
from polyshard.core.batch.sample import Sample
from polyshard.objectives.classify import Classify
from polyshard.objectives.dpo import DPO
from polyshard.objectives.next_token import NextToken
from polyshard.objectives.objective import Objective
from polyshard.objectives.orpo import ORPO
from polyshard.objectives.preference_losses import IPO, Hinge, SimPO
from polyshard.objectives.reward import Reward


class Scored(NamedTuple):
    """One document, with what a model predicts for it."""

    document: Sample
    outputs: Tensor  # log-probabilities as [tokens, vocabulary], or a classifier's [labels] scores
    # The targets' summed log-probability under the starting model, if the objective needs that.
    at_start: float = 0.0
    problem_type: str | None = None  # a classifier's

    def of_targets(self) -> Tensor:
        """Return the log-probability of each target, in fp64."""
        rows = np.flatnonzero(self.targets >= 0)
        return self.outputs[rows, self.targets[rows]].double()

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
}

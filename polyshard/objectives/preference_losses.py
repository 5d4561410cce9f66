"""The hinge loss, IPO and SimPO, as TRL defines them."""

from __future__ import annotations

from polyshard.core.backend import Backend, Tensor
from polyshard.core.batch.batch import Batch
from polyshard.objectives.preference import Preference
from polyshard.objectives.preparation import Preparation, Runner


class Hinge(Preference):
    """The loss max(0, 1 - the margin of the rewards), from SLiC."""

    def pair_losses(self, ops: Backend, chosen: Tensor, rejected: Tensor) -> Tensor:
        return ops.relu(1 - (chosen - rejected))


class IPO(Preference):
    """The squared distance from 1 / (2 beta) of the margin of the log-ratios for each token."""

    def losses_of_rewards(self, ops: Backend, rewards: Tensor, batch: Batch) -> Tensor:
        chosen, rejected = ops.split(self.per_token(ops, rewards, batch), [1, 1], 1)
        distance = (chosen - rejected - 0.5) * (1 / self.beta)
        return distance * distance


class WithoutReference(Preference):
    """A loss whose reward is beta times the answer's mean log-probability for each token."""

    def rewards(self, ops: Backend, log_probs: Tensor, batch: Batch) -> Tensor:
        return self.per_token(ops, log_probs, batch) * self.beta

    def describe(self) -> list[str]:
        return [f"the {self.loss_type} loss needs no reference, and all dropout is off"]

    @property
    def needs_starting_model(self) -> bool:
        return False

    def preparation(self, runner: Runner) -> Preparation:
        return Preparation(runner)


class SimPO(WithoutReference):
    """The sigmoid loss, in which the chosen answer must lead by `simpo_gamma`."""

    def pair_losses(self, ops: Backend, chosen: Tensor, rejected: Tensor) -> Tensor:
        return super().pair_losses(ops, chosen - self.simpo_gamma, rejected)

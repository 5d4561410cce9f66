"""AdamW, with weight decay on matrices only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polyshard.core.kernels.updates import AdamStep
from polyshard.core.optim.optimizer import Optimizer, Slot, Update
from polyshard.core.parallel.parameter import Parameter


@dataclass(frozen=True)
class AdamW(Optimizer):
    name = "adamw"

    betas: tuple[float, float]
    eps: float
    weight_decay: float

    @classmethod
    def from_config(cls, train: Any) -> "AdamW":
        return cls((train.betas[0], train.betas[1]), train.eps, train.weight_decay)

    def state_names(self, parameter: Parameter) -> Sequence[str]:
        return "mean", "square"

    def scalars(self, update: Update, decays: bool = True) -> AdamStep:
        decay = self.weight_decay if decays else 0.0
        return AdamStep(update.number, update.lr, self.betas, self.eps, decay, update.grad_scale)

    def update(self, slots: Sequence[Slot], update: Update) -> None:
        for decays in (True, False):
            if chosen := [slot for slot in slots if (slot.weight.ndim > 1) == decays]:
                chosen[0].parameter.mesh.backend.adamw(
                    [slot.weight for slot in chosen],
                    [slot.grad for slot in chosen],
                    [slot.state["mean"] for slot in chosen],
                    [slot.state["square"] for slot in chosen],
                    self.scalars(update, decays),
                )

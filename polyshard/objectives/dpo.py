"""Direct preference optimisation, and the choice among its losses by `train.loss_type`."""

from __future__ import annotations

from typing import Any

from polyshard.core.errors import InputError
from polyshard.objectives.orpo import ORPO
from polyshard.objectives.preference import Preference
from polyshard.objectives.preference_losses import IPO, Hinge, SimPO

VARIANTS: dict[str, type[Preference]] = {"ipo": IPO, "hinge": Hinge, "simpo": SimPO, "orpo": ORPO}


class DPO(Preference):
    """DPO with the sigmoid loss. A subclass may define another, in `pair_losses`."""

    @classmethod
    def from_config(cls, train: Any) -> Any:
        if cls is DPO and train.loss_type in VARIANTS:
            return VARIANTS[train.loss_type].from_config(train)
        return super().from_config(train)

    def check(self) -> None:
        super().check()
        if self.loss_type in VARIANTS:
            raise InputError(
                f"loss_type has no effect on {type(self).__name__}, which defines its own loss; "
                'set objective to "dpo", or leave it out'
            )

"""Dynamic loss scaling, which keeps fp16's gradients within its range."""

from collections.abc import Mapping
from typing import Any

FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_PATIENCE = 1000  # updates without an overflow, after which it doubles


class LossScaler:
    """In any other precision the scale stays at 1."""

    def __init__(self, precision: str) -> None:
        self.is_on = precision == "fp16"
        self.scale, self.calm_updates = FIRST_LOSS_SCALE if self.is_on else 1.0, 0

    def back_off(self) -> bool:
        """After an overflow, halve the scale. Returns whether it could still be lowered."""
        if can := self.scale > 1:
            self.scale, self.calm_updates = self.scale / 2, 0
        return can

    def note_update(self) -> None:
        self.calm_updates += 1
        if self.is_on and self.calm_updates >= LOSS_SCALE_PATIENCE:
            self.scale, self.calm_updates = self.scale * 2, 0

    def state(self) -> dict[str, Any] | None:
        return {"scale": self.scale, "calm_updates": self.calm_updates} if self.is_on else None

    def restore(self, state: Mapping[str, Any] | None) -> None:
        if self.is_on and state:
            self.scale, self.calm_updates = state["scale"], state["calm_updates"]

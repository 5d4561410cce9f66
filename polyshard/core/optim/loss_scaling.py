"""Dynamic loss scaling, which keeps fp16's gradients within its range."""

from collections.abc import Mapping
from typing import Any

FIRST_LOSS_SCALE = 2.0**16
LOSS_SCALE_PATIENCE = 1000  # updates without an overflow, after which it doubles


class LossScaler:
    """The factor by which the loss is multiplied. In any precision but fp16 it stays at 1."""

    def __init__(self, precision: str) -> None:
        self.is_on = precision == "fp16"
        self.scale = FIRST_LOSS_SCALE if self.is_on else 1.0
        self.steps_since_overflow = 0  # or since the scale last doubled

    def back_off(self) -> bool:
        """Halve the scale after an overflow. Return False if it is already at its least."""
        if self.scale <= 1:
            return False
        self.scale /= 2
        self.steps_since_overflow = 0
        return True

    def note_update(self) -> None:
        self.steps_since_overflow += 1
        if self.is_on and self.steps_since_overflow >= LOSS_SCALE_PATIENCE:
            self.scale *= 2
            self.steps_since_overflow = 0

    def state(self) -> dict[str, Any] | None:
        """Return the entry for a checkpoint, whose format fixes its keys."""
        if not self.is_on:
            return None
        return {"scale": self.scale, "calm_updates": self.steps_since_overflow}

    def restore(self, state: Mapping[str, Any] | None) -> None:
        if self.is_on and state:
            self.scale = state["scale"]
            self.steps_since_overflow = state["calm_updates"]

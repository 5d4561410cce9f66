"""Learning-rate schedules."""

from __future__ import annotations

import math
from collections.abc import Callable

# The share of the peak rate, given the share of the steps after warm-up that are done.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "wsd": lambda done: min(1.0, (1 - done) / 0.2),  # stable, then linear over the last fifth
}


def learning_rate(
    schedule: str, peak: float, step: int, warmup: int, steps: int, least: float = 0
) -> float:
    """Return the rate of `step`, counted from 1. Neither the first nor the last has a rate of 0."""
    if step <= warmup:
        return peak * step / warmup
    return least + (peak - least) * _DECAYS[schedule]((step - 1 - warmup) / (steps - warmup))

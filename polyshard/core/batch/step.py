"""The settings that all micro-batches of one step share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from polyshard.core.backend import Tensor


class Loss(Protocol):
    """The part of an objective that a model's head calls."""

    @property
    def reports(self) -> tuple[str, ...]:
        """The names of the metrics that `loss` gives to `Batch.report`."""

    def loss(self, head: Any, hidden: Tensor, batch: Any) -> Tensor:
        """Return a micro-batch's summed loss, as a scalar, from the head and its input."""


class Largest(str):
    """The name of a report of which a step keeps the largest value, with no sum or division."""


class Balancing(NamedTuple):
    """A request that routers report their load and their balancing loss."""

    weight: float  # of that loss
    terms: int  # that it is a mean over: the step's documents times the layers with experts


@dataclass(frozen=True, kw_only=True)
class Step:
    seed: int = 0
    number: int = 0
    objective: Loss | None = None  # for batches with targets. By default, the head's own loss
    # Computes the last block's result from (head, hidden, batch), in place of a loss or logits.
    readout: Callable[[Any, Tensor, Any], Tensor] | None = None
    count: int = 1  # the one divisor of the loss, over all micro-batches and replicas
    dropout: Literal["portable", "native", "off"] = "portable"
    one_backward: bool = False  # no graph is kept for a second, so a pass may reuse what it saved
    as_base_model: bool = False  # whether to compute without what a conversion has added to train
    balancing: Balancing | None = None

"""The record of what a model allows, and the refusals that follow from it."""

from __future__ import annotations

from dataclasses import dataclass

from polyshard.core.backend import Shape
from polyshard.core.errors import InputError
from polyshard.core.parallel.layout import Layout


@dataclass(frozen=True)
class Traits:
    """The facts about a model that its spec does not state. A reason is a clause, or None."""

    outputs: int  # in each row of the head's output
    per_document: bool = False  # whether that has a row for each document, and not for each token
    has_lm_head: bool = True
    sees_ahead: bool = False  # whether some of its attention is not causal
    recurs: bool = False  # whether it has a recurrent layer
    shifts_labels: bool = True  # whether a token predicts the next token's label
    against_cp: str | None = None
    against_sequence: str | None = None
    against_cache: str | None = None
    # Whether a block that mixes tokens reads positions, and so may take 0 for a document's start.
    mixes_by_position: bool = False
    tokenless: frozenset[Shape] = frozenset()  # of the tensors without tokens that `enter` is given

    def check_layout(self, layout: Layout) -> None:
        """Refuse a layout that divides the tokens where the model needs them together."""
        if layout.cp > 1 and self.against_cp:
            instead = "" if self.against_sequence else ", and use tp with sequence parallelism"
            raise InputError(
                f"cp is {layout.cp}, and context parallelism cannot serve this model, since "
                f"{self.against_cp}; leave cp out{instead}"
            )
        if layout.sequence and layout.tp > 1 and self.against_sequence:
            raise InputError(
                f"sequence parallelism cannot serve this model, since {self.against_sequence}; "
                "set sequence to false"
            )

    def check_predicts_next(self, what: str) -> None:
        """Refuse `what`, unless each token's output is a distribution over the next token."""
        if self.sees_ahead:
            reason = "its attention is not causal, so each token sees those after it"
        elif not (self.has_lm_head and self.shifts_labels):
            reason = "its head does not predict the next token"
        else:
            return
        raise InputError(f"this model cannot {what}, since {reason}; call it for its logits")

"""The choice of a model's head, which is apart from the family of its body."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from polyshard.core.backend import Shape
from polyshard.core.batch.batch import Batch
from polyshard.core.nn.document_heads import ScoreHead
from polyshard.core.nn.label_losses import Problem
from polyshard.core.nn.lm_head import LMHead
from polyshard.core.pipeline.placement import Block


@dataclass(frozen=True)
class Body:
    """The facts that a family states for any head. Each kind of head uses those that it needs."""

    width: int
    std: float  # of the head's initial weights
    vocab_size: int
    tied_to: str | None  # the embedding's path, if logits are computed with its weight
    padding: int | None  # the token whose embedding starts as zeros
    logit_scale: float
    logit_cap: float | None
    logit_bias: bool


class HeadChoice(ABC):
    """A kind of head with its settings. It makes the last block of a model of any family."""

    path: ClassVar[str]  # of its module in the model
    class_endings: ClassVar[tuple[str, ...]]  # of the names of transformers' models that have it

    @abstractmethod
    def block(self, body: Body) -> Block:
        """Return the block that reads "hidden" and writes "output", with a `Head` as its module."""


@dataclass(frozen=True)
class LanguageModelling(HeadChoice):
    """The head that gives each token logits over the vocabulary."""

    path = "lm_head"
    class_endings = "ForCausalLM", "LMHeadModel", "Generation"

    def block(self, body: Body) -> Block:
        zero_row = None
        if body.tied_to is not None and body.padding is not None:
            # A tied weight's copy on another stage must start as the embedding does.
            zero_row = body.padding % body.vocab_size
        build = partial(
            LMHead,
            width=body.width,
            vocab_size=body.vocab_size,
            std=body.std,
            scale=body.logit_scale,
            cap=body.logit_cap,
            bias=body.logit_bias,
            zero_row=zero_row,
        )

        def shape(batch: Batch) -> Shape:
            return (batch.tokens, body.vocab_size) if batch.targets is None else ()

        return Block(
            self.path,
            build,
            reads=("hidden", "batch"),
            writes="output",
            shape=shape,
            cost=body.width * body.vocab_size,
            stored_as=body.tied_to,
        )


@dataclass(frozen=True)
class SequenceClassification(HeadChoice):
    """The head that gives each document some scores, as a classifier or a reward model has."""

    labels: int
    pad_token_id: int | None
    problem_type: Problem | None

    path = "score"
    class_endings = ("ForSequenceClassification",)

    def block(self, body: Body) -> Block:
        build = partial(
            ScoreHead,
            width=body.width,
            labels=self.labels,
            std=body.std,
            pad_token_id=self.pad_token_id,
            problem_type=self.problem_type,
        )

        def shape(batch: Batch) -> Shape:
            return (batch.per_document.tokens, self.labels) if batch.targets is None else ()

        return Block(self.path, build, reads=("hidden", "batch"), writes="output", shape=shape)

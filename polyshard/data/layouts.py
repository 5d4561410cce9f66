"""The layouts that a row may have: which column holds its prompt, and which hold its answers."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

MASKS = ("completion_mask", "assistant_masks", "loss_mask")
BESIDE_IDS = ("labels", "position_ids", "attention_mask", "seq_lengths", *MASKS)
CHATS = ("messages", "conversations", "conversation")
PAIR = ("chosen", "rejected")

# These columns mean the same in every layout that has a prompt or turns.
FOR_CHATS = ("system", "history", "tools", "chat_template_kwargs")
DETAILS = ("input", "context")  # each follows the request, after an empty line
SHARED = (*FOR_CHATS, *DETAILS)

# A pair with no prompt is refused if one of these columns seems to hold it.
LIKELY_PROMPTS = ("question", "instruction", "query", "problem", *DETAILS)


class Kind(Enum):
    """The kind of content that a layout's columns hold."""

    IDS = auto()  # token ids, which are used as they are
    DOCUMENT = auto()  # a text with no prompt
    CONTINUATION = auto()  # answers that follow their prompt as plain text, except among chats
    INSTRUCTION = auto()  # a request and answers in text, which are a chat if there is a template
    TURNS = auto()  # lists of messages


class Layout(NamedTuple):
    """The names of a row's prompt and answer columns, and the kind of content in them."""

    prompt: str | None  # None if each answer includes its prompt
    answers: tuple[str, ...]  # none if the row is only a prompt
    kind: Kind

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that a row must have."""
        return (self.prompt, *self.answers) if self.prompt else self.answers

    @property
    def read(self) -> tuple[str, ...]:
        """The columns that are read, including the optional ones."""
        if self.kind is Kind.DOCUMENT or (self.kind is Kind.IDS and len(self.answers) == 2):
            return self.columns
        return (*self.columns, *(BESIDE_IDS if self.kind is Kind.IDS else SHARED))

    @property
    def watched(self) -> tuple[str, ...]:
        """Columns that are never learned from, but can show that a row is being misread."""
        if self.answers == PAIR:
            return LIKELY_PROMPTS
        if self in DOUBTFUL_PROMPTS:
            return ("prompt", "text", *LIKELY_PROMPTS)
        return PAIR if self.kind is Kind.TURNS else ()


IDS = Layout(None, ("input_ids",), Kind.IDS)
DOCUMENT = Layout(None, ("text",), Kind.DOCUMENT)
# A row has the first layout whose columns it fills, in the table that its objective reads.
EXAMPLES = (
    IDS,
    Layout(None, ("messages",), Kind.TURNS),  # OpenAI, TRL and ms-swift
    Layout("prompt", ("completion",), Kind.CONTINUATION),  # TRL
    Layout("source", ("target",), Kind.CONTINUATION),
    DOCUMENT,
    Layout(None, ("conversations",), Kind.TURNS),  # ShareGPT
    Layout(None, ("conversation",), Kind.TURNS),
    Layout("instruction", ("output",), Kind.INSTRUCTION),  # Alpaca
    Layout("instruction", ("response",), Kind.INSTRUCTION),  # Dolly
    Layout("query", ("response",), Kind.INSTRUCTION),  # ms-swift
)
WHOLE_ANSWERS = Layout(None, PAIR, Kind.CONTINUATION)  # their common start is the prompt
# LLaMA-Factory's older pairs have both answers in one column, as a list with the chosen one first.
RANKED = Layout("instruction", ("output",), Kind.INSTRUCTION)
PAIRS = (
    Layout("prompt", PAIR, Kind.CONTINUATION),  # TRL
    Layout("messages", PAIR, Kind.TURNS),
    Layout("conversations", PAIR, Kind.TURNS),  # LLaMA-Factory
    Layout("conversation", PAIR, Kind.TURNS),
    Layout("instruction", PAIR, Kind.INSTRUCTION),  # LLaMA-Factory
    WHOLE_ANSWERS,  # TRL
    Layout("input", ("preferred_output", "non_preferred_output"), Kind.INSTRUCTION),  # OpenAI
    Layout(None, ("messages", "rejected_messages"), Kind.TURNS),  # ms-swift, as are the next three
    Layout(None, ("messages", "rejected_response"), Kind.TURNS),
    Layout("query", ("response", "rejected_response"), Kind.INSTRUCTION),
    Layout("instruction", ("output", "rejected_response"), Kind.INSTRUCTION),
    RANKED,
)
# TRL's RewardTrainer also takes each whole document as token ids.
COMPARISONS = (Layout(None, ("chosen_ids", "rejected_ids"), Kind.IDS), *PAIRS)
# Without an answer beside them, these columns may as well say where a row is from, or add to it.
DOUBTFUL_PROMPTS = (Layout("source", (), Kind.CONTINUATION), Layout("input", (), Kind.INSTRUCTION))
# Generation reads every row. A text comes after the prompts, since beside one it holds the answer.
PROMPTS = (
    *(layout for layout in COMPARISONS if layout is not RANKED),
    *(layout for layout in EXAMPLES if layout is not DOCUMENT),
    Layout("prompt", (), Kind.CONTINUATION),
    Layout("instruction", (), Kind.INSTRUCTION),
    Layout("query", (), Kind.INSTRUCTION),
    DOCUMENT,
    *DOUBTFUL_PROMPTS,
)
LABEL_COLUMNS = ("label", "labels")  # the first that is filled has a row's label
BESIDE_LABELLED = (*LABEL_COLUMNS, "text_pair")

NAMES = tuple(dict.fromkeys(name for layout in (*EXAMPLES, *PAIRS) for name in layout.read))
# The columns that data.columns can rename.
RENAMEABLE = tuple(dict.fromkeys([*NAMES, *COMPARISONS[0].columns, *BESIDE_LABELLED, "margin"]))
ALWAYS_TURNS = (*CHATS, "rejected_messages")
TEXT_OR_TURNS = (
    "prompt",
    "completion",
    *PAIR,
    "input",  # where it is the prompt
    "preferred_output",
    "non_preferred_output",
    "rejected_response",
)

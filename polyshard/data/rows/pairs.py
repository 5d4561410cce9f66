"""Pairs for DPO: two documents, which are the prompt with each of its answers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.batch.sample import IGNORE, shift
from polyshard.core.errors import InputError
from polyshard.data.layouts import PAIR
from polyshard.data.messages import EMPTY_ANSWER, Conversation, Note
from polyshard.data.rows.forms import Dialogue, Text
from polyshard.data.rows.framing import Framing, PendingRow
from polyshard.data.rows.prompts import GIVE_A_PROMPT
from polyshard.data.token_rows import Document
from polyshard.tokenization.tokenizer import Encoded, common_length

_NO_TOKENS = "row(s) dropped because an answer has no tokens"


def pair_of(form: Text | Dialogue, framing: Framing, note: Note) -> PendingRow:
    """Prepare a pair for tokenising. The prompt is also tokenised alone, to locate the answers."""
    note = cache(note)  # both answers may give the same note
    if isinstance(form, Dialogue):
        return _from_dialogue(form, framing, note)
    prompt = form.prompt or ""
    if not prompt.strip():
        if framing.has_encoder:
            raise InputError(f"has no prompt for the encoder to read; {GIVE_A_PROMPT}")
        note("row(s) with no prompt")
    elif all(answer.startswith(prompt) for answer in form.answers):
        note("row(s) whose answers both repeat the prompt, which is then read twice")
    if not all(answer.strip() for answer in form.answers):
        note(EMPTY_ANSWER)

    def with_source(source: Encoded, *answers: Encoded) -> list[Document]:
        documents = [framing.with_source(source[0], ids) for ids, _ in answers]
        if all(len(document.ids) for document in documents):
            return documents
        note(_NO_TOKENS)
        return []

    def continued(start: Encoded, *texts: Encoded) -> list[Document]:
        wholes = [framing.with_start_and_end(ids) for ids, _ in texts]
        return _documents(framing.tokenizer.opened(start[0]), wholes, note)

    if framing.has_encoder:
        return PendingRow([prompt, *form.answers], with_source)
    return PendingRow([prompt, *(prompt + answer for answer in form.answers)], continued)


def _from_dialogue(form: Dialogue, framing: Framing, note: Note) -> PendingRow:
    texts = []
    for name, answer in zip(PAIR, form.answers, strict=True):
        roles = {turn["role"] for turn in answer}
        if "assistant" not in roles:
            raise InputError(f"{name} has no assistant's turn after the prompt; add one")
        if len(roles) > 1:
            note("row(s) with a user's or a tool's turn in an answer, which counts as part of it")
        messages = [*form.prompt, *answer]
        turns = range(len(form.prompt), len(messages))
        conversation = Conversation.of(messages, form.options, turns, note)
        texts.append(framing.locator.with_prompt(conversation, len(answer)))
    (prompt, chosen), (_, rejected) = texts

    def finish(start: Encoded, *wholes: Encoded) -> list[Document]:
        return _documents(start[0], [ids for ids, _ in wholes], note)

    return PendingRow([prompt, chosen, rejected], finish)


def _documents(prompt: Array, wholes: Sequence[Array], note: Note) -> list[Document]:
    """Return the chosen and the rejected document, or neither if one has nothing to predict.

    Both answers begin at the first token where either whole differs from the prompt.
    """
    start = min(common_length(prompt.tolist(), ids.tolist()) for ids in wholes)
    if not start:
        cause, fix = "has no prompt", GIVE_A_PROMPT
        if len(prompt):
            cause = "has a prompt whose only token merges with an answer"
            fix = "give a longer prompt, or begin the answers with a space"
        raise InputError(f"{cause}, so nothing predicts an answer's first token; {fix}")
    if start == min(map(len, wholes)):
        note(_NO_TOKENS)
        return []
    if start < len(prompt):
        note(
            "row(s) whose prompt has other tokens once an answer follows (the answers begin at "
            "the first token that differs)"
        )
    return [
        Document(ids, shift(np.where(np.arange(len(ids)) < start, IGNORE, ids))) for ids in wholes
    ]

"""Rows as whole documents without targets, for a head that has one prediction for each.

The tokens are those that transformers' tokenizer gives, since that is how the model will be used.
"""

from __future__ import annotations

import numpy as np

from polyshard.core.errors import InputError
from polyshard.data.messages import Conversation, Note
from polyshard.data.rows.examples import EMPTY
from polyshard.data.rows.forms import Dialogue, Text
from polyshard.data.rows.framing import Framing, PendingRow
from polyshard.data.token_rows import Document, without_targets
from polyshard.tokenization.tokenizer import Encoded


def prepare_comparison(form: Text | Dialogue, framing: Framing) -> PendingRow:
    """Prepare a pair's two documents as TRL's RewardTrainer makes them."""
    if isinstance(form, Dialogue):
        return PendingRow(_rendered(form, framing), _as_documents)
    end = str(framing.tokenizer.chat.special.get("eos_token") or "")
    texts = [((form.prompt or "") + answer).removesuffix(end) + end for answer in form.answers]
    before, after = framing.tokenizer.edges

    def finish(*encoded: Encoded) -> list[Document]:
        sequences = [np.array([*before, *ids.tolist(), *after], np.int64) for ids, _ in encoded]
        if not all(map(len, sequences)):
            raise InputError("has an answer with no tokens and no prompt; remove the row")
        return list(map(without_targets, sequences))

    return PendingRow(texts, finish)


def prepare_labelled(
    form: Text | Dialogue, second: str | None, framing: Framing, note: Note, limit: int | None
) -> PendingRow | None:
    """Prepare a row's document, or return None if the row is empty.

    `second` is the other text of a pair of texts. With a `limit`, the tokenizer truncates a longer
    text, or pair of texts.
    """
    if isinstance(form, Dialogue):
        if second is not None:
            raise InputError("has a text_pair beside a chat; write it into a message")
        if not form.prompt and not any(form.answers):
            note(EMPTY)
            return None
        return PendingRow(_rendered(form, framing), _as_documents)
    text = (form.prompt or "") + form.answers[0]
    if not (text + (second or "")).strip():
        note(EMPTY)
        return None
    ids, types, is_cut = framing.tokenizer.encode_whole(text, second, limit)
    if limit and is_cut:
        note(truncation_note(limit))
    document = without_targets(np.array(ids), {"token_type_ids": np.array(types)})
    return PendingRow((), lambda: [document])


def truncation_note(limit: int) -> str:
    return f"row(s) of over {limit:,} tokens truncated"


def _as_documents(*encoded: Encoded) -> list[Document]:
    return [without_targets(ids) for ids, _ in encoded]


def _rendered(form: Dialogue, framing: Framing) -> list[str]:
    """Return the text of the prompt with each answer, or of a chat that has no answer."""
    chats = [[*form.prompt, *answer] for answer in form.answers or [[]]]
    return [framing.locator.text_of(Conversation(chat, form.options, [])) for chat in chats]

"""Whether a model that is tuned on chats will end its answers."""

from __future__ import annotations

from polyshard.core.errors import InputError
from polyshard.data.samples import Dataset
from polyshard.models import Spec
from polyshard.tokenization.tokenizer import Tokenizer

_CLOSE_IT = (
    "name as data.chat_template one that ends an answer with {{ eos_token }}, or with another "
    "single token whose id you list in model.eos_token_id"
)


def check_stops(spec: Spec, tokenizer: Tokenizer | None, data: Dataset) -> None:
    """Refuse chats whose answers none of the model's end tokens follows."""
    ends = set(spec.end_tokens)
    chats = [tokens for tokens in data.sources if tokens.has_chats]
    if not tokenizer or all(ends.intersection(tokens.predicted.tolist()) for tokens in chats):
        return
    if ends.intersection(tokenizer.closing):  # though generation tags leave it without a loss
        return
    chat, closing = tokenizer.chat, (tokenizer.chat.closing or "").strip()
    if (token := _closing_token(tokenizer)) is not None:
        cause = f"token {token}, which model.eos_token_id leaves out"
        fix = f"set 'model.eos_token_id={sorted({*ends, token})}'"
    elif closing:
        cause = f"{closing!r}, which is no token of this tokenizer"
        fix = f"set data.tokenizer to the one that the template was written for, or {_CLOSE_IT}"
    else:
        cause, fix = "none of the model's end tokens", _CLOSE_IT
    raise InputError(
        f"the chat template of {chat.name} closes an answer with {cause}, so the model would not "
        f"learn to stop; {fix}"
    )


def _closing_token(tokenizer: Tokenizer) -> int | None:
    """Return a token after each answer that could serve as an end token."""
    if tokenizer.chat.lacking_end:
        return tokenizer.end_token
    closing = (tokenizer.chat.closing or "").strip()
    for token in tokenizer.closing:
        is_all_of_it = closing and tokenizer.spell([token], [])[0].strip() == closing
        if token in tokenizer.added or is_all_of_it:
            return token
    return None

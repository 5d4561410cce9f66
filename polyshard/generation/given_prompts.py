"""The prompts that a program gives: token ids, strings, lists of messages, or rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from polyshard.core.errors import InputError
from polyshard.data.columns import Row
from polyshard.data.messages import is_turn
from polyshard.data.prompt_rows import Form, Prompt, PromptReader
from polyshard.models.interface.model import Model
from polyshard.tokenization.tokenizer import Tokenizer


def is_token_ids(prompt: Any) -> bool:
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    return not (is_chat or isinstance(prompt, str | Mapping))


def read_prompts(
    model: Model, prompts: Sequence[Any], tokenizer: Tokenizer | None
) -> Iterator[Prompt]:
    """Yield the tokens of each prompt, which is read by itself."""
    reader = PromptReader(model.spec, tokenizer, media=model.media)
    for number, prompt in enumerate(prompts, 1):
        name = f"prompt {number}"
        if is_token_ids(prompt):
            ids = np.asarray(prompt) if np.isscalar(prompt) else model.ops.host(prompt)
            model.media.check_ids(ids, name)
            yield Prompt(ids, Form.IDS, name)
        else:
            yield reader.alone(_as_row(prompt, name), name)


def _as_row(prompt: Any, name: str) -> Row:
    if isinstance(prompt, str):
        return {"text": prompt}
    if not isinstance(prompt, Mapping):
        return {"messages": list(prompt)}
    row = {str(key): x.tolist() if hasattr(x, "tolist") else x for key, x in prompt.items()}
    if is_turn(row):
        raise InputError(
            f"{name} is one message; give each chat as a list of messages, as in [messages]"
        )
    return row

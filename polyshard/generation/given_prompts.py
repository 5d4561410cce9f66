"""The prompts that a program gives: token ids, strings, lists of messages, or rows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.data.columns import Columns, Row
from polyshard.data.layouts import PROMPTS
from polyshard.data.messages import is_turn
from polyshard.data.prompt_rows import PromptReader
from polyshard.data.tally import Tally, located
from polyshard.models.interface.model import Model
from polyshard.tokenization.tokenizer import Tokenizer


def is_token_ids(prompt: Any) -> bool:
    is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
    return not (is_chat or isinstance(prompt, str | Mapping))


def read_prompts(
    model: Model, prompts: Sequence[Any], tokenizer: Tokenizer | None
) -> tuple[list[Array], bool]:
    """Return the ids of each prompt, and whether any of them is a chat."""

    def rows(name: Path, tally: Tally) -> Iterator[tuple[int, Row]]:
        columns = Columns({}, tally, PROMPTS)
        for number, prompt in enumerate(prompts, 1):
            if not is_token_ids(prompt):
                with located(name, -number):
                    row = columns.pick(_as_row(prompt))
                yield -number, row

    try:
        read = list(PromptReader(model.spec, tokenizer).prompts([Path("prompts")], rows))
    except InputError as error:  # a program has no data.columns, and changes its own rows
        message = re.sub(r', as with data\.columns\.(\w+)="NAME"', r" to \1", str(error))
        raise InputError(re.sub(r'set data\.columns\.\w+="" to ', "", message)) from None
    texts = iter(read)
    arrays = [_array(model, x) if is_token_ids(x) else next(texts).ids for x in prompts]
    return arrays, any(prompt.is_chat for prompt in read)


def _array(model: Model, ids: Any) -> Array:
    return np.asarray(ids) if np.isscalar(ids) else model.ops.host(ids)


def _as_row(prompt: Any) -> Row:
    if isinstance(prompt, str):
        return {"text": prompt}
    if not isinstance(prompt, Mapping):
        return {"messages": list(prompt)}
    row = {str(key): x.tolist() if hasattr(x, "tolist") else x for key, x in prompt.items()}
    if is_turn(row):
        raise InputError("is one message; give each chat as a list of messages, as in [messages]")
    return row

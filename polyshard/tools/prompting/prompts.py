"""The command's prompts, which are all checked before the model loads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.models import Spec
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.tools.prompting.request import Request, check_text
from polyshard.weights.loading import check_has_row

Check: TypeAlias = Callable[[Array, str], object]  # refuses a prompt, which it is given a name for


@dataclass(frozen=True)
class Prompts:
    """The ids of the prompts, and what the command needs to know about them."""

    ids: Iterable[Array]
    count: int
    has_chats: bool
    summary: str = ""  # of a file, for the log
    digest: str = ""  # of a file's prompts, for ranks that have each read it to compare


def typed_prompts(request: Request, spec: Spec, tokenizer: Tokenizer, check: Check) -> Prompts:
    """Return the prompts of --prompt. A conversation has none yet, so "Hello" tries it out."""
    prompts = []
    for number, text in enumerate(request.prompts or ["Hello"], 1):
        name = f"prompt {number}"
        if not text:  # a start token or a template would hide it
            raise InputError(f"{name} is empty; give it some text")
        check_text(text, name)
        if request.chat:
            messages = [*request.system_messages, {"role": "user", "content": text}]
            ids = np.array(tokenizer.encode_chat(messages), np.int64)
        else:
            ids = tokenizer.closed(tokenizer.opened(tokenizer.ids_of(text)))
        check_has_row(spec, tokenizer, int(ids.max(initial=0)), name)
        check(ids, name)
        prompts.append(ids)
    return Prompts(prompts, len(prompts), request.chat)

"""A conversation, in which each line of input is the user's next message."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from polyshard.console import log, stderr
from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.group import Group
from polyshard.generation.settings import Generation
from polyshard.models import Spec
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.tools.prompting.request import Request, check_text
from polyshard.weights.loading import check_has_row

THINKING_SECONDS = 10**6  # how long the other ranks wait for the user's next message
_LONGEST_ANSWER = 512  # the default limit, in tokens
_BATCH = "to answer each line by itself, give --data FILE, or --data - for standard input"


def refuse_batch(request: Request) -> None:
    """Refuse a conversation whose input, or whose output, shows that a batch is meant."""
    if _is_typed():
        return
    cause = "the lines of standard input would be one conversation, where each sees those before"
    if request.as_json:
        raise InputError(f"{cause}; {_BATCH}")
    with suppress(AttributeError, OSError):  # there is no input, or it has no descriptor
        if stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode):
            raise InputError(f"{cause}; {_BATCH}, or for one conversation pipe the file from cat")


def converse(
    world: Group,
    spec: Spec,
    tokenizer: Tokenizer,
    messages: list[dict[str, str]],
    settings: Generation,
    answer: Callable[[Array, Generation], str],
) -> None:
    """Go on from `messages` until the input ends. `answer` returns its text on rank 0."""
    ids: list[int] = []  # the conversation so far, on rank 0. Empty once the input has ended

    def listen() -> None:
        ids.clear()
        text = _next_message() if world.rank == 0 else None
        if text:
            messages.append({"role": "user", "content": text})
            ids.extend(tokenizer.encode_chat(messages))
            check_has_row(spec, tokenizer, max(ids, default=0), "the conversation")
            spec.check_length(len(ids), "the length of the conversation")

    if world.rank == 0 and _is_typed():
        log("Type a message and press Enter. Ctrl-D ends the conversation.")
    elif world.rank == 0:
        log(f"The lines of input are one conversation; {_BATCH}.")
    while True:
        world.together(listen)
        prompt = np.array(world.exchange(ids)[0])
        if not len(prompt):
            return
        most = min(settings.max_new_tokens or _LONGEST_ANSWER, spec.longest - len(prompt) + 1)
        limited = settings.model_copy(update={"max_new_tokens": most})
        limited.budget(spec, prompt, "the conversation")
        messages.append({"role": "assistant", "content": answer(prompt, limited)})


def _is_typed() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def _next_message() -> str | None:
    """Return the next line of input that is not blank, or nothing at the end of the input."""
    while sys.stdin:
        if _is_typed():
            stderr.print("> ", end="")
        try:
            line = sys.stdin.readline()
        except UnicodeError:
            line = "\udcff"
        if not line or line.strip():
            check_text(line, "the message")
            return line.rstrip("\r\n")
    return None

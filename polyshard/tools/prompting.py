"""`polyshard generate`: from text prompts to printed continuations, as every rank runs it."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import model_validator

from polyshard.console import log, plain, stderr
from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.job import Job
from polyshard.data.formats.text import NOT_TEXT
from polyshard.generation.decoding import stream
from polyshard.generation.settings import Generation
from polyshard.launch import launcher
from polyshard.models import Spec
from polyshard.models.encoder_decoder.spec import EncoderDecoderSpec
from polyshard.models.interface.model import Model
from polyshard.storage.hub import pin
from polyshard.tokenization import auto_tokenizer
from polyshard.tokenization.tokenizer import Tokenizer
from polyshard.training.config import ModelRequest
from polyshard.training.run import check_model
from polyshard.weights.loading import (
    check_has_row,
    load_store,
    load_tokenizer,
    open_store,
    tokenizer_for,
    with_end_tokens,
)

_LONGEST_ANSWER = 512  # the default limit, in tokens, on an answer in a conversation
_THINKING_SECONDS = 10**6  # how long the other ranks wait for the user's next message
# The end of a text that later tokens may change: part of a character, or a space that some
# tokenizers remove before punctuation and contractions.
_UNSETTLED = re.compile(r"( (n'?|'[rv]?)?|\N{REPLACEMENT CHARACTER})*\Z")


def start(request: Request) -> None:
    """Generate in this process if it is a rank of the request's layout, or else on local ranks."""
    is_rank = launcher.is_rank(request.layout)
    prompting = Prompting.prepare(request)  # finds mistakes before any rank starts
    if is_rank:
        prompting.run()
    else:
        launcher.run_on_ranks(
            _generate_on_rank, request, ranks=request.layout.size, reads_input=not request.prompts
        )


def _generate_on_rank(request: Request) -> None:
    auto_tokenizer.imports_torch = False
    Prompting.prepare(request).run()


class Request(ModelRequest):
    """The options of `polyshard generate`."""

    prompts: list[str]
    generation: Generation
    tokenizer: str | None
    chat: bool
    as_json: bool
    system: str | None = None

    @model_validator(mode="after")
    def _has_work(self) -> Request:
        if not self.chat and self.system is not None:
            raise InputError("--system has no effect; add --chat")
        if not self.chat and not self.prompts:
            raise InputError("there is nothing to continue; give --prompt, or --chat to converse")
        return self

    @property
    def system_messages(self) -> list[dict[str, str]]:
        """The messages that open a chat: the system message, if there is one."""
        if self.system is None:
            return []
        return [{"role": "system", "content": _checked_text(self.system, "--system")}]


@dataclass(frozen=True)
class Prompting:
    """A request, checked against its model and layout. Needs no framework and no ranks."""

    request: Request
    spec: Spec  # the model's, with the tokenizer's end tokens added to its own
    tokenizer: Tokenizer
    prompts: list[Array]

    @classmethod
    def prepare(cls, request: Request) -> Prompting:
        store = check_model(request)
        tokenizer = tokenizer_for(store, request.tokenizer) or load_tokenizer(store.source)
        turn_end = tokenizer.turn_end if request.chat else None
        spec = with_end_tokens(store.spec(), tokenizer.end_token, turn_end)
        prompts = []
        # A conversation has no prompt yet, so "Hello" tries out the chat template.
        for number, text in enumerate(request.prompts or ["Hello"], 1):
            if not text:  # a start token or a template would hide it
                raise InputError(f"prompt {number} is empty; give it some text")
            turn = {"role": "user", "content": _checked_text(text, f"prompt {number}")}
            if request.chat:
                messages = [*request.system_messages, turn]
                prompts.append(np.array(tokenizer.encode_chat(messages), np.int64))
            else:
                prompts.append(tokenizer.closed(tokenizer.opened(_ids(tokenizer, text))))
            check_has_row(spec, tokenizer, int(prompts[-1].max(initial=0)), f"prompt {number}")
        settings = request.generation.with_stored(store.generation_defaults, spec)
        settings.check(spec)
        for number, prompt in enumerate(prompts, 1):
            settings.budget(spec, prompt, f"prompt {number}")
        return cls(request, spec, tokenizer, prompts)

    def run(self) -> None:
        """Load the model, and continue the prompts or hold a conversation, on every rank."""
        request = self.request
        job = None if request.prompts else replace(Job.current(), timeout=_THINKING_SECONDS)
        mesh = request.join(request.layout, job)
        request.show_logs(mesh)
        store = open_store(pin(request.model, request.revision), mesh.world, request.base)
        model = load_store(store, mesh, precision=request.precision)
        store.release()
        ends = {"end_tokens": request.generation.ends(self.spec) or None}
        settings = request.generation.model_copy(update=ends)
        settings = settings.with_stored(model.generation_defaults, self.spec)
        if request.prompts:
            self._answer(model, self.prompts, settings)
        else:
            self._converse(model, settings)

    def _answer(self, model: Model, prompts: Sequence[Array], settings: Generation) -> list[str]:
        """Generate, and on rank 0 print and return the new texts. Other ranks return empty ones."""
        tokens = ((t.row, t.id, bool(t.finish)) for t in stream(model, prompts, settings))
        if model.mesh.rank > 0:
            return ["" for _ in tokens]
        continues = not self.request.chat and not isinstance(self.spec, EncoderDecoderSpec)
        context = _ids(self.tokenizer, "a").tolist() if continues else []
        contexts = [context] * len(prompts)
        return print_continuations(
            tokens, self.tokenizer, contexts, self.spec.end_tokens, as_json=self.request.as_json
        )

    def _converse(self, model: Model, settings: Generation) -> None:
        world = model.mesh.world
        messages = self.request.system_messages
        ids: list[int] = []  # the conversation so far, on rank 0. Empty once the input has ended

        def listen() -> None:
            ids.clear()
            text = _next_message() if world.rank == 0 else None
            if text:
                messages.append({"role": "user", "content": text})
                ids.extend(self.tokenizer.encode_chat(messages))
                check_has_row(self.spec, self.tokenizer, max(ids, default=0), "the conversation")
                self.spec.check_length(len(ids), "the length of the conversation")

        if world.rank == 0 and sys.stdin and sys.stdin.isatty():
            log("Type a message and press Enter. Ctrl-D ends the conversation.")
        while True:
            world.together(listen)
            prompt = world.exchange(ids)[0]
            if not prompt:
                return
            room = self.spec.longest - len(prompt) + 1
            most = {"max_new_tokens": min(settings.max_new_tokens or _LONGEST_ANSWER, room)}
            texts = self._answer(model, [np.array(prompt)], settings.model_copy(update=most))
            messages.append({"role": "assistant", "content": texts[0]})


def _ids(tokenizer: Tokenizer, text: str) -> Array:
    return tokenizer.encode_batch([text], [()])[0][0].astype(np.int64)


def _checked_text(text: str, what: str) -> str:
    """Return `text`, or refuse it if it is not valid UTF-8. `what` names it in the error."""
    if NOT_TEXT.search(text):
        raise InputError(f"{what} has bytes that are not UTF-8; retype it")
    return text


def _next_message() -> str | None:
    """Return the next line of input that is not blank, or nothing at the end of the input."""
    while sys.stdin:
        if sys.stdin.isatty():
            stderr.print("> ", end="")
        try:
            line = sys.stdin.readline()
        except UnicodeError:
            line = "\udcff"
        if not line or line.strip():
            return _checked_text(line.rstrip("\r\n"), "the message")
    return None


def print_continuations(
    tokens: Iterable[tuple[int, int, bool]],
    tokenizer: Tokenizer,
    contexts: Sequence[list[int]],
    ends: Sequence[int] = (),
    *,
    as_json: bool,
) -> list[str]:
    """Print the continuations in the prompts' order, and return them.

    `tokens` yields a prompt's index, its next token, and whether that is its last. The first
    unfinished continuation is printed as it grows, and later ones wait for their turn. Each is
    decoded after its context, since some tokenizers drop the first space of a text.
    """
    ids: list[list[int]] = [[] for _ in contexts]

    def text(i: int) -> str:
        new = [token for token in ids[i] if token not in ends]
        before, whole = tokenizer.decode(contexts[i]), tokenizer.decode(contexts[i] + new)
        return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new)

    def show(text: str, end: str) -> None:
        print(plain(text) if sys.stdout.isatty() else text, end=end, flush=True)

    finished = set()
    turn = 0  # the index of the continuation that is being printed
    shown = 0  # how many of its characters are printed
    for index, token, is_last in tokens:
        ids[index].append(token)
        if is_last:
            finished.add(index)
        while turn in finished:
            row = {"ids": ids[turn], "text": text(turn)}
            show(json.dumps(row) if as_json else text(turn)[shown:], "\n")
            turn, shown = turn + 1, 0
        if index == turn and not as_json:
            settled = _UNSETTLED.sub("", text(turn))
            show(settled[shown:], "")
            shown = max(shown, len(settled))
    return [text(i) for i in range(len(ids))]

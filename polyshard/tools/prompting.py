"""`polyshard generate`: from text prompts to printed continuations, as every rank runs it."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polyshard.console import plain, show_logs
from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.data.text import NOT_TEXT
from polyshard.generation.decoding import Generation, stream
from polyshard.training.config import ModelRequest
from polyshard.training.run import check_model
from polyshard.weights.stored import load, load_tokenizer, tokenizer_for
from polyshard.weights.tokenizer import Tokenizer


class Request(ModelRequest):
    prompts: list[str]
    generation: Generation
    tokenizer: str | None
    chat: bool


@dataclass(frozen=True)
class Prompting:
    """A request, checked against its model and layout. Needs no framework and no ranks."""

    request: Request
    tokenizer: Tokenizer
    prompts: list[Array]

    @classmethod
    def prepare(cls, request: Request) -> Prompting:
        store, prompts = check_model(request), []
        tokenizer = tokenizer_for(store.source, request.tokenizer) or load_tokenizer(store.source)
        for number, text in enumerate(request.prompts, 1):
            if not text:  # a start token or a template would hide it
                raise InputError(f"prompt {number} is empty; give it some text")
            if NOT_TEXT.search(text):
                raise InputError(f"prompt {number} has bytes that are not UTF-8; retype it")
            turn = [{"role": "user", "content": text}]
            ids = tokenizer.encode_chat(turn) if request.chat else tokenizer.encode(text)
            prompts.append(np.array(ids, np.int64))
        request.generation.budgets(store.spec(), prompts)
        return cls(request, tokenizer, prompts)

    def run(self) -> None:
        request = self.request
        mesh = request.join(request.layout)
        if mesh.rank == 0:
            show_logs()
        model = load(request.model, mesh, precision=request.precision, revision=request.revision)
        tokens = stream(model, self.prompts, request.generation)
        if mesh.rank == 0:
            continues = not request.chat and not model.spec.has_encoder
            contexts: list[list[int]] = [
                prompt[-4:].tolist() if continues else [] for prompt in self.prompts
            ]
            ends = model.spec.end_tokens
            print_continuations(tokens, self.tokenizer, contexts, ends, as_json=request.as_json)
        else:
            for _ in tokens:
                pass


def print_continuations(
    tokens: Iterable[tuple[int, int, bool]],
    tokenizer: Tokenizer,
    contexts: Sequence[list[int]],
    ends: Sequence[int] = (),
    *,
    as_json: bool,
) -> None:
    """In the prompts' order: the first unfinished one as it grows, later ones in their turn.

    Each is decoded after its context, since some tokenizers drop the first space of a text.
    """
    ids: list[list[int]] = [[] for _ in contexts]

    def text(i: int) -> str:
        new = [token for token in ids[i] if token not in ends]
        before, whole = tokenizer.decode(contexts[i]), tokenizer.decode(contexts[i] + new)
        found = whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new)
        return plain(found) if sys.stdout.isatty() and not as_json else found

    finished, turn, shown = set(), 0, 0
    for index, token, is_last in tokens:
        ids[index].append(token)
        if is_last:
            finished.add(index)
        while turn in finished:
            row = {"ids": ids[turn], "text": text(turn)}
            print(json.dumps(row) if as_json else text(turn)[shown:], flush=True)
            turn, shown = turn + 1, 0
        if index == turn and not as_json:
            whole = text(turn).rstrip("\N{REPLACEMENT CHARACTER}")  # the rest of it is to come
            print(whole[shown:], end="", flush=True)
            shown = max(shown, len(whole))


if __name__ == "__main__":  # a rank that `polyshard generate` started
    Prompting.prepare(Request.model_validate_json(Path(sys.argv[1]).read_bytes())).run()

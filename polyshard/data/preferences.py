"""Preference rows for DPO, in TRL's layouts and others: a prompt, and two answers to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError
from polyshard.core.nn.batch import IGNORE, shift
from polyshard.data.answers import Answers
from polyshard.data.columns import (
    CHATS,
    FOR_TEMPLATE,
    PAIR,
    Columns,
    OtherKindOfRows,
    Row,
    brief,
    plain_name,
)
from polyshard.data.messages import (
    EMPTY_ANSWER,
    Message,
    as_turns,
    instruction_pair,
    note_template_columns,
    read_conversation,
    read_turns,
    text_of,
)
from polyshard.data.token_rows import Document
from polyshard.weights.tokenizer import common_length

Note: TypeAlias = Callable[[str], None]

NEEDS_PAIRS = 'train.objective="dpo" needs rows with the columns chosen and rejected'
NO_TOKENS = "row(s) dropped because an answer has no tokens"
_READ = (*PAIR, "prompt", "system", *FOR_TEMPLATE)
_LIKELY_PROMPTS = ("question", "instruction", "query", "problem", "input", "context")
_GIVE_A_PROMPT = 'add a prompt column, or name it, as with data.columns.prompt="NAME"'


class PreferenceColumns(Columns):
    """Beside the pair's own columns, it keeps those that may hold a prompt under another name."""

    kinds = {PAIR: (*_READ[2:], *CHATS, *_LIKELY_PROMPTS)}  # noqa: RUF012
    names = (*PAIR, *kinds[PAIR])
    lists = ()

    def missing(self, found: Sequence[str]) -> str:
        absent = [name for name in PAIR if name not in map(self.rename, found)]
        return (
            f"has no {' and no '.join(absent)} (it has {brief(list(found))}), and {NEEDS_PAIRS}; "
            f'add what is missing, or rename a column, as with data.columns.{absent[0]}="NAME"'
        )

    def check_objective(self, found: Sequence[str]) -> None:
        if not self.kind(names := [self.rename(key) for key in found]):
            is_half_a_pair = any(name in PAIR for name in names)
            is_other = not is_half_a_pair or self.renames.keys() - set(self.names)
            raise (OtherKindOfRows if is_other else InputError)(self.missing(found))

    def pick(self, row: Mapping[str, Any]) -> Row:
        keys = self._plan(tuple(row), ())
        picked = {name: as_turns(name, row[keys[name]]) for name in _READ[:3] if name in keys}
        picked = {name: row[key] for name, key in keys.items()} | picked
        for name in PAIR:
            if not isinstance(picked[name], str | list) or picked[name] == []:
                given = "null" if picked[name] is None else brief(picked[name])
                raise InputError(
                    f"{name} is {given}; give the answer as text in double quotes or as a list of "
                    "messages, or remove the row"
                )
        if not isinstance(picked.get("prompt"), str | list | None):
            raise InputError(f"prompt is {brief(picked['prompt'])}; give text, or messages")
        if plain_name(keys.get("prompt", "")) == "instruction" and picked.get("input"):  # Alpaca
            alpaca = {"instruction": picked["prompt"] or "", "input": picked["input"], "output": ""}
            picked["prompt"] = instruction_pair(alpaca)[0]
            self.tally.column(keys["input"], True)
        for name in CHATS:
            if not picked.get("prompt") and (turns := _open_turns(name, picked)):
                picked["prompt"] = turns
                self.tally.column(keys[name], True)
        kept = _READ if picked.get("prompt") else (*_READ, *_LIKELY_PROMPTS)
        return {
            name: "" if picked[name] is None else picked[name] for name in kept if name in picked
        }

    def _choose(self, keys: Sequence[str], nulls: Sequence[bool]) -> dict[str, str]:
        self.check_objective(keys)
        used = self.used([self.rename(key) for key in keys])
        plan: dict[str, str] = {}
        for key in keys:
            self.tally.column(key, (name := self.rename(key)) in _READ)
            if name in used and plan.setdefault(name, key) != key and name in _READ:
                raise InputError(
                    f"has two spellings of one column, {key!r} and {plan[name]!r}; keep one"
                )
        return plan


def _open_turns(name: str, row: Row) -> list[Message]:
    """The turns of a chat column, if they wait for an answer or end with the chosen one."""
    with suppress(InputError):  # a column that holds anything else is ignored
        if isinstance(given := as_turns(name, row.get(name)), list) and given:
            *earlier, last = turns = read_turns(given, "user", lambda _: None)
            if last["role"] != "assistant":
                return turns
            if [last] == read_turns(row["chosen"], "assistant", lambda _: None):
                return earlier
    return []


class Preference(NamedTuple):
    """The texts to tokenise. The prompt alone shows where the answers begin in the other two."""

    prompt: str
    chosen: str
    rejected: str


def is_chat(row: Row, can_chat: bool) -> bool:
    """A system column makes a chat of a text prompt, since only a template has a place for it."""
    has_turns = any(isinstance(row.get(name), list) for name in ("prompt", *PAIR))
    return has_turns or (can_chat and "system" in row and bool(row.get("prompt")))


def text_preference(row: Row, note: Note, has_encoder: bool) -> Preference:
    """Each answer comes after the prompt, unless an encoder reads that."""
    prompt, chosen, rejected = row.get("prompt", ""), row["chosen"], row["rejected"]
    if "prompt" not in row and not has_encoder:
        cut = _prompt_length(chosen, rejected)
        prompt, chosen, rejected = chosen[:cut], chosen[cut:], rejected[cut:]
    elif prompt.strip() and chosen.startswith(prompt) and rejected.startswith(prompt):
        note("row(s) whose answers both repeat the prompt, which is then read twice")
    _refuse_ignored_prompt(row, prompt)
    if not prompt.strip():
        if has_encoder:
            raise InputError(f"has no prompt for the encoder to read; {_GIVE_A_PROMPT}")
        note("row(s) with no prompt")
    if not (chosen.strip() and rejected.strip()):
        note(EMPTY_ANSWER)
    note_template_columns(row, note)
    if system := text_of("system", row.get("system", "")):
        prompt = f"{system}\n\n{prompt}"
    before = "" if has_encoder else prompt
    return Preference(prompt, before + chosen, before + rejected)


def chat_preference(row: Row, note: Note, template: Answers) -> Preference:
    prompt, *answers = _split_turns(row, note)
    texts = []
    for name, answer in zip(PAIR, answers, strict=True):
        roles = {turn["role"] for turn in answer}
        if "assistant" not in roles:
            raise InputError(f"{name} has no assistant's turn after the prompt; add one")
        if len(roles) > 1:
            note("row(s) with a user's or a tool's turn in an answer, which counts as part of it")
        conversation = read_conversation(row | {"prompt": prompt, "completion": answer}, note)
        texts.append(template.with_prompt(conversation, len(answer), note))
    return Preference(texts[0][0], texts[0][1], texts[1][1])


def _split_turns(row: Row, note: Note) -> tuple[list[Message], list[Message], list[Message]]:
    """The turns of the prompt, and those of each answer without it."""
    given = row.get("prompt", "")
    prompt = read_turns(given, "user", note)
    chosen, rejected = (
        read_turns(row[name] or [{"role": "assistant", "content": ""}], "assistant", note)
        for name in PAIR
    )
    is_whole = [answer[0]["role"] != "assistant" for answer in (chosen, rejected)]
    if is_whole[0] != is_whole[1]:
        whole, other = PAIR if is_whole[0] else PAIR[::-1]
        raise InputError(
            f"{whole} is a whole conversation and {other} is not; give both as whole "
            "conversations, or both as the answer alone"
        )
    cut = _prompt_length(chosen, rejected)
    if not prompt or (is_whole[0] and isinstance(given, str)):  # such a text only repeats a turn
        prompt = chosen[:cut]
        if all(turn["role"] == "system" for turn in prompt):
            if is_whole[0]:
                raise InputError(
                    "has no prompt, since chosen and rejected do not begin with the same request; "
                    "give both the same turns before their answers"
                )
            _refuse_ignored_prompt(row, "")
            raise InputError(f"has answers and no prompt; {_GIVE_A_PROMPT}")
    elif is_whole[0] and prompt[-1] in chosen[:cut]:
        note("row(s) whose answers both repeat the prompt, which is read once")
        cut -= chosen[:cut][::-1].index(prompt[-1])
        prompt = max(prompt, chosen[:cut], key=len)  # either may lack the system message
    else:
        cut = 0
    return prompt, chosen[cut:], rejected[cut:]


def _prompt_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """An implicit prompt is their common start, but leaves each something, and a word its space."""
    length = common_length(chosen, rejected)
    is_all = length == min(len(chosen), len(rejected))
    return length - (length > 0 and (is_all or chosen[length - 1] == " "))


def _refuse_ignored_prompt(row: Row, prompt: str) -> None:
    """Two answers may begin alike by chance, so a common start must hold such a column's text."""
    for name in _LIKELY_PROMPTS:
        if (value := row.get(name)) and isinstance(value, str | list):
            if isinstance(value, str) and value.strip() in prompt:
                return
            raise InputError(
                f"has no prompt, and its column {name!r} would be ignored; set "
                f'data.columns.prompt="{name}", or remove that column if it is not the prompt'
            )


def answer_documents(prompt: Array, wholes: Sequence[Array], note: Note) -> list[Document]:
    """The chosen and the rejected document, or neither if one has nothing to predict.

    Both answers begin at the first token where either whole differs from the prompt.
    """
    start = min(common_length(prompt.tolist(), ids.tolist()) for ids in wholes)
    if not start:
        cause, fix = "has no prompt", _GIVE_A_PROMPT
        if len(prompt):
            cause = "has a prompt whose only token merges with an answer"
            fix = "give a longer prompt, or begin the answers with a space"
        raise InputError(f"{cause}, so nothing predicts an answer's first token; {fix}")
    if start == min(map(len, wholes)):
        note(NO_TOKENS)
        return []
    if start < len(prompt):
        note(
            "row(s) whose prompt has other tokens once an answer follows (the answers begin at "
            "the first token that differs)"
        )
    return [
        Document(ids, shift(np.where(np.arange(len(ids)) < start, IGNORE, ids))) for ids in wholes
    ]

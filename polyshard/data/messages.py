"""From a row in any common layout to the messages and options that a chat template takes."""

from __future__ import annotations

import difflib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from polyshard.core.errors import InputError
from polyshard.data.columns import CHATS, Row, brief, plain_name
from polyshard.data.formats.json_rows import check_depth

Message: TypeAlias = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_NAMES = dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai", "function_call"], "assistant")
_OTHER_NAMES |= {"human": "user", "prompter": "user", "observation": "tool"}
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
_EXAMPLE = 'like {"role": "assistant", "content": "..."}'


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    options: dict[str, Any]  # for the template
    learned: list[int]  # the messages that have a loss


def is_conversation(row: Row) -> bool:
    return any(name in row for name in CHATS) or any(
        isinstance(row.get(name), list) for name in ("prompt", "completion", "history")
    )


def read_conversation(row: Row, note: Callable[[str], None]) -> Conversation:
    if "prompt" in row:  # its answers are context, as in TRL
        given, rest = _turns(row["prompt"], "user"), _turns(row["completion"], "assistant")
    elif "instruction" in row:
        given, rest = [], [*_history(row.get("history", [])), *_exchange(*instruction_pair(row))]
    else:
        name = next(name for name in CHATS if name in row)
        given, rest = [], _parsed(name, row[name], list)
    messages = [_message(message, note) for message in (*given, *rest)]
    if row.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": text_of("system", row["system"])})
    answers = [i for i in range(len(given), len(messages)) if messages[i]["role"] == "assistant"]
    if not answers:
        raise InputError(f"has no answer to learn from; add a message {_EXAMPLE}")
    options = _parsed("chat_template_kwargs", row.get("chat_template_kwargs") or {}, dict)
    if row.get("tools", "") != "":
        options = {"tools": _parsed("tools", row["tools"], list), **options}
    return Conversation(messages, options, [i for i in answers if _is_learned(messages[i])])


def instruction_pair(row: Row) -> tuple[str, str]:
    """The request and the answer of a row in the layout of Alpaca or Dolly."""
    parts = [
        text_of(name, row[name]) for name in ("instruction", "input", "context") if name in row
    ]
    name = "output" if "output" in row else "response"
    return "\n\n".join(part for part in parts if part.strip()), text_of(name, row[name])


def text_of(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {brief(value)}; it must be text, in double quotes")
    return value


def _parsed(name: str, value: Any, kind: type) -> Any:
    """Data sets often keep JSON in a string, since its shape varies from row to row."""
    if isinstance(value, str):
        check_depth(value)
        try:
            value = json.loads(value, strict=False)
        except ValueError:
            raise InputError(f"{name} is {brief(value)}, which is not JSON; correct it") from None
    if not isinstance(value, kind):
        raise InputError(
            f"{name} is {brief(value)}; it must be {'a list' if kind is list else 'an object'}"
        )
    return value


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}] * (value != "")


def _exchange(request: Any, answer: Any) -> list[Message]:
    return [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]


def _history(pairs: Any) -> list[Message]:
    if not all(isinstance(x, list) and len(x) == 2 for x in _parsed("history", pairs, list)):
        raise InputError('history must be a list of pairs, like [["request", "answer"]]')
    return [message for pair in _parsed("history", pairs, list) for message in _exchange(*pair)]


def _message(given: Any, note: Callable[[str], None]) -> Message:
    if not isinstance(given, dict):
        raise InputError(f"messages must be a list of objects, each {_EXAMPLE}")
    message: Message = {}
    for key, value in given.items():  # tables give every turn the keys of all, with nulls
        name = _KEYS.get(plain_name(key)) or key
        if value is not None and (name not in message or name == key):
            message[name] = value
        elif name == "content":
            message.setdefault(name, None)
    written = text_of("a message's role", message.get("role")).strip().lower()
    message["role"] = role = _OTHER_NAMES.get(written, written)
    if role not in _ROLES:
        for meant in difflib.get_close_matches(role, _ROLES, 1, cutoff=0.72):
            if not role.startswith(f"{meant}_"):
                raise InputError(f"has a message whose role is {role!r}; did you mean {meant!r}?")
        note(f"turn(s) with the role {brief(role)}, which has no loss")
    if written == "function_call" and "tool_calls" not in message:
        calls = _parsed("a function_call", message.pop("content", None), object)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    _check_content(message)
    return message


def _check_content(message: Message) -> None:
    content = message.get("content")
    if isinstance(content, str) or (message["role"] in ("tool", "ipython") and content is not None):
        return
    if content is None and (message.get("tool_calls") or message.get("function_call")):
        return
    if not isinstance(content, list):
        text_of("a message's content", content)
    for part in content or ():
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise InputError(
                f"a message's content has the part {brief(part)}; only text can be learned from, "
                'in parts like {"type": "text", "text": "..."}'
            )


def _is_learned(message: Message) -> bool:
    flags = {key: message[key] for key in ("weight", "train") if key in message}
    for key, flag in flags.items():
        if flag not in (0, 1):
            raise InputError(f"a message's {key} is {brief(flag)}; use 1 to learn it, or else 0")
    return all(flags.values())

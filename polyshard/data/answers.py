"""A conversation in its chat template, and where the answers to be learned stand in that text.

Generation tags say so, if the template has them. Otherwise an answer is what the template adds to
the prompt for it. Many templates write a turn differently once others follow, so that this
difference cannot be taken directly. Then each message gets a mark at its end, and the shorter
renderings are compared with the whole one only from the nearest mark on.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from polyshard.core.errors import InputError
from polyshard.data.messages import Conversation, Message
from polyshard.weights.chat import Chat, Span, TemplateFailed

_FIXED_DAY = {"strftime_now": datetime(2025, 1, 1).strftime}  # data must not change overnight
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_CONTROL = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,40}\]")  # how special tokens are spelled
_UNIT = re.compile(rf"{_CONTROL.pattern}|\w+|.", re.DOTALL)
_NULL = re.compile("None|null")
_MARK, _MARKS = "\ufdd1{}\ufdd2", re.compile("\ufdd1([\\d.]+)\ufdd2")  # of noncharacters
_PROBE = [{"role": "user", "content": "Qq"}, {"role": "assistant", "content": "Zz"}]


class _MarkedText(str):
    """Marks do not count in a comparison, by which Mistral's templates find a user's last turn."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and _MARKS.sub("", self) == _MARKS.sub("", other)

    __hash__ = str.__hash__


@dataclass(frozen=True)
class _Marked:
    """A rendering without its marks, and where each of them stood.

    Mark 2i ends the content of message i, and mark 2i + 1 the name of the last tool that it calls.
    """

    text: str
    marks: dict[int, int]

    @classmethod
    def of(cls, rendered: str) -> _Marked:
        first, *rest = _MARKS.split(rendered)
        text, places = first, dict[str, int]()
        for mark, following in zip(rest[::2], rest[1::2], strict=True):
            places.setdefault(mark, len(text))  # a tool's result may repeat the call's name
            text += following
        return cls(text, {int(mark.partition(".")[0]): at for mark, at in places.items()})

    def shared(self, other: _Marked, numbers: range) -> tuple[int, int] | None:
        """Where the last of those marks that both have stands in each."""
        both = (n for n in numbers if n in self.marks and n in other.marks)
        return max(((self.marks[n], other.marks[n]) for n in both), default=None)


class Answers:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat

    def locate(self, row: Conversation, note: Callable[[str], None]) -> tuple[str, list[Span]]:
        options = _FIXED_DAY | row.options
        is_tagged = bool(_GENERATION_TAG.search(self.chat.template(options)))
        messages, whole, tagged = self._render_row(row, is_tagged, note)
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if is_tagged and answers == row.learned:
            return whole, tagged
        spans = dict(zip(answers, self._spans(messages, options, whole, answers), strict=True))
        if not is_tagged:
            return whole, [spans[i] for i in row.learned]
        silent = [span for i, span in spans.items() if i not in row.learned]
        silent += [(0, spans[i][0] - 1) for i in answers[:1] if i not in row.learned]
        return whole, [(a, b) for a, b in tagged if not any(a < y and x < b for x, y in silent)]

    def with_prompt(
        self, row: Conversation, turns: int, note: Callable[[str], None]
    ) -> tuple[str, str]:
        """The text that prompts for the last `turns` messages, and the whole text."""
        messages, whole, _ = self._render_row(row, False, note)
        prompt, _ = self.chat.render(messages[:-turns], _FIXED_DAY | row.options, as_prompt=True)
        return prompt, whole

    def _render_row(
        self, row: Conversation, is_tagged: bool, note: Callable[[str], None]
    ) -> tuple[list[Message], str, list[Span]]:
        """It notes what the template leaves out."""
        options = _FIXED_DAY | row.options
        if row.options.get("tools") and "tools" not in self.chat.template(options):
            note("row(s) with tools, which the chat template leaves out")
        messages, whole, tagged = self._render_whole(row.messages, options, is_tagged, note)
        system = messages[0].get("content") if messages[0]["role"] == "system" else None
        words = re.findall(r"(?<!\S)\w{4,}", system) if isinstance(system, str) else []
        if words and not all(word in whole for word in words[:5]):
            note("row(s) with a system message, which the chat template leaves out")
        return messages, whole, tagged

    def _render_whole(
        self,
        given: list[Message],
        options: Mapping[str, Any],
        is_tagged: bool,
        note: Callable[[str], None],
    ) -> tuple[list[Message], str, list[Span]]:
        """In the first form of the messages that the template takes, if possible with its calls."""
        errors, without_calls = [], []
        for messages in self._forms(given):
            try:
                whole, spans = self.chat.render(messages, options, tagged=is_tagged)
            except TemplateFailed as error:
                errors.append(error)
                continue
            if any(message.get("content", "") is None for message in messages):
                blank = self._try(_filled(messages, {"content": ""}), options)
                if blank is not None and len(_NULL.findall(whole)) > len(_NULL.findall(blank)):
                    continue  # it has printed the null
            if self._shows_calls(messages, options):
                return messages, whole, spans
            without_calls.append((messages, whole, spans))
            if "tool_calls" not in self.chat.template(options):
                break
        if not without_calls:
            raise errors[0]
        note("row(s) with tool_calls, which the chat template leaves out")
        return without_calls[0]

    def _shows_calls(self, messages: list[Message], options: Mapping[str, Any]) -> bool:
        if not (calls := {2 * i + 1 for i, m in enumerate(messages) if m.get("tool_calls")}):
            return True
        text = self._try([_marked(message, i) for i, message in enumerate(messages)], options)
        return text is None or calls <= _Marked.of(text).marks.keys()

    def _forms(self, given: list[Message]) -> Iterator[list[Message]]:
        """Templates disagree on content in parts, on a call's arguments, and on no content."""
        joined = [m | {"content": _joined(m)} if _has_parts(m) else m for m in given]
        first = [given] if joined != given and self._takes_parts else []
        for messages in (*first, joined):
            for arguments in (dict, _other_arguments):
                for content in ({"content": None}, {}, {"content": ""}):
                    yield [_with_calls(m, arguments) for m in _filled(messages, content)]

    def _spans(
        self, messages: list[Message], options: Mapping[str, Any], whole: str, answers: list[int]
    ) -> Iterator[Span]:
        header, trailer = self._frame
        marked: list[Message] = []
        for i in answers:
            span = None if marked else self._added(messages, options, whole, i)
            if span is None:
                if not marked:
                    marked = [_marked(message, n) for n, message in enumerate(messages)]
                    guide = _Marked.of(self._try(marked, options) or "")
                if guide.text != whole:
                    raise InputError(
                        f"the answers cannot be located in the chat template of {self.chat.name}; "
                        "name one with generation tags as data.chat_template"
                    )
                span = self._between_marks(marked, options, guide, i)
            start, stop = span
            start += len(header) * whole.startswith(header, start, stop)  # no prompt has given it
            yield start, stop - len(trailer) * whole.endswith(trailer, start, stop)

    def _added(
        self, messages: list[Message], options: Mapping[str, Any], whole: str, i: int
    ) -> Span | None:
        """What message i adds to its prompt, if nothing before or after changes that text."""
        before = self._try(messages[:i], options, as_prompt=True) if i else None
        after = whole if i + 1 == len(messages) else self._try(messages[: i + 1], options)
        if before is None or after is None or not after.startswith(before):
            return None
        return (len(before), len(after)) if whole.startswith(after) else None

    def _between_marks(
        self, marked: list[Message], options: Mapping[str, Any], whole: _Marked, i: int
    ) -> Span:
        text, (header, trailer) = whole.text, self._frame
        if i and (prompt := self._try(marked[:i], options, as_prompt=True)) is not None:
            before = _Marked.of(prompt)
            here, there = whole.shared(before, range(2 * i)) or (0, 0)
            start = here + _agreeing(text[here:], before.text[there:])
        else:  # there is no prompt, or the template refuses one that stops there
            here = max((at for n, at in whole.marks.items() if n < 2 * i), default=0)
            start = max(here, text.find(header, here, whole.marks.get(2 * i, len(text))))
        after = _Marked.of(self._try(marked[: i + 1], options) or "")
        if ends := whole.shared(after, range(2 * i, 2 * i + 2)):
            end, closing = ends[0], after.text[ends[1] :]
        else:
            end = whole.marks.get(2 * i, start + len(header) * text.startswith(header, start))
            closing = (self._try(_PROBE, {}) or "").partition("Zz")[2]
        stop = end + _agreeing(text[end:], closing.removesuffix(trailer))
        if stop == end and _CONTROL.match(closing) and (other := _CONTROL.match(text, end)):
            stop = other.end()  # the last turn alone is closed by another token
        return min(start, stop), stop

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """The header of an answer, and any header that the template ends every text with."""
        asked, prompt = (self._try(_PROBE[:1], {}, as_prompt) for as_prompt in (False, True))
        opening, found, _ = (self._try([*_PROBE, _PROBE[0]], {}) or "").rpartition("Zz")
        closing = (self._try(_PROBE, {}) or "").rpartition("Zz")[2]
        if not (asked and prompt and found):
            return "", ""
        if prompt != asked:
            opening = opening[: _agreeing(opening, prompt)]
        header = opening[_agreeing(opening, asked) :]
        later = [closing[control.start() :] for control in _CONTROL.finditer(closing)][1:]
        trailer = next((text for text in later if prompt.endswith(text)), "")
        return header if header.strip() else "", trailer

    @cached_property
    def _takes_parts(self) -> bool:
        parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in _PROBE]
        text = self._try(parts, {}) or ""
        return "Qq" in text and "Zz" in text and not re.search("[\"']Qq|[\"']Zz", text)

    def _try(
        self, messages: list[Message], options: Mapping[str, Any], as_prompt: bool = False
    ) -> str | None:
        with suppress(TemplateFailed):
            return self.chat.render(messages, {**_FIXED_DAY, **options}, as_prompt=as_prompt)[0]
        return None


def _agreeing(text: str, other: str) -> int:
    """The length of their common start, which never ends inside a word or a special token."""
    length = 0
    for a, b in zip(_UNIT.finditer(text), _UNIT.finditer(other), strict=False):
        if a[0] != b[0]:
            break
        length = a.end()
    return length


def _has_parts(message: Message) -> bool:
    content = message.get("content")
    return isinstance(content, list) and all(isinstance(x, dict) and "text" in x for x in content)


def _joined(message: Message) -> str:
    return "".join(str(part["text"]) for part in message["content"])


def _filled(messages: list[Message], content: Message) -> list[Message]:
    """With `content` in the messages that have none."""
    return [
        m if m.get("content") is not None else {k: m[k] for k in m if k != "content"} | content
        for m in messages
    ]


def _with_calls(message: Message, change: Callable[[Message], Message]) -> Message:
    if not isinstance(calls := message.get("tool_calls"), list):
        return message

    def changed(call: Any) -> Any:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            return call | {"function": change(call["function"])}
        return change(call) if isinstance(call, dict) else call

    return message | {"tool_calls": list(map(changed, calls))}


def _other_arguments(call: Message) -> Message:
    """With its arguments as an object if they are a string of JSON, and the reverse."""
    if isinstance(arguments := call.get("arguments"), dict):
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    with suppress(ValueError, TypeError, RecursionError):
        return call | {"arguments": json.loads(call.get("arguments", ""))}
    return call


def _marked(message: Message, i: int) -> Message:
    def mark(text: Any, number: object) -> Any:
        if not isinstance(text, str) or not (kept := text.rstrip()):
            return text  # a template may trim it, or ask whether it is empty
        return _MarkedText(kept + _MARK.format(number) + text[len(kept) :])

    content, count = message.get("content"), itertools.count()
    if message.get("tool_calls") and str(content).rstrip().endswith("</think>"):
        content = None  # a mark would be an answer between the reasoning and the call
    if content and _has_parts(message):
        *others, last = content
        message = message | {"content": [*others, last | {"text": mark(last["text"], 2 * i)}]}
    elif content:
        message = message | {"content": mark(content, 2 * i)}
    return _with_calls(
        message, lambda call: call | {"name": mark(call.get("name"), f"{2 * i + 1}.{next(count)}")}
    )

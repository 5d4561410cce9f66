"""Rendering data in a chat template, and probing the template with short trial chats."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from polyshard.data.messages import Message
from polyshard.tokenization.chat import CONTROL, Chat, Span, TemplateFailed

_FIXED_DAY = {"strftime_now": datetime(2025, 1, 1).strftime}  # data must not change overnight
_UNIT = re.compile(rf"{CONTROL.pattern}|\w+|.", re.DOTALL)
_PROBE = [{"role": "user", "content": "Qq"}, {"role": "assistant", "content": "Zz"}]


@dataclass(frozen=True)
class Rendering:
    """Messages, and the text that a template makes of them."""

    template: Template
    messages: list[Message]
    options: Mapping[str, Any]
    as_prompt: bool
    text: str
    tagged: list[Span]  # what generation tags enclose

    def of(self, messages: list[Message]) -> Rendering:
        """Render other messages in the same way."""
        return self.template.render(messages, self.options, as_prompt=self.as_prompt)

    def text_of(self, messages: list[Message]) -> str | None:
        """Return the text of other messages, or None if the template does not take them."""
        return self.template.attempt(messages, self.options, as_prompt=self.as_prompt)

    def prompt_for(self, i: int) -> Rendering:
        """Render the prompt after which the model generates message i."""
        return self.template.render(self.messages[:i], self.options, as_prompt=True)

    @property
    def answers(self) -> list[int]:
        """The indices of the assistant's messages."""
        return [i for i, message in enumerate(self.messages) if message["role"] == "assistant"]


class Template:
    """A chat template that renders with a fixed date, and the facts that trial chats reveal."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat

    def render(
        self, messages: list[Message], options: Mapping[str, Any], *, as_prompt: bool = False
    ) -> Rendering:
        text, tagged = self.chat.render(messages, {**_FIXED_DAY, **options}, as_prompt=as_prompt)
        return Rendering(self, messages, options, as_prompt, text, tagged)

    def attempt(
        self, messages: list[Message], options: Mapping[str, Any], *, as_prompt: bool = False
    ) -> str | None:
        """Return the text, or None if the template does not take these messages."""
        with suppress(TemplateFailed):
            return self.chat.render(messages, {**_FIXED_DAY, **options}, as_prompt=as_prompt)[0]
        return None

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The header of an answer, and any header that the template ends every text with."""
        asked, prompt = (self.attempt(_PROBE[:1], {}, as_prompt=x) for x in (False, True))
        opening, found, _ = (self.attempt([*_PROBE, _PROBE[0]], {}) or "").rpartition("Zz")
        if not (asked and prompt and found):
            return "", ""
        if prompt != asked:
            opening = opening[: common_prefix_length(opening, prompt)]
        header = opening[common_prefix_length(opening, asked) :]
        later = [self.closing[control.start() :] for control in CONTROL.finditer(self.closing)][1:]
        trailer = next((text for text in later if prompt.endswith(text)), "")
        if not header.strip():
            header = ""
        return header, trailer

    @cached_property
    def prompts(self) -> bool:
        """Whether a prompt ends with the header of the answer, which old templates leave out."""
        asked, prompt = (self.attempt(_PROBE[:1], {}, as_prompt=x) for x in (False, True))
        return prompt != asked

    @cached_property
    def closing(self) -> str:
        """The text that follows the content of a last answer."""
        return (self.attempt(_PROBE, {}) or "").partition("Zz")[2]

    @cached_property
    def takes_parts(self) -> bool:
        parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in _PROBE]
        text = self.attempt(parts, {}) or ""
        return "Qq" in text and "Zz" in text and not re.search("[\"']Qq|[\"']Zz", text)


def common_prefix_length(text: str, other: str) -> int:
    """Return the length of the common prefix, which never ends inside a word or a token."""
    length = 0
    for a, b in zip(_UNIT.finditer(text), _UNIT.finditer(other), strict=False):
        if a[0] != b[0]:
            break
        length = a.end()
    return length

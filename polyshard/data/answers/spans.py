"""Locating each answer in the text of a chat, for a template without generation tags.

An answer is what the template adds to the prompt for it. Many templates write a turn differently
once others follow, so that this difference cannot be taken directly. Then each message gets a mark
at its end, and the shorter renderings are compared with the whole one only from the nearest mark
on.

That renders the start of the chat twice for each answer. A long chat is therefore searched in
excerpts of a few turns, and an excerpt counts only if the whole text has the same characters there.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress

from polyshard.core.errors import InputError
from polyshard.data.answers.marks import Marked, with_marks
from polyshard.data.answers.template import Rendering, common_prefix_length
from polyshard.data.messages import Message
from polyshard.tokenization.chat import CONTROL, Span, TemplateFailed

_SHORT = 12  # answers. A chat with no more is searched as a whole
_EXCERPT = 6  # answers that are sought in one excerpt
_NUMBER = re.compile(r"\d+")


def answer_spans(chat: Rendering) -> dict[int, Span]:
    """Return the span of each answer, by the number of its message."""
    answers = chat.answers
    found: list[Span] = []
    if len(answers) > _SHORT:
        found += _search(chat, answers[:1])
        with suppress(TemplateFailed):
            found += _from_excerpts(chat, found[0][1])
    found += _search(chat, answers[len(found) :])
    return dict(zip(answers, found, strict=True))


def _from_excerpts(chat: Rendering, first_stop: int) -> Iterator[Span]:
    """Yield the spans of the later answers, for as long as excerpts agree with the whole text."""
    messages, answers = chat.messages, chat.answers
    # Each of these is an answer with the messages that follow it, up to the next answer.
    turns = [messages[a:b] for a, b in itertools.pairwise([*answers, len(messages)])]
    calls = [n for n, turn in enumerate(turns) if turn[0].get("tool_calls")]
    questions = [n for n, turn in enumerate(turns) if any(m["role"] == "user" for m in turn)]
    # Templates treat the first call, the last question and the last answer in ways of their own.
    landmarks = {*calls[:1], *questions[-1:], len(turns) - 1}
    whole = _Unnumbered(chat.text)
    done = whole.from_original(first_stop)
    for first in range(1, len(turns), _EXCERPT):
        # The answer before those sought is known, and gives the place of the others.
        sought = range(first - 1, min(first + _EXCERPT, len(turns)))
        kept = sorted({*sought, min(sought.stop, len(turns) - 1), *landmarks})
        excerpt = chat.of([*messages[: answers[0]], *(m for n in kept for m in turns[n])])
        numbers = [i for n, i in zip(kept, excerpt.answers, strict=True) if n in sought]
        part = _Unnumbered(excerpt.text)
        found = list(_search(excerpt, numbers))
        if any(part.to_original(part.from_original(at)) != at for span in found for at in span):
            return  # an answer begins or ends inside a number
        (_, start), *spans = [(part.from_original(a), part.from_original(b)) for a, b in found]
        if not whole.text.startswith(part.text[start : spans[-1][1]], done):
            return
        for a, b in spans:
            yield whole.to_original(a - start + done), whole.to_original(b - start + done)
        done += spans[-1][1] - start


class _Unnumbered:
    """A text with a zero for each number, since some templates count the turns or the calls."""

    def __init__(self, original: str) -> None:
        self.text = _NUMBER.sub("0", original)
        self.ends = [0]  # where each number ends in `text`
        self.original_ends = [0]  # where each number ends in `original`
        for number in _NUMBER.finditer(original):
            self.ends.append(self.ends[-1] + number.start() - self.original_ends[-1] + 1)
            self.original_ends.append(number.end())

    def from_original(self, original: int) -> int:
        """Convert an offset in the original text to one in `text`."""
        n = bisect.bisect(self.original_ends, original) - 1
        return self.ends[n] + original - self.original_ends[n]

    def to_original(self, offset: int) -> int:
        """Convert an offset in `text` to one in the original text."""
        n = bisect.bisect(self.ends, offset) - 1
        return self.original_ends[n] + offset - self.ends[n]


def _search(chat: Rendering, answers: list[int]) -> Iterator[Span]:
    """Yield the span of each of the `answers`, without the headers around it."""
    text = chat.text
    header, trailer = chat.template.frame
    marked: list[Message] = []
    for i in answers:
        span = None if marked else _added(chat, i)
        if span is None:
            if not marked:
                marked = with_marks(chat.messages)
                guide = Marked.of(chat.text_of(marked) or "")
            if guide.text != text:
                raise InputError(
                    "the answers cannot be located in the chat template of "
                    f"{chat.template.chat.name}; name one with generation tags as "
                    "data.chat_template"
                )
            span = _between_marks(chat, marked, guide, i)
        start, stop = span
        if text.startswith(header, start, stop):  # the prompt did not include the header
            start += len(header)
        if text.endswith(trailer, start, stop):
            stop -= len(trailer)
        yield start, stop


def _added(chat: Rendering, i: int) -> Span | None:
    """Return what message i adds to its prompt, if nothing before or after changes that text."""
    attempt = chat.template.attempt
    messages = chat.messages
    before = attempt(messages[:i], chat.options, as_prompt=True) if i else None
    is_all = i + 1 == len(messages) and not chat.as_prompt
    after = chat.text if is_all else attempt(messages[: i + 1], chat.options)
    if before is None or after is None or not after.startswith(before):
        return None
    return (len(before), len(after)) if chat.text.startswith(after) else None


def _between_marks(chat: Rendering, marked: list[Message], whole: Marked, i: int) -> Span:
    """Return the span of message i, by comparing renderings from their nearest common mark on."""
    template, text = chat.template, whole.text
    header, trailer = template.frame
    own = whole.marks.get(2 * i, whole.marks.get(2 * i + 1, len(text)))
    # A template may move an earlier message, such as the system's, to a later turn.
    earlier = [n for n, at in whole.marks.items() if n < 2 * i and at <= own]
    prompt = template.attempt(marked[:i], chat.options, as_prompt=True) if i else None
    if prompt is not None:
        before = Marked.of(prompt)
        here, there = whole.shared(before, earlier) or (0, 0)
        start = here + common_prefix_length(text[here:], before.text[there:])
    else:  # there is no prompt, or the template refuses one that stops there
        here = max((whole.marks[n] for n in earlier), default=0)
        start = max(here, text.find(header, here, whole.marks.get(2 * i, len(text))))
    after = Marked.of(template.attempt(marked[: i + 1], chat.options) or "")
    if ends := whole.shared(after, range(2 * i, 2 * i + 2)):
        end, closing = ends[0], after.text[ends[1] :]
    else:
        header_length = len(header) if text.startswith(header, start) else 0
        end = whole.marks.get(2 * i, start + header_length)
        closing = template.closing
    stop = end + common_prefix_length(text[end:], closing.removesuffix(trailer))
    other = CONTROL.match(text, end)
    if other and stop == end and CONTROL.match(closing):
        stop = other.end()  # the last turn alone is closed by another token
    return min(start, stop), stop

"""The work and the memory that one rendering of a chat template may take.

Both are counted and not timed, so every rank and every machine comes to the same verdict.
"""

from __future__ import annotations

from collections.abc import Iterator, MappingView
from typing import Any

from jinja2.utils import Namespace

LONGEST_SOURCE = 1_000_000  # characters. Published templates have up to 160,000
MOST_LEXEMES = 60_000  # words and signs, which are slow to compile. Few templates reach 10,000
MOST_BITS = 4096  # of an integer

# A step is a node of the template's syntax tree that is evaluated, or a value that is visited.
_STEPS = 2_000_000
_STEPS_PER_VALUE = 500
_STEPS_PER_PAIR = 60  # of messages, since Gemma 4's template scans the chat again at each of them
_LONGEST = 1_000_000  # characters in one text
_LONGEST_PER_CHARACTER = 20  # added to that limit for each character of the chat
_HANDLED = 32_000_000  # characters in all
_VALUE = 16  # the characters that a number or a container counts as


class OverBudget(Exception):
    """A template has passed a limit. The message says what it did, and states the limit."""


class Budget:
    """The work that a rendering may still do. The limits grow with the chat that it is `given`."""

    def __init__(self, given: Any, messages: int) -> None:
        self.given = given
        self.messages = messages
        self.is_scaled = False
        self.most_steps = _STEPS
        self.longest = _LONGEST
        self.most_characters = _HANDLED
        self.steps = self.characters = 0

    def spend(self, steps: int, characters: int = 0) -> None:
        """Charge for work, and raise `OverBudget` if the total is past a limit."""
        self.steps += steps
        self.characters += characters
        if self.steps > self.most_steps or self.characters > self.most_characters:
            self._scale()
            if self.steps > self.most_steps:
                raise OverBudget(f"takes more than the limit of {self.most_steps:,} steps")
            self.reserve(0)

    def reserve(self, characters: int) -> None:
        """Refuse an operation, before it runs, whose result may have that many characters."""
        if self.characters + characters > self.most_characters:
            self._scale()
            if self.characters + characters > self.most_characters:
                raise OverBudget(
                    f"handles more than the limit of {self.most_characters:,} characters"
                )

    def check_length(self, length: int) -> None:
        if length > self.longest:
            self._scale()
            if length > self.longest:
                raise OverBudget(
                    f"builds a text or a list beyond the limit of {self.longest:,} characters"
                )

    def made(self, value: Any) -> Any:
        """Pay for a new text or list, though not for the values that a list refers to."""
        if isinstance(value, (str, list, tuple, bytes)):
            length = len(value)
            self.check_length(length)
            self.spend(0, length)
        return value

    def read(self, value: Any) -> int:
        """Pay for going through all of a value, as printing or comparing it does.

        Returns its size in characters. A list that holds one text many times has it that often.
        """
        if isinstance(value, str):
            size = len(value)
            self.spend(0, size)
            return size
        if value is None or isinstance(value, int):
            return _VALUE
        size = 0
        for values, characters in _levels(value):
            size += characters
            self.check_length(size)
            self.spend(values, characters)
        return size

    def _scale(self) -> None:
        """Raise the limits for the chat. Few renderings get far enough to need it measured."""
        if not self.is_scaled:
            self.is_scaled = True
            values, size = map(sum, zip(*_levels(self.given), strict=True))
            self.most_steps += _STEPS_PER_VALUE * values + _STEPS_PER_PAIR * self.messages**2
            self.longest += _LONGEST_PER_CHARACTER * size
            # Some templates gather their text in a variable, and so copy it at every message.
            self.most_characters += _LONGEST_PER_CHARACTER * size * (self.messages + 4)


def _levels(value: Any) -> Iterator[tuple[int, int]]:
    """Yield the number of values and of characters in each container within `value`."""
    waiting: list[Any] = [(value,)]
    while waiting:
        values = characters = 0
        for item in waiting.pop():
            values += 1
            if isinstance(item, (str, bytes)):
                characters += len(item) + 1
                continue
            characters += _VALUE
            if isinstance(item, dict):
                waiting.append((*item, *item.values()))
            elif isinstance(item, (list, tuple, set, range, MappingView)):
                waiting.append(item)
            elif isinstance(item, Namespace):
                waiting.append((item._Namespace__attrs,))
        yield values, characters

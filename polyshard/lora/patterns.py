"""Matching modules' paths against a user's regular expressions, within limits."""

from __future__ import annotations

import math
import re
import time
from typing import Any

import regex  # type: ignore[import-untyped]  # unlike `re`, it can give up on a match

from polyshard.core.errors import InputError

MOST_PATTERNS = 1000
_MOST_CHARACTERS = 30_000  # in all, once counted repeats such as `(ab){3}` are written out
_SECONDS, _SECONDS_PER_PATH = 2, 50e-6  # of processor time
# Recursion and some flags, which would get round those limits.
_UNUSUAL = re.compile(r"\(\?(?![:=!<>#]|P[<=]|[aimsu]+[:)])")
_FIX = "list the modules' names instead"


class Matcher:
    """A matcher for the regular expressions of one config, which share a limit on their time."""

    def __init__(self) -> None:
        self._compiled: dict[tuple[str, str], Any] = {}
        self._paths: set[str] = set()
        self._seconds = self._characters = 0.0  # used so far

    def fullmatch(self, key: str, pattern: str, path: str, form: str = "{}") -> Any:
        """Match `path` against `form` with `pattern` in it. `key` is the setting that gave it."""
        self._paths.add(path)
        left = _SECONDS + _SECONDS_PER_PATH * len(self._paths) - self._seconds
        start = time.thread_time()
        try:
            return self._compile(key, pattern, form).fullmatch(path, timeout=max(left, 0))
        except (TimeoutError, MemoryError):
            raise InputError(
                f"{key} has {pattern[:80]!r}, and matching takes longer than the limit of "
                f"{_SECONDS} seconds; {_FIX}"
            ) from None
        finally:
            self._seconds += time.thread_time() - start

    def _compile(self, key: str, pattern: str, form: str) -> Any:
        if (pattern, form) in self._compiled:
            return self._compiled[pattern, form]
        self._characters += _written_out(pattern)
        if len(self._compiled) >= MOST_PATTERNS or self._characters > _MOST_CHARACTERS:
            raise InputError(
                f"{key} is past the limit of {MOST_PATTERNS:,} regular expressions, or of "
                f"{_MOST_CHARACTERS:,} characters with their counted repeats; {_FIX}"
            )
        if _UNUSUAL.search(pattern):
            raise InputError(
                f"{key} has {pattern[:80]!r}, with a kind of group that is not supported; {_FIX}"
            )
        try:
            self._compiled[pattern, form] = regex.compile(form.format(pattern))
        except (regex.error, RecursionError, ValueError) as error:
            raise InputError(
                f"{key} has {pattern[:80]!r}, which is no regular expression ({error}); {_FIX}"
            ) from None
        return self._compiled[pattern, form]


def _written_out(pattern: str) -> float:
    """Return a bound on a pattern's length once it is compiled. Only groups' repeats can nest."""
    of_groups = [max(float(count), 1) for count in re.findall(r"\)\{(\d+)", pattern)]
    of_others = [float(count) for count in re.findall(r"(?<!\))\{(\d+)", pattern)]
    return (len(pattern) + sum(of_others)) * math.prod(of_groups)

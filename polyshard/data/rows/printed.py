"""Reading lists and dicts as Python and NumPy print them, which is how pandas puts them in a CSV.

`ast.literal_eval` cannot do this. NumPy writes no commas, so it would join neighbouring strings.
"""

from __future__ import annotations

import re
import sys
from typing import Any

from polyshard.core.errors import InputError

LONGEST = 1 << 23  # characters

_TOKEN = re.compile(
    r"""\s*(?:
      (?P<string> (?P<quote>['"]) .*? (?<!\\)(?:\\\\)* (?P=quote) )
    | (?P<type> ,\s*dtype=[^,()]+ )
    | (?P<comma> , )
    | (?P<colon> : )
    | (?P<open> [\[{(] | (?:array|list|np\.\w+)\( )
    | (?P<close> [\]})] )
    | (?P<cut> \.\.\. | \u2026 | ['"] | \Z )
    | (?P<number> -?\d+(?:\.(?!\.)\d*)?(?:e[-+]?\d+)? )
    | (?P<name> [^\W\d][\w.]* )
    | (?P<other> . )
    )""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS: dict[str, bool | None] = {
    **dict.fromkeys(["True", "true", "np.True_"], True),
    **dict.fromkeys(["False", "false", "np.False_"], False),
    **dict.fromkeys(["None", "null", "nan"]),
}
_COLON = object()


class CutShort(ValueError):
    """The text has an ellipsis, or it ends before its brackets close."""


class OtherText(ValueError):
    """The text is prose or code that merely begins like a value."""


def parse_printed(text: str) -> Any:
    """Return the value that is printed in `text`, with lists for arrays, or raise a ValueError."""
    if len(text) > LONGEST:
        raise InputError(
            f"has a list or an object of over {LONGEST:,} characters that is not JSON; write it "
            "with json.dumps"
        )
    opened: list[tuple[str, list[Any]]] = []  # each bracket, and the items in it so far
    previous = None  # the kind of the token before
    is_numpy = False
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup or ""
        spelling = token[kind]
        is_adjacent = previous in ("string", "close", "number", "name")
        is_numpy |= spelling == "array(" or (is_adjacent and kind in ("string", "open"))
        follows_key = previous == "colon"
        previous = kind
        if kind == "open":
            opened.append((spelling, []))
            if len(opened) > sys.getrecursionlimit():
                raise RecursionError  # as JSON would
        elif not opened or kind == "other":
            raise ValueError(spelling)
        elif kind == "cut":
            raise CutShort
        elif kind == "close":
            value = _closed(*opened.pop(), spelling)
            if not opened:
                if text[token.end() :].strip():
                    raise OtherText
                return _without_nulls(value) if is_numpy else value
            opened[-1][1].append(value)
        elif kind == "name" and spelling not in _CONSTANTS:
            is_variable = follows_key and not text.startswith("(", token.end())
            raise OtherText if is_variable else ValueError(spelling)
        elif kind not in ("comma", "type"):
            opened[-1][1].append(_scalar(kind, spelling))
    raise CutShort


def _scalar(kind: str, spelling: str) -> Any:
    if kind == "colon":
        return _COLON
    if kind == "name":
        return _CONSTANTS[spelling]
    if kind == "number":
        return int(spelling) if spelling.lstrip("-").isdigit() else float(spelling)
    return spelling[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")


def _closed(opener: str, items: list[Any], closer: str) -> Any:
    """Return the dict, the list or the wrapped value that a pair of brackets encloses."""
    if opener[-1] + closer not in ("[]", "{}", "()"):
        raise ValueError(closer)
    if opener == "{":
        keys, colons, values = items[::3], items[1::3], items[2::3]
        is_regular = all(isinstance(key, str) for key in keys) and _COLON not in values
        if not is_regular or colons != [_COLON] * len(keys):
            raise ValueError(closer)
        return dict(zip(keys, values, strict=True))
    if _COLON in items:
        raise ValueError(closer)
    if opener in ("[", "("):
        return items
    (wrapped,) = items  # as in array([1, 2])
    return wrapped


def _without_nulls(value: Any) -> Any:
    """Drop null fields. Arrays come from Arrow, which pads each object with the others' keys."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value

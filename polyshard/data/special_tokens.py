"""Special tokens that are typed in users' text: counting them, and keeping them text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from polyshard.core.errors import InputError
from polyshard.data.rows.cells import Cells
from polyshard.data.tally import Tally
from polyshard.tokenization.tokenizer import BREAK, Tokenizer

_SURROGATE = re.compile("[\ud800-\udfff]")
_OBEYED = "special token(s) typed in the text (data.split_special_tokens=true keeps them text)"
_KEPT = "special token(s) typed in the text and kept as text"


class TypedTokens:
    """A checker that counts the special tokens typed in a text, and can keep them as text."""

    def __init__(self, tokenizer: Tokenizer, tally: Tally, *, keep_as_text: bool) -> None:
        self.tally, self.keep_as_text = tally, keep_as_text
        spellings = sorted(filter(None, tokenizer.special), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, spellings))) if spellings else None
        self.longest = max(map(len, spellings), default=0)
        if keep_as_text:
            tokenizer.obey_breaks()

    def checked(self, value: Any, number: int) -> Any:
        """Check every text in `value`, from row `number`, and return it ready to be tokenised."""
        if isinstance(value, dict):
            return {key: self.checked(item, number) for key, item in value.items()}
        if isinstance(value, list):
            return [self.checked(item, number) for item in value]
        if not isinstance(value, str):
            return value
        if not value.isascii() and _SURROGATE.search(value):
            raise InputError("has half of a surrogate pair; remove or complete its \\u escape")
        if self.pattern and (found := self.pattern.findall(value)):
            self.tally.note(number, _KEPT if self.keep_as_text else _OBEYED, len(found), found[0])
            if self.keep_as_text:
                return self.pattern.sub(lambda token: token[0][0] + BREAK + token[0][1:], value)
        return value

    def as_typed(self, value: Any) -> Any:
        """Return a checked value as the user wrote it."""
        if not self.keep_as_text:
            return value
        return json.loads(json.dumps(value, ensure_ascii=False).replace(BREAK, ""))

    def checked_cells(self, cells: Cells, number: int) -> Cells:
        """Check the prompt, the answers and the shared columns of row `number`."""
        prompt, answers, shared = self.checked([cells.prompt, cells.answers, cells.shared], number)
        return cells._replace(prompt=prompt, answers=answers, shared=shared)

    def checked_stream(self, chunks: Iterable[str]) -> Iterator[str]:
        """Check one long text in pieces, which never divide a special token."""
        text = ""
        for chunk in chunks:
            text += chunk
            cut = max(0, len(text) - self.longest)
            if self.pattern:
                for token in self.pattern.finditer(text, max(0, cut - self.longest)):
                    if token.start() < cut < token.end():
                        cut = token.end()
            yield self.checked(text[:cut], 0)
            text = text[cut:]
        yield self.checked(text, 0)

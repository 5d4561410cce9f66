"""The command's prompts, which are all checked before the model loads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from polyshard.core.backend import Array


@dataclass(frozen=True)
class Prompts:
    """The ids of the prompts, and what the command needs to know about them."""

    ids: Iterable[Array]
    forms: Sequence[int]  # the `Form` of each
    summary: str = ""  # of a file, for the log
    digest: str = ""  # of a file's prompts, for ranks that have each read it to compare

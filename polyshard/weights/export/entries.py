"""The tensors of a folder that is about to be written."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from polyshard.core.backend import Array


class Entry(NamedTuple):
    """One tensor to write, which is read only when its file is written."""

    name: str  # of the logical tensor that it comes from
    read: Callable[[], Array]


Files: TypeAlias = dict[str, dict[str, Entry]]  # by file name, and then by key in that file

"""Refusing images, video and sound, for a text model that was taken from a multimodal one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyshard.core.backend import Array
from polyshard.core.errors import InputError

_COLUMNS = frozenset(
    {"image", "images", "video", "videos", "audio", "audios"}
    | {"pixel_values", "pixel_values_videos", "input_features"}
)
_WHY = "Polyshard loads only the text model of a multimodal checkpoint"


@dataclass(frozen=True)
class Media:
    """The inputs that only the rest of a multimodal model could read. A plain model has none."""

    placeholders: Mapping[int, str] = field(default_factory=dict)  # the kind of media, by token id

    def check_ids(self, ids: Array, holder: str = "") -> None:
        """Refuse a token that stands for media. `holder` names the ids, and begins the message."""
        for token, kind in self.placeholders.items():
            if np.any(ids == token):
                raise InputError(
                    f"{holder} has token id {token}, the model's placeholder for {kind} input, and "
                    f"{_WHY}; give only text".lstrip()
                )

    def is_column(self, name: str) -> bool:
        """Return whether the model's processor would read media from a column of that name."""
        return bool(self.placeholders) and name in _COLUMNS

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Refuse a row with media, since its text would be read without what it speaks of."""
        for name in filter(self.is_column, row):
            if is_filled(row[name]):
                raise InputError(
                    f"has media in its column {name!r}, and {_WHY}; leave out such rows, or remove "
                    "the column if the text does not need it"
                )


def is_filled(cell: Any) -> bool:
    """Return whether a cell for media holds any."""
    if isinstance(cell, str):
        return cell.strip() not in ("", "[]")  # a CSV file spells an empty list
    if isinstance(cell, list | dict):
        return any(map(is_filled, cell.values() if isinstance(cell, dict) else cell))
    if isinstance(cell, float):
        return not math.isnan(cell)  # which pandas leaves in an empty cell
    return cell is not None


NO_MEDIA = Media()

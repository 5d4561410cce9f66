"""Segments of mapped arrays, read as one array without being copied."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polyshard.core.backend import Array


class Spliced:
    """A view of several array segments as one array.

    Each row of `segments` is the index of one of the `arrays`, a start and a length.
    """

    def __init__(self, arrays: Sequence[Array | Spliced], segments: Array) -> None:
        self.arrays = arrays
        self.segments = segments.reshape(-1, 3)
        self.edges = np.append(0, self.segments[:, 2].cumsum())

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getitem__(self, part: slice) -> Array:
        start, stop, _ = part.indices(len(self))
        first, last = np.searchsorted(self.edges, [start, stop - 1], "right") - 1
        pieces = [np.zeros(0, np.int64)]
        for i in range(first, last + 1):
            which, at, length = self.segments[i]
            skipped = self.edges[i]
            low, high = max(start - skipped, 0), min(stop - skipped, length)
            pieces.append(self.arrays[which][at + low : at + high])
        return np.concatenate(pieces, dtype=np.int64)

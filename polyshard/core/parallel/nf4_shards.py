"""Quantising part of a logical tensor as if the whole of it had been quantised first.

Blocks are those of one whole matrix, so no layout changes a value. Each expert's gate, up and down
projections are matrices of their own, as they are in most files.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from polyshard.core import nf4
from polyshard.core.backend import Array
from polyshard.core.parallel.sharding import Piece, Sharding

_SLAB = 1 << 18  # values that are read at a time, whose temporaries stay in the cache


def packed_slabs(
    sharding: Sharding, piece: Piece, read: Callable[[Piece], Array], *, is_shifted: bool
) -> Iterator[Array]:
    """Yield a piece's packed rows, some at a time. They are [outputs, inputs] in any case."""
    order = -1 if piece.transposed else 1
    (rows, columns), (height, width) = piece.index[-2:][::order], piece.shape[-2:][::order]
    is_fused = sharding.stack is not None and sharding.dim == 0
    heights = [part.size for part in sharding.parts] if is_fused else [height]
    # If no block goes on in the next row, the other columns' blocks need not be read.
    wanted = slice(0, width)
    if width % nf4.BLOCK == 0:
        first = columns.start // nf4.BLOCK
        wanted = slice(first * nf4.BLOCK, nf4.groups_in(columns.stop) * nf4.BLOCK)
    kept = slice(columns.start - wanted.start, columns.stop - wanted.start)
    width = wanted.stop - wanted.start

    def read_rows(expert: tuple[slice, ...], some: range) -> Array:
        index = (slice(some.start, some.stop), wanted)[::order]
        part = replace(piece, index=(*expert, *index))
        values = np.broadcast_to(read(part), part.extent).reshape(part.extent[-2:])
        return np.ascontiguousarray(values.T if piece.transposed else values, np.float32)

    for expert in _experts(piece):
        for top, bottom in itertools.pairwise([0, *itertools.accumulate(heights)]):
            matrix, step = range(top, bottom), max(1, _SLAB // width)
            held = range(max(rows.start, top) - top, min(rows.stop, bottom) - top)
            for slab in (held[at : at + step] for at in range(0, len(held), step)):
                # The whole blocks that overlap the slab, and the rows that those lie in.
                start = slab.start * width // nf4.BLOCK * nf4.BLOCK
                stop = nf4.groups_in(slab.stop * width) * nf4.BLOCK
                values = read_rows(expert, matrix[start // width : -(-stop // width)])
                indices, scales = nf4.quantise(values.reshape(-1)[start % width :][: stop - start])
                starts = np.arange(slab.start, slab.stop) * width - start
                indices = indices[starts[0] : starts[-1] + width].reshape(-1, width)
                yield nf4.pack(indices[:, kept], scales, starts + kept.start, is_shifted=is_shifted)


def rounded(sharding: Sharding, piece: Piece, read: Callable[[Piece], Array]) -> Array:
    """Return the values, in fp32, that a piece has once its tensor is quantised."""
    *experts, rows, columns = piece.extent
    if piece.transposed:
        rows, columns = columns, rows
    slabs = packed_slabs(sharding, piece, read, is_shifted=True)
    values = np.concatenate([nf4.unpack(slab, columns) for slab in slabs])
    values = values.reshape(*experts, rows, columns)
    return values.swapaxes(-1, -2) if piece.transposed else values


def _experts(piece: Piece) -> list[tuple[slice, ...]]:
    """Return the start of the index of each of a piece's matrices."""
    if len(piece.index) == 2:
        return [()]
    return [(slice(i, i + 1),) for i in range(piece.index[0].start, piece.index[0].stop)]

"""NF4, the 4-bit format of QLoRA, and the rows of bytes in which a rank holds it.

A matrix of [outputs, inputs] is flattened by rows, and cut into blocks of 64. A block's scale is
its largest magnitude, and each value is the nearest of 16 codes times that scale. The codes and
the scales are those of bitsandbytes, to the bit.

A packed row describes itself, so ZeRO can divide a packed matrix like any other. For a row of G
groups of 64 columns, of which the last may be short, it has:

    32 * G bytes   two codes' indices in each, the earlier one in the high half
    G fp32         the scale of each group

If blocks and groups do not coincide, because a block goes on in the next row or on another rank,
the row is *shifted*, and has two more fp32: the scale of one more block, and the number of values
in the first block that come before the row.
"""

from __future__ import annotations

import numpy as np

from polyshard.core.tensors import Array

BLOCK = 64
CODES = np.array(
    [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
    np.float32,
)
PAIRS = np.stack([np.repeat(CODES, 16), np.tile(CODES, 16)], 1)  # the two codes of each byte

_MIDPOINTS = (CODES[:-1] + CODES[1:]) / 2
_LEAST_SCALE = np.float32(1e-38)  # to divide by


def quantise(values: Array) -> tuple[Array, Array]:
    """Return the index of each value's code, and each block's scale, for a vector in fp32.

    Values that have been quantised before stay as they are. A block that is not finite gets a
    scale that is not.
    """
    count, tail = len(values), len(values) % BLOCK
    blocks = (np.pad(values, (0, BLOCK - tail)) if tail else values).reshape(-1, BLOCK)
    # Magnitudes are in the order of their bits, and this is several times as fast as `max`.
    bits = np.abs(blocks).reshape(-1).view(np.int32)
    scales = np.maximum.reduceat(bits, np.arange(0, count, BLOCK)).view(np.float32)
    with np.errstate(invalid="ignore"):
        scaled = blocks * (1 / np.maximum(scales, _LEAST_SCALE))[:, None]
        if tail:  # bitsandbytes divides in a last, short block
            scales[-1] = np.maximum(scales[-1], _LEAST_SCALE)
            scaled[-1] = blocks[-1] / scales[-1]
        indices = _nearest(scaled)
        _keep_negative_scales(blocks, scaled, indices, scales)
    return indices.reshape(-1)[:count], scales


def _nearest(scaled: Array) -> Array:
    """Return the index of the nearest code, or in a tie the lower. A search would be far slower."""
    indices = np.zeros(scaled.shape, np.uint8)
    for midpoint in _MIDPOINTS:
        indices += (scaled > midpoint).view(np.uint8)
    return indices


def _keep_negative_scales(blocks: Array, scaled: Array, indices: Array, scales: Array) -> None:
    """Give a negative scale to each block that only a negative one represents exactly.

    Double quantisation can round a small scale to below zero, and the codes are not symmetric.
    """
    rows = np.arange(len(blocks))
    for columns in (slice(0, 2), slice(None)):  # the first two rule out nearly every block
        mirrored = _nearest(-scaled[rows, columns])
        is_exact = (CODES[mirrored] * -scales[rows, None] == blocks[rows, columns]).all(1)
        rows, mirrored = rows[is_exact], mirrored[is_exact]
    needs_it = (CODES[indices[rows]] * scales[rows, None] != blocks[rows]).any(1)
    indices[rows[needs_it]] = mirrored[needs_it]
    scales[rows[needs_it]] *= -1


def groups_in(columns: int) -> int:
    return -(-columns // BLOCK)


def row_bytes(columns: int, *, is_shifted: bool) -> int:
    """Return the size of a packed row of so many values."""
    groups = groups_in(columns)
    return groups * BLOCK // 2 + 4 * (groups + 2 if is_shifted else groups)


def pack(indices: Array, scales: Array, starts: Array, *, is_shifted: bool) -> Array:
    """Return the packed rows of a matrix of `indices`, which is cut out of a quantised vector.

    `scales` are that vector's, and `starts` has the place in it at which each row begins.
    """
    groups = groups_in(indices.shape[1])
    pairs = np.pad(indices, ((0, 0), (0, groups * BLOCK - indices.shape[1]))).view("<u2")
    codes = (pairs * 16 + (pairs >> 8)).astype(np.uint8)
    blocks = starts[:, None] // BLOCK + np.arange(groups + 1 if is_shifted else groups)
    floats = scales.take(blocks, mode="clip")
    if is_shifted:
        floats = np.column_stack([floats, starts % BLOCK]).astype(np.float32)
    return np.concatenate([codes, floats.view(np.uint8)], 1)


def unpack(packed: Array, columns: int) -> Array:
    """Return the values of packed rows, in fp32."""
    groups = groups_in(columns)
    codes, rest = np.split(packed, [groups * BLOCK // 2], 1)
    floats = np.ascontiguousarray(rest).view(np.float32)
    values: Array = PAIRS.take(codes, 0).reshape(len(packed), groups, BLOCK)
    scales = floats[:, :groups, None]
    if floats.shape[1] > groups:
        is_in_next = np.arange(BLOCK) + floats[:, -1, None, None] >= BLOCK
        scales = np.where(is_in_next, floats[:, 1:-1, None], scales)
    values *= scales
    return values.reshape(len(packed), -1)[:, :columns]

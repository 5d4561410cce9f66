"""The Triton kernels for the packed rows of core/nf4.py, which they read as words of 32 bits.

A word has 8 values' indices, or one fp32. Each program takes one tile of the matrix.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def dequantise(
    packed: tl.tensor,
    codes: tl.tensor,  # [16]
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    IS_SHIFTED: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, 8 * WORDS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    words = tl.program_id(0) % across * WORDS + tl.arange(0, WORDS)[None, :, None]
    values = _values(packed, codes, rows, words, height, width, IS_SHIFTED)
    columns = 8 * words + tl.arange(0, 8)[None, None, :]
    is_inside = (rows < height) & (columns < width)
    tl.store(out + rows * width + columns, values.to(out.dtype.element_ty), is_inside)


@triton.jit(do_not_specialize=["count"])
def multiply(
    packed: tl.tensor,  # the groups' matrices, one below another
    codes: tl.tensor,
    x: tl.tensor,  # [tokens, width]
    ends: tl.tensor,  # [groups], where each one's tokens end; or None for one group
    out: tl.tensor,  # [tokens, height]
    count: tl.tensor,  # of tokens
    height: tl.tensor,  # of one matrix
    width: tl.tensor,
    IS_SHIFTED: tl.constexpr,
    SIDE: tl.constexpr,  # a tile's rows, and the tokens that it multiplies at a time
    WORDS: tl.constexpr,
) -> None:
    group = tl.program_id(1).to(tl.int64)
    start, stop = 0 * group, count
    if ends is not None:
        start, stop = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    outputs = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    rows, bottom = group * height + outputs[:, None, None], (group + 1) * height
    while start < stop:
        tokens = start + tl.arange(0, SIDE)[:, None]
        total = tl.zeros([SIDE, SIDE], tl.float32)
        for first in range(0, width, 8 * WORDS):
            words = first // 8 + tl.arange(0, WORDS)[None, :, None]
            tile = _values(packed, codes, rows, words, bottom, width, IS_SHIFTED)
            columns = first + tl.arange(0, 8 * WORDS)[None, :]
            tile = tl.where(columns < width, tile.reshape(SIDE, 8 * WORDS), 0)
            inputs = tl.load(x + tokens * width + columns, (tokens < stop) & (columns < width), 0)
            total = tl.dot(inputs, tile.to(inputs.dtype).T, total, input_precision="ieee")
        places = out + tokens * height + outputs[None, :]
        is_inside = (tokens < stop) & (outputs[None, :] < height)
        tl.store(places, total.to(out.dtype.element_ty), is_inside)
        start += SIDE


@triton.jit
def _values(
    packed: tl.tensor,
    codes: tl.tensor,
    rows: tl.tensor,  # [rows, 1, 1], in int64
    words: tl.tensor,  # [1, words, 1]
    height: tl.tensor,
    width: tl.tensor,
    IS_SHIFTED: tl.constexpr,
) -> tl.tensor:
    """Return the values of some rows' words, as [rows, words, 8] in fp32."""
    groups, places = tl.cdiv(width, 64), tl.arange(0, 8)[None, None, :]
    starts = packed + rows * (9 * groups + 2 * IS_SHIFTED)
    is_inside = (rows < height) & (8 * words < width)
    bits = tl.load(starts + words, is_inside, 0)
    indices = (bits >> 4 * (places ^ 1)) & 15  # the earlier one is a byte's high half

    floats = starts + 8 * groups
    if IS_SHIFTED:
        first = 8 * words + _floats(floats + groups + 1, rows < height).to(tl.int32)
        own = floats + first // 64
        is_in_own = first % 64 + places < 64
        scales = tl.where(is_in_own, _floats(own, is_inside), _floats(own + 1, is_inside))
    else:
        scales = _floats(floats + words // 8, is_inside)
    return tl.load(codes + indices) * scales


@triton.jit
def _floats(words: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(words, mask, 0).to(tl.float32, bitcast=True)

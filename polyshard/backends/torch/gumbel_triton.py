"""The Triton kernels of `gumbel_max`. Each program takes one block of columns of one row."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def count_ties(
    scores: tl.tensor,
    cutoff: tl.tensor,
    ties: tl.tensor,  # the result, [rows, blocks]: how many scores equal the floor
    stride: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    x = _scores(scores + row * stride, columns, width)
    is_tie = x == tl.load(cutoff + 2 * row)
    tl.store(ties + row * tl.num_programs(1) + block, tl.sum(is_tie.to(tl.int32), 0))


@triton.jit
def draw_in_blocks(
    scores: tl.tensor,
    tops: tl.tensor,  # [rows], each one's largest score
    streams: tl.tensor,
    temperature: tl.tensor,
    cutoff: tl.tensor,  # or None
    ties: tl.tensor,  # [rows, blocks], up to the end of each block; or None
    best: tl.tensor,  # the results, [rows, blocks]: the largest noisy score,
    winners: tl.tensor,  # and its column
    stride: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    result = row * tl.num_programs(1) + block
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    x = _scores(scores + row * stride, columns, width)
    top = tl.load(tops + row).to(tl.float32).to(tl.float64)
    noise = tl.log(-tl.log(_uniform(tl.load(streams + row), columns)))
    noisy = (x - top) / tl.load(temperature) - noise
    is_candidate = noisy > -float("inf")  # which a NaN is not
    if cutoff is not None:
        floor, quota = tl.load(cutoff + 2 * row), tl.load(cutoff + 2 * row + 1)
        is_tie = x == floor
        before = tl.load(ties + result - 1, block > 0, 0) + tl.cumsum(is_tie.to(tl.int32), 0) - 1
        is_candidate &= (x > floor) | (is_tie & (before.to(tl.float64) < quota))
    largest, place = tl.max(tl.where(is_candidate, noisy, -float("inf")), 0, return_indices=True)
    tl.store(best + result, largest)
    tl.store(winners + result, block * COLUMNS + place)


@triton.jit
def _scores(row: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, columns < width, -float("inf")).to(tl.float32).to(tl.float64)


@triton.jit
def _uniform(stream: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Compute `uniform(splitmix64(stream, index))` of core/random/addressed.py."""
    x = stream.to(tl.uint64) + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return (((x ^ (x >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52

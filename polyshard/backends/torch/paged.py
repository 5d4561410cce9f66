"""Paged attention on a GPU, as an operator that launches the kernels of `paged_triton.py`.

Grids depend on shapes alone, so a CUDA graph can hold them. Tiles are never chosen by timing, and
no sum is atomic, so the result is the same in every run.
"""

from __future__ import annotations

import math

import torch

from polyshard.backends.torch.fused import launching
from polyshard.core.backend import Tensor
from polyshard.core.kernels.paged import PAGE

_SIDE = 16  # the shortest side of a tile that Triton multiplies
_SHORTEST_SPAN = 256  # keys
_PROGRAMS = 256  # for one long sequence: about two for each of an H100's multiprocessors
_TILE = 32 << 10  # bytes of keys and values that a program reads at a time, if they are narrow
_WIDEST = 2304  # bytes of one key and its value, up to which tiles fit in 99 KiB of shared memory


def takes(q: Tensor, keys: Tensor, values: Tensor, capability: tuple[int, int]) -> bool:
    """Return whether the kernels serve these tensors on this GPU."""
    is_one_type = q.dtype == keys.dtype == values.dtype and q.itemsize <= 4
    fits = _token_bytes(keys, values is not keys) <= _WIDEST
    return is_one_type and fits and capability >= (8, 0) and not q.is_cpu


def _launch(
    q: Tensor,
    keys: Tensor,
    values: Tensor | None,
    table: Tensor,
    counts: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """Compute `Backend.paged_attention`. `values` is None if they are the keys."""
    from polyshard.backends.torch import paged_triton  # only a GPU's build of torch has Triton

    sequences, heads, dim = q.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    programs = kv_heads * math.ceil(group / _SIDE)  # for each span
    most_spans = _power_within(_PROGRAMS // programs, 2, 128)
    room = table.shape[1] * PAGE
    window = min(window or room, room)
    spans = min(math.ceil(window / _SHORTEST_SPAN), most_spans)
    front, back = _widths(dim)
    features = min(front, 64)

    out = q.new_empty(q.shape)
    parts = q.new_empty([sequences, heads, spans, dim], dtype=torch.float32)
    lses = parts.new_empty(parts.shape[:-1])
    inputs = (x if x is None else x.contiguous() for x in (q, keys, values, table, counts, bias))
    sinks = sinks if sinks is None else sinks.contiguous()
    with launching("paged attention", q):
        paged_triton.attend_within_spans[sequences, programs, spans](
            *inputs,
            parts,
            lses,
            table_width=table.shape[1],
            bias_width=0 if bias is None else bias.shape[2],
            window=window,
            scale=scale,
            softcap=softcap or None,
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=dim,
            PAGE=PAGE,
            SHORTEST_SPAN=_SHORTEST_SPAN,
            MOST_SPANS=most_spans,
            HEADS=_SIDE,
            KEYS=_power_within(_TILE // _token_bytes(keys, values is not None), _SIDE, 64),
            FRONT=front,
            BACK=back,
            num_stages=2,
        )
        paged_triton.join_spans[sequences * heads, math.ceil(dim / features)](
            parts,
            lses,
            sinks,
            out,
            spans,
            HEADS=heads,
            DIM=dim,
            MOST_SPANS=most_spans,
            FEATURES=features,
        )
    return out


attention = torch.library.custom_op(
    "polyshard::paged_attention",
    _launch,
    mutates_args=(),
    schema="(Tensor q, Tensor keys, Tensor? values, Tensor table, Tensor counts, float scale,"
    " int? window, float? softcap, Tensor? bias, Tensor? sinks) -> Tensor",
)
attention.register_fake(lambda q, *_: q.new_empty(q.shape))


def _widths(dim: int) -> tuple[int, int]:
    """Return the widths of two tiles that cover `dim` features. The second may be 0."""
    front = _power_within(dim, _SIDE, dim)
    return front, _power_within(2 * (dim - front) - 1, _SIDE, front) if dim > front else 0


def _token_bytes(keys: Tensor, has_values: bool) -> int:
    """Return the bytes that one head's key takes in tiles, with its value if that is apart."""
    return sum(_widths(keys.shape[2])) * int(keys.itemsize) * (2 if has_values else 1)


def _power_within(number: int, least: int, most: int) -> int:
    """Round down to a power of two that is at most `most`, but not to less than `least`."""
    return 1 << (max(min(number, most), least).bit_length() - 1)

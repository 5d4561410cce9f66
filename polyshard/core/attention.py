"""Attention over sequences laid end to end."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from polyshard.core.backend import Backend, Tensor
from polyshard.core.dropout import AttentionDropout


def attend(
    ops: Backend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int],
    scale: float,
    dropout: AttentionDropout | None = None,
) -> Tensor:
    """Causal attention within each sequence: [tokens, heads, dim] -> [tokens, heads * dim].

    Neighbours of one length share a kernel call, so a batch without padding is a single call.
    """
    runs = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
    sizes = [length * count for length, count in runs]
    parts = zip(*(ops.split(x, sizes, 0) if len(runs) > 1 else [x] for x in (q, k, v)), strict=True)
    outputs, start = [], 0
    for (length, count), size, part in zip(runs, sizes, parts, strict=True):
        q, k, v = (x.reshape([count, length, *x.shape[1:]]) for x in part)
        mask = dropout and dropout.of(slice(start, start + size), length)
        outputs.append(ops.attention(q, k, v, scale, mask).reshape([size, -1]))
        start += size
    return ops.concat(outputs, 0) if len(outputs) > 1 else outputs[0]

"""The two Triton kernels of paged attention. `paged.py` launches them, on dense tensors.

A sequence's keys are cut into spans, so that one long sequence can fill a GPU. The first kernel
attends within each span, and the second weighs the spans' results by their log-sum-exps.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit(
    do_not_specialize=["table_width", "bias_width", "window"],
    do_not_specialize_on_alignment=["table", "counts"],
)
def attend_within_spans(
    q: tl.tensor,  # [sequences, heads, DIM]
    keys: tl.tensor,  # [rows, KV_HEADS, DIM]
    values: tl.tensor,  # likewise, or None if they are the keys
    table: tl.tensor,  # [sequences, table_width]
    counts: tl.tensor,  # [sequences]
    bias: tl.tensor,  # [sequences, heads, bias_width], or None
    parts: tl.tensor,  # the results, [sequences, heads, spans, DIM]
    lses: tl.tensor,  # [sequences, heads, spans], with -inf for a span that has no keys
    table_width: tl.tensor,
    bias_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,  # or None
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SHORTEST_SPAN: tl.constexpr,
    MOST_SPANS: tl.constexpr,
    HEADS: tl.constexpr,  # of one group, in a tile
    KEYS: tl.constexpr,  # in a tile
    FRONT: tl.constexpr,  # a tile's sides are powers of two, so 576 features are 512 and 64
    BACK: tl.constexpr,
) -> None:
    sequence, span = tl.program_id(0).to(tl.int64), tl.program_id(2)
    kv_head = tl.program_id(1) % KV_HEADS
    members = tl.program_id(1) // KV_HEADS * HEADS + tl.arange(0, HEADS)
    heads, is_head = (sequence * KV_HEADS + kv_head) * GROUP + members, members < GROUP
    results = heads * tl.num_programs(2) + span

    # The spans follow from this sequence alone, so its neighbours cannot change its rounding.
    count = tl.load(counts + sequence)
    seen = tl.minimum(count, window)
    length = tl.maximum(tl.cdiv(seen, MOST_SPANS * KEYS) * KEYS, SHORTEST_SPAN)
    start = count - seen + span * length
    stop = tl.minimum(start + length, count)
    if start >= count:
        tl.store(lses + results, -float("inf"), is_head)
        return

    q_front = _load(q, heads, is_head, 0, FRONT, DIM)
    out_front = tl.zeros([HEADS, FRONT], tl.float32)
    if BACK:
        q_back = _load(q, heads, is_head, FRONT, BACK, DIM)
        out_back = tl.zeros([HEADS, BACK], tl.float32)
    top = tl.full([HEADS], -3e38, tl.float32)  # finite, since a bias may hide a whole tile
    total = tl.zeros([HEADS], tl.float32)
    for first in range(start, stop, KEYS):
        places = first + tl.arange(0, KEYS)
        is_key = places < stop
        pages = tl.load(table + sequence * table_width + places // PAGE, is_key, 0)
        rows = (pages.to(tl.int64) * PAGE + places % PAGE) * KV_HEADS + kv_head

        front = _load(keys, rows, is_key, 0, FRONT, DIM)
        scores = tl.dot(q_front, tl.trans(front), input_precision="ieee")  # and not TF32
        if BACK:
            back = _load(keys, rows, is_key, FRONT, BACK, DIM)
            scores = tl.dot(q_back, tl.trans(back), scores, input_precision="ieee")
        scores *= scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        if bias is not None:
            cells = heads[:, None] * bias_width + places[None, :]
            scores += tl.load(bias + cells, is_head[:, None] & is_key[None, :], 0).to(tl.float32)
        scores = tl.where(is_key[None, :], scores, -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
        weights = weights.to(front.dtype)
        if values is not None:
            front = _load(values, rows, is_key, 0, FRONT, DIM)
        out_front = tl.dot(weights, front, out_front * decay[:, None], input_precision="ieee")
        if BACK:
            if values is not None:
                back = _load(values, rows, is_key, FRONT, BACK, DIM)
            out_back = tl.dot(weights, back, out_back * decay[:, None], input_precision="ieee")

    tl.store(lses + results, top + tl.log(total), is_head)
    _store(parts, results, is_head, 0, out_front / total[:, None], DIM)
    if BACK:
        _store(parts, results, is_head, FRONT, out_back / total[:, None], DIM)


@triton.jit(do_not_specialize=["spans"], do_not_specialize_on_alignment=["sinks"])
def join_spans(
    parts: tl.tensor,
    lses: tl.tensor,
    sinks: tl.tensor,  # [HEADS], or None
    out: tl.tensor,  # [sequences, HEADS, DIM]
    spans: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MOST_SPANS: tl.constexpr,
    FEATURES: tl.constexpr,  # in a tile
) -> None:
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * FEATURES
    each = tl.arange(0, MOST_SPANS)
    lse = tl.load(lses + head * spans + each, each < spans, -float("inf"))
    top = tl.max(lse, 0)
    weights = tl.exp(lse - top)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head % HEADS).to(tl.float32) - top)
    part = _load(parts, head * spans + each, lse > -float("inf"), first, FEATURES, DIM)
    joined = tl.sum(part * weights[:, None], 0) / total
    features = first + tl.arange(0, FEATURES)
    tl.store(out + head * DIM + features, joined.to(out.dtype.element_ty), features < DIM)


@triton.jit
def _load(
    matrix: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Read `WIDTH` columns of some rows of a matrix, with zeros for those that it lacks."""
    columns = first + tl.arange(0, WIDTH)[None, :]
    return tl.load(matrix + rows[:, None] * DIM + columns, is_row[:, None] & (columns < DIM), 0)


@triton.jit
def _store(
    matrix: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    first: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    columns = first + tl.arange(0, tile.shape[1])[None, :]
    tl.store(matrix + rows[:, None] * DIM + columns, tile, is_row[:, None] & (columns < DIM))

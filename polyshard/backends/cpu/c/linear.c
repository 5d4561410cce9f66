// out = x @ weight.T + bias + total. An item is PANEL rows of the weight.
//
// A weight in NF4 comes with the codes. It is dequantised a few rows at a time, into memory that
// stays in the cache, so the result has the bits of the product with the dequantised matrix.
#include <stdlib.h>

#include "dots.h"
#include "nf4.h"

enum { PANEL = 16 };
enum { CHUNK = 3072 };  // bytes of a row at a time, so that a tile's inputs stay in the L1 cache
// A block of rows has bytes that fit in the L2 cache, but enough rows to pay for reading weights.
enum { BLOCK = 300000, LEAST_BLOCK_ROWS = 96 };

// Add the products of some rows with some weights to `sums`.
INLINE void add_products(floats sums[], Rows x, Rows weights, long size, enum type type,
                         Ahead *ahead) {
    for (long left = size; left > 0; left -= CHUNK, x.data += CHUNK, weights.data += CHUNK) {
        floats products[ROWS];
        dots(products, x, weights, min(CHUNK, left), type, *ahead);
        ahead->start += (long)(LANES * min(CHUNK, left) * ahead->share);
        for (long i = 0; i < x.count; i++) sums[i] += products[i];
    }
}

// Return some rows of an NF4 weight in the type of `x`, written to `room`.
INLINE Rows unpacked(const Call *call, long start, long count, Rows room) {
    const View *x = call->views + 1, *weight = x + 1, *codes = x + 4;
    for (long i = 0; i < count; i++) {
        Row to = packed(room.data + i * room.stride, x->type, x->shape[3]);
        unpack(to, row_at(weight, 0, start + i), codes);
    }
    return (Rows){room.data, room.stride, count};
}

// Compute the rows from `top` to before `bottom`, for some panels.
NOINLINE void multiply(const Call *call, long top, long bottom, long first, long last, Rows room) {
    const View *out = call->views, *x = out + 1, *weight = out + 2;
    const View *bias = out + 3, *total = out + 4;
    long end = min(last * PANEL, weight->shape[2]), groups = (bottom - top + ROWS - 1) / ROWS;
    for (long column = first * PANEL; column < end; column += LANES) {
        // These weights stay in the cache while the rows pass by, and the next ones come in.
        Rows weights = {address(weight, 0, column), weight->stride[2], min(LANES, end - column)};
        Ahead ahead = {address(weight, 0, column + LANES), 1.0f / groups};
        if (room.data) {
            weights = unpacked(call, column, weights.count, room);
            ahead.share *= (float)weight->shape[3] / (x->shape[3] * x->itemsize);
        }
        floats biases = bias->data ? get(row_at(bias, 0, 0), column) : splat(0), sums[ROWS];
        for (long start = top; start < bottom; start += ROWS) {
            Rows inputs = {address(x, 0, start), x->stride[2], min(ROWS, bottom - start)};
            UNROLLED for (int i = 0; i < ROWS; i++) sums[i] = biases;
            add_products(sums, inputs, weights, x->shape[3] * x->itemsize, x->type, &ahead);
            for (long i = 0; i < inputs.count; i++) {
                if (total->data) sums[i] += get(row_at(total, 0, start + i), column);
                put(row_at(out, 0, start + i), column, sums[i]);
            }
        }
    }
}

bool linear(const Call *call, long first, long last) {
    const View *x = call->views + 1, *codes = x + 4;
    // Its rows are an odd number of cache lines apart, so as to use all sets of a cache.
    Rows room = {.stride = ((x->shape[3] * x->itemsize + 63) / 64 | 1) * 64};
    if (codes->data && !(room.data = aligned_alloc(64, LANES * room.stride))) return false;
    long rows = x->shape[2], size = rows * x->shape[3] * x->itemsize;
    long blocks = max(1, min(size / BLOCK, rows / LEAST_BLOCK_ROWS));
    long height = (rows + blocks * ROWS - 1) / (blocks * ROWS) * ROWS;
    for (long top = 0; top < rows; top += height)
        multiply(call, top, min(top + height, rows), first, last, room);
    free((void *)room.data);
    return true;
}

// Each run of rows has its own matrix in a stack, as experts do. An item is a panel of each matrix.
bool grouped_linear(const Call *call, long first, long last) {
    const View *counts = call->views + 3;
    Call group = {.views = {call->views[0], call->views[1], call->views[2], [5] = call->views[4]}};
    View *out = group.views, *x = out + 1, *weight = out + 2;
    long rows_left = x->shape[2];
    weight->shape[2] = out->shape[3];
    for (long i = 0; i < counts->shape[3]; i++) {
        long rows = x->shape[2] = integer(counts, 0, i);
        if (rows < 0 || rows > rows_left) return false;
        if (rows && !linear(&group, first, last)) return false;
        out->data = address(out, 0, rows), x->data = address(x, 0, rows), rows_left -= rows;
        weight->data = address(weight, 0, weight->shape[2]);
    }
    return rows_left == 0;
}

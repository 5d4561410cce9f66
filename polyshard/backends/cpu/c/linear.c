// out = x @ weight.T + bias + total. An item is PANEL rows of the weight.
#include "dots.h"

enum { PANEL = 16 };

bool linear(const Call *call, long first, long last) {
    const View *out = call->views, *x = out + 1, *weight = out + 2;
    const View *bias = out + 3, *total = out + 4;
    long rows = x->shape[2], width = x->shape[3], end = min(last * PANEL, weight->shape[2]);
    long stride = weight->stride[2], groups = (rows + ROWS - 1) / ROWS;
    for (long column = first * PANEL; column < end; column += LANES) {
        // These weights stay in the cache while all rows pass by, and the next ones come in.
        Rows weights = {address(weight, 0, column), stride, min(LANES, end - column)};
        Ahead ahead = {weights.data + LANES * stride, 1.0f / groups};
        floats biases = bias->data ? get(row_at(bias, 0, 0), column) : splat(0), products[ROWS];
        for (long start = 0; start < rows; start += ROWS) {
            Rows inputs = {address(x, 0, start), x->stride[2], min(ROWS, rows - start)};
            dots(products, inputs, weights, width, x->type, ahead);
            ahead.start += LANES * stride / groups;
            for (long i = 0; i < inputs.count; i++) {
                floats y = products[i] + biases;
                if (total->data) y += get(row_at(total, 0, start + i), column);
                put(row_at(out, 0, start + i), column, y);
            }
        }
    }
    return true;
}

// Each run of rows has its own matrix in a stack, as experts do. An item is a panel of each matrix.
bool grouped_linear(const Call *call, long first, long last) {
    const View *counts = call->views + 3;
    Call group = {.views = {call->views[0], call->views[1], call->views[2]}};
    View *out = group.views, *x = out + 1, *weight = out + 2;
    long rows_left = x->shape[2];
    weight->shape[2] = out->shape[3];
    for (long i = 0; i < counts->shape[3]; i++) {
        long rows = x->shape[2] = integer(counts, 0, i);
        if (rows < 0 || rows > rows_left) return false;
        if (rows) linear(&group, first, last);
        out->data = address(out, 0, rows), x->data = address(x, 0, rows), rows_left -= rows;
        weight->data = address(weight, 0, weight->shape[2]);
    }
    return rows_left == 0;
}

// Kernels that move values of any type unchanged. An item is a row that is moved.
#include "launch.h"

static void move_row(Row to, Row from, long itemsize) {
    if (to.stride == itemsize && from.stride == itemsize)
        memmove(to.data, from.data, to.width * itemsize);
    else
        for (long i = 0; i < to.width; i++)
            memmove(to.data + i * to.stride, from.data + i * from.stride, itemsize);
}

bool move(const Call *call, long first, long last) {
    const View *out = call->views, *x = out + 1;
    for (long i = first; i < last; i++) move_row(row(out, i), row(x, i), out->itemsize);
    return true;
}

bool take_rows(const Call *call, long first, long last) {
    const View *out = call->views, *x = out + 1, *index = out + 2;
    for (long i = first; i < last; i++) {
        long source = integer(index, 0, i);
        if (source < 0 || source >= x->shape[2]) return false;
        move_row(row_at(out, 0, i), row_at(x, 0, source), out->itemsize);
    }
    return true;
}

// All rows are one item, so that equal indices cannot race.
bool put_rows(const Call *call, long first, long last) {
    const View *out = call->views, *x = out + 1, *index = out + 2;
    for (long i = 0; i < x->shape[2]; i++) {
        long target = integer(index, 0, i);
        if (target < 0 || target >= out->shape[2]) return false;
        move_row(row_at(out, 0, target), row_at(x, 0, i), out->itemsize);
    }
    return true;
}

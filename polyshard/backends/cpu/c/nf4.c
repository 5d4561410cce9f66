// Dequantising a matrix. An item is a row.
#include "nf4.h"

bool dequantise(const Call *call, long first, long last) {
    const View *out = call->views, *rows = out + 1, *codes = out + 2;
    for (long i = first; i < last; i++) unpack(row_at(out, 0, i), row_at(rows, 0, i), codes);
    return true;
}

// Dequantising a matrix. An item is a row.
#include <sys/mman.h>

#include "nf4.h"

enum { HUGE_PAGE = 1 << 21, LARGE = 1 << 26 };  // bytes

// The heap keeps no block so large, and faults in small pages cost many times its filling.
static void ask_for_huge_pages(char *start, long size) {
#ifdef MADV_HUGEPAGE
    long skipped = -(uintptr_t)start % HUGE_PAGE;
    if (size >= LARGE) madvise(start + skipped, (size - skipped) & -HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

bool dequantise(const Call *call, long first, long last) {
    const View *out = call->views, *rows = out + 1, *codes = out + 2;
    ask_for_huge_pages(out->data, out->shape[2] * out->shape[3] * out->itemsize);
    for (long i = first; i < last; i++) unpack(row_at(out, 0, i), row_at(rows, 0, i), codes);
    return true;
}

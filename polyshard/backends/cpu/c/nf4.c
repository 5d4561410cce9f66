// Dequantising a matrix. An item is a row.
#include <sys/mman.h>

#include "nf4.h"

enum { HUGE_PAGE = 1 << 21, LARGE = 1 << 26 };  // bytes

// A large matrix gets new pages for each matmul.
// Faulting them in 4 KiB at a time would cost many times as much as filling them.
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

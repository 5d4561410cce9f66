// Dot products of a few rows with a few others, the heart of linear layers and of attention.
//
// Both operands are read as they lie in memory. Every product adds its terms in the same order,
// so a row's results do not depend on how many rows come with it.
#pragma once
#include "launch.h"

// A tile's ROWS x 4 sums stay in registers, of which x86 has only 16 before AVX-512.
#if __x86_64__ && !__AVX512F__
#define ROWS 3
#else
#define ROWS 6
#endif

// Call an inline function with `rows` and `type` as constants, so that each case gets its own loop.
#define SPECIALISED(f, rows, type, ...)                    \
    (type == FP32   ? FOR_ROWS(f, rows, FP32, __VA_ARGS__) \
     : type == BF16 ? FOR_ROWS(f, rows, BF16, __VA_ARGS__) \
                    : FOR_ROWS(f, rows, FP16, __VA_ARGS__))
#define FOR_ROWS(f, rows, ...)                   \
    (rows == 1               ? f(1, __VA_ARGS__) \
     : rows == 2             ? f(2, __VA_ARGS__) \
     : rows == 3 && ROWS > 3 ? f(3, __VA_ARGS__) \
     : rows == 4 && ROWS > 4 ? f(4, __VA_ARGS__) \
     : rows == 5 && ROWS > 5 ? f(5, __VA_ARGS__) \
                             : f(ROWS, __VA_ARGS__))

#if __AVX512BF16__
#define IS_PAIRED(type) (type == BF16)  // a lane holds two values, and one instruction takes both
#define DOT_PAIRS(sum, a, b) (floats) _mm512_dpbf16_ps((__m512)sum, (__m512bh)a, (__m512bh)b)
#else
#define IS_PAIRED(type) false
#define DOT_PAIRS(sum, a, b) sum
#endif

// Some contiguous rows that are `stride` bytes apart.
typedef struct {
    const char *data;
    long stride, count;
} Rows;

// Memory that will be needed soon. It is prefetched at `share` times the pace at which `b` is read.
typedef struct {
    const char *start;
    float share;
} Ahead;

// Keep a vector in a register. GCC would load it again for each of its uses.
INLINE floats held(floats x) {
#if __x86_64__
    __asm__("" : "+v"(x));
#endif
    return x;
}

INLINE void accumulate(int rows, enum type type, floats sums[][4], const char *a[], const char *b[],
                       long at) {
    enum type loaded = IS_PAIRED(type) ? FP32 : type;
    floats x[ROWS];
    UNROLLED for (int i = 0; i < rows; i++) x[i] = held(load(a[i] + at, loaded));
    UNROLLED for (int j = 0; j < 4; j++) {
        floats y = held(load(b[j] + at, loaded));
        UNROLLED for (int i = 0; i < rows; i++)
            sums[i][j] = IS_PAIRED(type) ? DOT_PAIRS(sums[i][j], x[i], y) : sums[i][j] + x[i] * y;
    }
}

// Summing the lanes of many vectors at once is a transposition with additions along the way. It
// goes first within each group of four lanes, where shuffles are cheap, and then between groups.
#define LOW_ONES(i) i / 4 * 4 + i % 4 / 2 + i % 2 * LANES
#define HIGH_ONES(i) LOW_ONES(i) + 2
#define LOW_TWOS(i) i / 4 * 4 + i % 2 + i % 4 / 2 * LANES
#define HIGH_TWOS(i) LOW_TWOS(i) + 2
#define LOW_FOURS(i) i / 4 * 8 + i % 4
#define HIGH_FOURS(i) LOW_FOURS(i) + 4
#define FOLD(a, b, kind) (SHUFFLE(a, b, LOW_##kind) + SHUFFLE(a, b, HIGH_##kind))

INLINE floats fold_within_groups(const floats x[4]) {
    return FOLD(FOLD(x[0], x[1], ONES), FOLD(x[2], x[3], ONES), TWOS);
}

INLINE floats fold_groups(floats x[LANES / 4]) {
    UNROLLED for (int n = LANES / 8; n > 0; n /= 2)
        UNROLLED for (int i = 0; i < n; i++) x[i] = FOLD(x[2 * i], x[2 * i + 1], FOURS);
    return x[0];
}

// Copy the end of a row, which is shorter than a vector, and fill it up with zeros.
NOINLINE const char *pad(floats *copy, const char *end, long size) {
    *copy = (floats){};
    return memcpy(copy, end, size);
}

INLINE void tiles(int rows, enum type type, floats products[], Rows a, Rows b, long size,
                  Ahead ahead) {
    long step = IS_PAIRED(type) ? sizeof(floats) : LANES * bytes(type), rest = size % step;
    long whole = size - rest, pace = 4 * step * ahead.share;
    floats folded[ROWS][LANES / 4];
    for (long tile = 0; tile < LANES / 4; tile++) {
        const char *x[ROWS], *y[4], *x_ends[ROWS], *y_ends[4];
        UNROLLED for (int i = 0; i < rows; i++) x[i] = a.data + i * a.stride;
        UNROLLED for (int j = 0; j < 4; j++)
            y[j] = b.data + min(4 * tile + j, b.count - 1) * b.stride;
        floats sums[ROWS][4] = {}, x_pad[ROWS], y_pad[4];
        if (rest) {
            UNROLLED for (int i = 0; i < rows; i++) x_ends[i] = pad(x_pad + i, x[i] + whole, rest);
            UNROLLED for (int j = 0; j < 4; j++) y_ends[j] = pad(y_pad + j, y[j] + whole, rest);
            accumulate(rows, type, sums, x_ends, y_ends, 0);
        }
        for (long at = 0; at < whole; at += step, ahead.start += pace) {
            __builtin_prefetch(ahead.start);
            if (pace > 64)
                UNROLLED for (int j = 1; j < 4; j++) __builtin_prefetch(ahead.start + 64 * j);
            accumulate(rows, type, sums, x, y, at);
        }
        UNROLLED for (int i = 0; i < rows; i++) folded[i][tile] = fold_within_groups(sums[i]);
    }
    UNROLLED for (int i = 0; i < rows; i++) products[i] = fold_groups(folded[i]);
}

// Set lane j of `products[i]` to a[i] . b[j], for up to ROWS rows of `a` and LANES rows of `b`.
// Each row has `size` bytes.
INLINE void dots(floats products[], Rows a, Rows b, long size, enum type type, Ahead ahead) {
    SPECIALISED(tiles, a.count, type, products, a, b, size, ahead);
}

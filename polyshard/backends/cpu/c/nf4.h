// Reading the packed rows that core/nf4.py describes.
#pragma once
#include "launch.h"

enum { GROUP = 64 };  // values that share a scale

// The 16 values that a block's indices stand for: fp32, or a 16-bit type in the low halves.
typedef union {
    words vectors[16 / LANES];
    uint32_t entries[16];
} Table;

INLINE Table scaled_codes(const Table *codes, const char *scale, enum type type) {
    float factor;
    memcpy(&factor, scale, sizeof factor);
    Table table;
    UNROLLED for (int i = 0; i < 16 / LANES; i++) {
        floats x = (floats)codes->vectors[i] * factor;
        table.vectors[i] = type == FP32 ? (words)x : type == BF16 ? to_bf16(x) : to_fp16(x);
    }
    return table;
}

// Look up the low four bits of each lane.
INLINE words look_up(const Table *table, words indices) {
#if __AVX512F__
    return (words)_mm512_permutexvar_epi32((__m512i)indices, (__m512i)table->vectors[0]);
#elif __AVX2__
    __m256 low = _mm256_permutevar8x32_ps((__m256)table->vectors[0], (__m256i)indices);
    __m256 high = _mm256_permutevar8x32_ps((__m256)table->vectors[1], (__m256i)indices);
    return (words)_mm256_blendv_ps(low, high, (__m256)(indices << 28));
#else
#define ENTRY(i) table->entries[indices[i] & 15]
    return (words){EACH(ENTRY)};
#endif
}

INLINE words load_bytes(const char *from) {
#if __AVX512F__
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif __AVX2__
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
#else
#define BYTE(i) (uint8_t) from[i]
    return (words){EACH(BYTE)};
#endif
}

#define FIRST_PAIRS(i) i / 2 + i % 2 * LANES
#define LAST_PAIRS(i) FIRST_PAIRS(i) + LANES / 2

// Write a group's values. The last `shift` of them are in the block that has the `next` table.
INLINE void unpack_group(char *to, enum type type, const char *indices, const Table *own,
                         const Table *next, int32_t shift) {
    UNROLLED for (int at = 0; at < GROUP; at += 2 * LANES) {
        words both = load_bytes(indices + at / 2), values[2];  // at even places, and at odd ones
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            words index = odd ? both : both >> 4;
            ints is_in_next = 2 * (ints){EACH(LANE)} + at + odd >= GROUP - shift;
            floats x = (floats)look_up(own, index);
            values[odd] = (words)(shift ? where(is_in_next, (floats)look_up(next, index), x) : x);
        }
        if (type == FP32) {
            store(to + 4 * at, FP32, (floats)SHUFFLE(values[0], values[1], FIRST_PAIRS));
            store(to + 4 * (at + LANES), FP32, (floats)SHUFFLE(values[0], values[1], LAST_PAIRS));
        } else {
            store(to + 2 * at, FP32, (floats)(values[0] | values[1] << 16));
        }
    }
}

INLINE void unpack_as(enum type type, int32_t shift, Row to, const char *indices, Table codes) {
    const char *scales = indices + (to.width + GROUP - 1) / GROUP * GROUP / 2;
    for (long left = to.width; left > 0; left -= GROUP, indices += GROUP / 2, scales += 4) {
        Table own = scaled_codes(&codes, scales, type);
        Table next = shift ? scaled_codes(&codes, scales + 4, type) : own;
        char last[4 * GROUP];
        unpack_group(left < GROUP ? last : to.data, type, indices, &own, &next, shift);
        if (left < GROUP) memcpy(to.data, last, left * bytes(type));
        to.data += GROUP * bytes(type);
    }
}

// Write the values of a packed row to a contiguous row. `codes` has the 16 codes in fp32.
NOINLINE void unpack(Row to, Row from, const View *codes) {
    float before = 0;
    if (from.width > (to.width + GROUP - 1) / GROUP * (GROUP / 2 + 4))
        memcpy(&before, from.data + from.width - 4, sizeof before);
    int32_t shift = before;
    Table raw;
    memcpy(&raw, codes->data, sizeof raw);
#define UNPACK_AS(type) \
    (shift ? unpack_as(type, shift, to, from.data, raw) : unpack_as(type, 0, to, from.data, raw))
    to.type == FP32 ? UNPACK_AS(FP32) : to.type == BF16 ? UNPACK_AS(BF16) : UNPACK_AS(FP16);
}

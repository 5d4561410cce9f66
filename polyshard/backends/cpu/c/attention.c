// Attention of one query for each sequence over a pool of pages, as in flash-decoding.
//
// A sequence's keys are cut into spans. From each span a query gets a part: the weighted sum of
// the values, the largest score and the sum of the weights. Its parts are then joined.
#include <float.h>

#include "dots.h"

enum { PAGE = 16, SPAN = 256 };
enum { AHEAD = 64 };  // rows are asked for this far ahead, since a processor cannot foresee pages
enum { OUT, Q, KEYS, VALUES, TABLE, COUNTS, BIAS, PARTS };  // the views
enum { WINDOW, SCALE, SOFTCAP };                            // the numbers

typedef float Scores[SPAN + LANES];

// Some keys of one KV head of one sequence.
typedef struct {
    long sequence, kv_head, start, count;
    const char *rows[2 * SPAN + AHEAD + LANES];  // the keys, the values, and filling
} Span;

static long first_key(const Call *call, long length) {
    return call->numbers[WINDOW] ? max(0, length - (long)call->numbers[WINDOW]) : 0;
}

// The parts are [sequences, heads, spans, dim + 2] in fp32.
static float *part(const Call *call, long sequence, long head, long span) {
    const View *parts = call->views + PARTS;
    return (float *)(address(parts, head, span) + sequence * parts->stride[0]);
}

static bool find_rows(const Call *call, Span *span) {
    const View *keys = call->views + KEYS, *values = call->views + VALUES;
    long count = span->count, key_stride = keys->stride[1], value_stride = values->stride[1];
    for (long i = 0; i < count;) {
        long key = span->start + i, page = integer(call->views + TABLE, span->sequence, key / PAGE);
        if (page < 0 || page >= keys->shape[1] / PAGE) return false;
        const char *k = address(keys, page * PAGE + key % PAGE, span->kv_head);
        const char *v = address(values, page * PAGE + key % PAGE, span->kv_head);
        for (long end = min(i + PAGE - key % PAGE, count); i < end; i++) {
            span->rows[i] = k, span->rows[count + i] = v;
            k += key_stride, v += value_stride;
        }
    }
    for (long i = 0; i < AHEAD + LANES; i++) span->rows[2 * count + i] = keys->data;
    return true;
}

INLINE void prefetch(const char *const rows[], int count, long start, long end) {
    for (long at = start; at < end; at += 64)
        UNROLLED for (int i = 0; i < count; i++) __builtin_prefetch(rows[i] + at);
}

NOINLINE void score(Scores scores[], Rows queries, const View *keys, const Span *span) {
    long dim = keys->shape[3], size = dim * keys->itemsize;
    prefetch(span->rows, AHEAD, 0, size);
    for (long i = 0, count; i < span->count; i += count) {
        count = min(LANES - (span->start + i) % LANES, span->count - i);  // all in one page
        prefetch(span->rows + i + AHEAD, LANES, 0, size);
        floats products[ROWS];
        Rows some = {span->rows[i], keys->stride[1], count};
        dots(products, queries, some, dim, keys->type, (Ahead){some.data});
        for (long j = 0; j < queries.count; j++) store(scores[j] + i, FP32, products[j]);
    }
}

// Turn `count` products into weights, and keep their largest score and their sum in `statistics`.
NOINLINE void weigh(const Call *call, float *scores, long count, Row bias, float statistics[2]) {
    float scale = call->numbers[SCALE], cap = call->numbers[SOFTCAP];
    floats tops = splat(-FLT_MAX), total = {};  // finite, even if a bias hides every key
    for (long i = 0; i < count; i += LANES) {
        floats x = load(scores + i, FP32) * scale;
        if (cap) x = cap - 2 * cap / (exponential(x * (2 / cap)) + 1);
        x = padded(bias.data ? x + get(bias, i) : x, count - i, -INFINITY);
        tops = larger(x, tops);
        store(scores + i, FP32, x);
    }
    float top = largest(tops);
    for (long i = 0; i < count; i += LANES) {
        floats weights = exponential(load(scores + i, FP32) - top);
        total += weights;
        store(scores + i, FP32, weights);
    }
    statistics[0] = top, statistics[1] = sum(total);
}

// Sum four vectors' worth of the values, from `column` on, for each of `rows` queries.
INLINE void mix(int rows, enum type type, float *outs[], Scores weights[], const Span *span,
                long column) {
    const char *const *values = span->rows + span->count;
    long start = column * bytes(type), step = LANES * bytes(type);
    floats sums[ROWS][4] = {};
    for (long key = 0; key < span->count; key++) {
        UNROLLED for (int j = 0; j < 4; j++) {
            long at = start + j * step;
            if (j * step % 64 == 0) __builtin_prefetch(values[key + AHEAD] + at);
            floats value = held(load(values[key] + at, type));
            UNROLLED for (int i = 0; i < rows; i++) sums[i][j] += weights[i][key] * value;
        }
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < 4; j++) store(outs[i] + column + j * LANES, FP32, sums[i][j]);
}

NOINLINE void mix_values(float *outs[], Scores weights[], long rows, const View *values,
                         const Span *span) {
    long column = 0, dim = values->shape[3], type = values->type;
    for (; column + 4 * LANES <= dim; column += 4 * LANES)
        SPECIALISED(mix, rows, type, outs, weights, span, column);
    for (; column < dim; column += LANES) {
        floats sums[ROWS] = {};
        for (long key = 0; key < span->count; key++) {
            floats value = get(packed(span->rows[span->count + key], type, dim), column);
            UNROLLED for (int i = 0; i < ROWS; i++)
                if (i < rows) sums[i] += weights[i][key] * value;
        }
        UNROLLED for (int i = 0; i < ROWS; i++)
            if (i < rows) put(packed(outs[i], FP32, dim), column, sums[i]);
    }
}

// Make the parts of all the queries that share a span's KV head.
static void make_parts(const Call *call, const Span *span) {
    const View *q = call->views + Q, *keys = call->views + KEYS, *biases = call->views + BIAS;
    long group = q->shape[2] / keys->shape[2], end = (span->kv_head + 1) * group;
    for (long head = end - group; head < end; head += ROWS) {
        Rows queries = {address(q, span->sequence, head), q->stride[2], min(ROWS, end - head)};
        Scores scores[ROWS];
        float *outs[ROWS];
        score(scores, queries, keys, span);
        for (long i = 0; i < queries.count; i++) {
            Row bias = row_at(biases, span->sequence, head + i);
            outs[i] = part(call, span->sequence, head + i, span->start / SPAN);
            weigh(call, scores[i], span->count, slice(bias, span->start, span->count),
                  outs[i] + q->shape[3]);
        }
        mix_values(outs, scores, queries.count, call->views + VALUES, span);
    }
}

// An item is one span of one KV head of one sequence.
bool attend_to_spans(const Call *call, long first, long last) {
    long kv_heads = call->views[KEYS].shape[2], spans = call->views[PARTS].shape[2];
    for (long item = first; item < last; item++) {
        Span span;
        span.sequence = item / spans / kv_heads, span.kv_head = item / spans % kv_heads;
        long length = integer(call->views + COUNTS, 0, span.sequence);
        if (length < 1 || length > call->views[TABLE].shape[3] * PAGE) return false;
        span.start = max(item % spans * SPAN, first_key(call, length));
        span.count = min((item % spans + 1) * SPAN, length) - span.start;
        if (span.count <= 0) continue;
        if (!find_rows(call, &span)) return false;
        make_parts(call, &span);
    }
    return true;
}

// An item is one head of one sequence.
bool join_spans(const Call *call, long first, long last) {
    const View *out = call->views + OUT;
    long heads = out->shape[2], dim = out->shape[3];
    for (long item = first; item < last; item++) {
        long sequence = item / heads, length = integer(call->views + COUNTS, 0, sequence);
        long start = first_key(call, length) / SPAN, spans = (length - 1) / SPAN + 1 - start;
        float(*parts)[dim + 2] = (void *)part(call, sequence, item % heads, start);
        float top = -FLT_MAX, total = 0, shares[spans];
        for (long i = 0; i < spans; i++) top = fmaxf(top, parts[i][dim]);
        for (long i = 0; i < spans; i++) {
            shares[i] = expf(parts[i][dim] - top);
            total += shares[i] * parts[i][dim + 1];
        }
        Row result = row_at(out, sequence, item % heads);
        COLUMNS(column, result) {
            floats y = {};
            for (long i = 0; i < spans; i++)
                y += shares[i] * get(packed(parts[i], FP32, dim), column);
            put(result, column, y / total);
        }
    }
    return true;
}

// Do both steps, with the same results. An item is one KV head of one sequence.
bool attend(const Call *call, long first, long last) {
    const View *parts = call->views + PARTS;
    long spans = parts->shape[2], group = parts->shape[1] / call->views[KEYS].shape[2];
    for (long item = first; item < last; item++) {
        if (!attend_to_spans(call, item * spans, (item + 1) * spans)) return false;
        join_spans(call, item * group, (item + 1) * group);
    }
    return true;
}

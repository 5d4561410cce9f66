// Attention of one query for each sequence over a pool of pages, as in flash-decoding.
//
// `attend` takes one span of one sequence's keys for one KV head. For each of that head's queries
// it leaves a part: the weighted sum of the values, the largest score and the sum of the weights.
// `join_spans` then makes each query's result from its parts.
#include "dots.h"

enum { PAGE = 16, SPAN = 256 };
enum { OUT, Q = 0, PARTS, COUNTS, KEYS, VALUES, TABLE, BIAS };  // the views
enum { WINDOW, SCALE, SOFTCAP };  // the numbers

typedef float Scores[SPAN + LANES];

static long first_key(const Call *call, long count) {
    return call->numbers[WINDOW] ? max(0, count - (long)call->numbers[WINDOW]) : 0;
}

// `parts` is [sequences, heads, spans, dim + 2] in fp32.
static float *part(const View *parts, long sequence, long head, long span) {
    return (float *)(address(parts, head, span) + sequence * parts->stride[0]);
}

// Turn `count` products into weights, and keep their largest score and their sum in `statistics`.
static void weigh(const Call *call, float *scores, long count, Row bias, float statistics[2]) {
    float scale = call->numbers[SCALE], cap = call->numbers[SOFTCAP];
    floats tops = splat(-INFINITY), total = {};
    for (long at = 0; at < count; at += LANES) {
        floats x = load(scores + at, FP32) * scale;
        if (cap) x = cap - 2 * cap / (exponential(x * (2 / cap)) + 1);
        x = padded(bias.data ? x + get(bias, at) : x, count - at, -INFINITY);
        tops = larger(x, tops);
        store(scores + at, FP32, x);
    }
    float top = fmaxf(largest(tops), -0x1.fffffep127f);  // finite, even if a bias hides every key
    for (long at = 0; at < count; at += LANES) {
        floats weights = exponential(load(scores + at, FP32) - top);
        total += weights;
        store(scores + at, FP32, weights);
    }
    statistics[0] = top, statistics[1] = sum(total);
}

// Sum four vectors' worth of the values, from `column` on, for each of `rows` queries.
INLINE void mix(int rows, enum type type, float *outs[], Scores weights[], const char *values[],
                long count, long column) {
    floats sums[ROWS][4] = {};
    for (long key = 0; key < count; key++) {
        UNROLLED for (int j = 0; j < 4; j++) {
            floats value = load(values[key] + (column + j * LANES) * bytes(type), type);
            UNROLLED for (int i = 0; i < rows; i++) sums[i][j] += weights[i][key] * value;
        }
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < 4; j++) store(outs[i] + column + j * LANES, FP32, sums[i][j]);
}

NOINLINE void mix_values(float *outs[], Scores weights[], long rows, const char *values[],
                         long count, long dim, enum type type) {
    long column = 0;
    for (; column + 4 * LANES <= dim; column += 4 * LANES)
        SPECIALISED(mix, rows, type, outs, weights, values, count, column);
    for (; column < dim; column += LANES) {
        floats sums[ROWS] = {};
        for (long key = 0; key < count; key++) {
            floats value = get((Row){(char *)values[key], type, bytes(type), dim}, column);
            UNROLLED for (int i = 0; i < ROWS; i++) sums[i] += weights[min(i, rows - 1)][key] * value;
        }
        for (long i = 0; i < rows; i++) put((Row){(char *)outs[i], FP32, 4, dim}, column, sums[i]);
    }
}

static void prefetch(const char *rows[], long start, long end, long size) {
    for (long i = start; i < end; i++)
        for (long at = 0; at < size; at += 64) __builtin_prefetch(rows[i] + at);
}

bool attend(const Call *call, long first, long last) {
    const View *views = call->views, *q = views + Q, *keys = views + KEYS, *values = views + VALUES;
    long kv_heads = keys->shape[2], group = q->shape[2] / kv_heads, dim = q->shape[3];
    long spans = views[PARTS].shape[2], size = dim * keys->itemsize;
    for (long item = first; item < last; item++) {
        long kv_head = item % kv_heads, span = item / kv_heads % spans;
        long sequence = item / kv_heads / spans, length = integer(views + COUNTS, 0, sequence);
        if (length < 1 || length > views[TABLE].shape[3] * PAGE) return false;
        long start = max(span * SPAN, first_key(call, length));
        long count = min((span + 1) * SPAN, length) - start;
        if (count <= 0) continue;

        const char *k[SPAN], *v[SPAN];
        for (long key = 0; key < count;) {
            long page = integer(views + TABLE, sequence, (start + key) / PAGE);
            if (page < 0 || page >= keys->shape[1] / PAGE) return false;
            for (long slot = (start + key) % PAGE; slot < PAGE && key < count; slot++, key++) {
                k[key] = address(keys, page * PAGE + slot, kv_head);
                v[key] = address(values, page * PAGE + slot, kv_head);
            }
        }
        for (long head = kv_head * group, end = head + group; head < end; head += ROWS) {
            Rows queries = {address(q, sequence, head), q->stride[2], min(ROWS, end - head)};
            Scores scores[ROWS];
            for (long key = 0; key < count;) {
                Rows some = {k[key], keys->stride[1], min(LANES - (start + key) % LANES, count - key)};
                prefetch(k, key + PAGE, min(key + PAGE + some.count, count), size);
                prefetch(v, key, key + some.count, size);
                floats products[ROWS];
                dots(products, queries, some, dim, keys->type, &(Ahead){});
                for (long i = 0; i < queries.count; i++) store(scores[i] + key, FP32, products[i]);
                key += some.count;
            }
            float *outs[ROWS];
            for (long i = 0; i < queries.count; i++) {
                Row bias = {};
                if (views[BIAS].data) bias = slice(row_at(views + BIAS, sequence, head + i), start, count);
                outs[i] = part(views + PARTS, sequence, head + i, span);
                weigh(call, scores[i], count, bias, outs[i] + dim);
            }
            mix_values(outs, scores, queries.count, v, count, dim, values->type);
        }
    }
    return true;
}

// An item is one head of one sequence.
bool join_spans(const Call *call, long first, long last) {
    const View *out = call->views + OUT, *parts = call->views + PARTS;
    long heads = out->shape[2], dim = out->shape[3];
    for (long item = first; item < last; item++) {
        long sequence = item / heads, length = integer(call->views + COUNTS, 0, sequence);
        long start = first_key(call, length) / SPAN, spans = (length - 1) / SPAN + 1 - start;
        float *all = part(parts, sequence, item % heads, start), top = -INFINITY, total = 0;
        float shares[spans];
        for (long i = 0; i < spans; i++) top = fmaxf(top, all[i * (dim + 2) + dim]);
        for (long i = 0; i < spans; i++) {
            shares[i] = expf(all[i * (dim + 2) + dim] - top);
            total += shares[i] * all[i * (dim + 2) + dim + 1];
        }
        Row result = row_at(out, sequence, item % heads);
        COLUMNS(column, result) {
            floats y = {};
            for (long i = 0; i < spans; i++)
                y += shares[i] * get((Row){(char *)(all + i * (dim + 2)), FP32, 4, dim}, column);
            put(result, column, y / total);
        }
    }
    return true;
}

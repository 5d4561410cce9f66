// The recurrence of core/kernels/recurrence.py. It goes through a document in chunks, by the
// formulas and with the names of chunked_recurrence.py, but solves for U by substitution.
#include <stdlib.h>

#include "launch.h"
#include "matrices.h"

enum { TOKENS = SIDE, LAST = TOKENS - 1 };  // of a chunk

// The operands, or their gradients. `beta` is left out in Mamba-2.
typedef struct {
    View q, k, v, decay, beta;
} Operands;

typedef struct {
    View out;  // or its gradient
    Operands given;
    View bounds;  // each document's first token, and then the end
    union {
        struct {
            View states, rows;  // left out in training. A state is [heads, key_dim, value_dim]
        };
        Operands gradients;
    };
} RecurrenceViews;

// One head's chunk, which is padded with zeros. A name that begins with "d_" is a gradient.
typedef struct {
    const RecurrenceViews *views;
    long head, key_head, start, count;
    float beta[TOKENS], e[TOKENS], minus_e[TOKENS];
    const float *d_last;
    Matrix q, k, v, u, y, d, scores, overlaps, kept_keys;
    Matrix d_state, d_u, d_square, d_log_d, through_state;
    // Training keeps the first two for every chunk of a document, and all four if heads share
    // their keys. U is beta times the errors.
    int kept_kinds;
    Matrix state, errors, d_q, d_k;
    float *spare;  // for a transpose. It is the start of the allocation
} Chunk;

// Allocate a chunk's matrices, and `kept` of each that training keeps. Return whether it could.
static bool allocate(Chunk *c, long kept) {
    const Operands *given = &c->views->given;
    Matrix keys = shaped(TOKENS, given->k.shape[3]), values = shaped(TOKENS, given->v.shape[3]);
    c->q = c->k = c->kept_keys = c->through_state = c->d_q = c->d_k = keys;
    c->v = c->u = c->y = c->d_u = c->errors = values;
    c->d = c->scores = c->overlaps = c->d_square = c->d_log_d = shaped(TOKENS, TOKENS);
    c->state = c->d_state = shaped(keys.columns, values.columns);
    Matrix *all[] = {&c->state, &c->errors, &c->d_q, &c->d_k, &c->q, &c->k, &c->v, &c->u,
                     &c->y, &c->d, &c->scores, &c->overlaps, &c->kept_keys, &c->d_state,
                     &c->d_u, &c->d_square, &c->d_log_d, &c->through_state};
    enum { COUNT = sizeof all / sizeof *all };
    long starts[COUNT + 1] = {2 * floats_in(c->state)};  // for `spare`
    for (int i = 0; i < COUNT; i++)
        starts[i + 1] = starts[i] + floats_in(*all[i]) * (i < c->kept_kinds ? kept : 1);
    c->spare = aligned_alloc(sizeof(floats), starts[COUNT] * sizeof(float));
    for (int i = 0; c->spare && i < COUNT; i++) all[i]->data = c->spare + starts[i];
    return c->spare;
}

// Move on by some chunks in what training keeps.
static void advance(Chunk *c, long chunks) {
    Matrix *kept[] = {&c->state, &c->errors, &c->d_q, &c->d_k};
    for (int i = 0; i < c->kept_kinds; i++) kept[i]->data += chunks * floats_in(*kept[i]);
}

// Copy `count` rows that are `down` bytes apart into a matrix, and pad them with zeros.
NOINLINE void read_rows(Matrix out, Row x, long down, long count) {
    for (long i = 0; i < out.rows; i++, x.data += down)
        VECTORS(j, out) VECTOR(out, i, j) = i < count && j < x.width ? get(x, j) : splat(0);
}

NOINLINE void write_rows(Row out, long down, long count, Matrix x) {
    for (long i = 0; i < count; i++, out.data += down) COLUMNS(j, out) put(out, j, VECTOR(x, i, j));
}

static void read_head(const Chunk *c, Matrix out, const View *x, long head) {
    read_rows(out, row_at(x, c->start, head), x->stride[1], c->count);
}

static void write_head(const Chunk *c, const View *out, long head, Matrix x) {
    write_rows(row_at(out, c->start, head), out->stride[1], c->count, x);
}

// A head's value for one token, in an fp32 view of [tokens, heads].
#define GATE(x, token, head) (*(float *)(address(&(x), 0, token) + (head) * (x).stride[3]))

// Set out = a b^T, or add that to it.
NOINLINE void product_by_rows(const Chunk *c, Matrix out, bool adds, Matrix a, Matrix b) {
    product(out, 1, adds ? &out : NULL, a, laid_out(transposed(b), c->spare));
}

// Read the chunk from `start`, but for Q, and compute what does not depend on the state.
static void begin_chunk(Chunk *c, long start, long stop) {
    const Operands *given = &c->views->given;
    c->start = start, c->count = min(stop - start, TOKENS), c->d_last = &AT(c->d, LAST, 0);
    read_head(c, c->k, &given->k, c->key_head);
    floats sums[TOKENS / LANES] = {};  // each entry of D sums its own decays
    float so_far = 0;
    for (int i = 0; i < TOKENS; i++) {
        float decay = i < c->count ? GATE(given->decay, start + i, c->head) : 0;
        c->beta[i] = i < c->count && given->beta.data ? GATE(given->beta, start + i, c->head) : 0;
        c->e[i] = expf(so_far += decay), c->minus_e[i] = -c->e[i];
        VECTORS(j, c->d) {
            sums[j / LANES] += padded(splat(decay), i - j, 0);
            VECTOR(c->d, i, j) = padded(exponential(sums[j / LANES]), i + 1 - j, 0);
        }
    }
    if (!given->beta.data) return;
    product_by_rows(c, c->overlaps, false, c->k, c->k);
    multiply_entries(c->overlaps, c->overlaps, c->d);
}

// Compute U from the state that enters, and the state that leaves.
static void write_chunk(Chunk *c, Matrix next) {
    const Operands *given = &c->views->given;
    read_head(c, given->beta.data ? c->errors : c->u, &given->v, c->head);
    if (given->beta.data) {
        scale_rows(c->kept_keys, c->k, c->minus_e);
        add_product(c->errors, c->kept_keys, c->state);
        for (long j = 0; j < TOKENS; j++)
            for (long i = j + 1; i < c->count; i++)
                subtract_row(c->errors, i, AT(c->overlaps, i, j) * c->beta[j], c->errors, j);
        scale_rows(c->u, c->errors, c->beta);
    }
    scale_rows(c->kept_keys, c->k, c->d_last);
    product(next, c->e[LAST], &c->state, transposed(c->kept_keys), c->u);
}

static void score_chunk(Chunk *c) {
    read_head(c, c->q, &c->views->given.q, c->key_head);
    product_by_rows(c, c->scores, false, c->q, c->k);
    multiply_entries(c->scores, c->scores, c->d);
}

// Return a sequence's row of `states`, or -1 if it is out of range.
static long row_of(const RecurrenceViews *views, long sequence) {
    long row = integer(&views->rows, 0, sequence);
    return row >= 0 && row < views->states.shape[0] ? row : -1;
}

// Go through a document, from its row of `states` or, if there are none, from zeros.
static void forward(Chunk *c, long start, long stop, long document) {
    const View *states = &c->views->states;
    long key_dim = states->shape[2];  // or 0, if there are none
    Row state = row_at(states, c->head, 0);
    if (states->data) state.data += row_of(c->views, document) * states->stride[0];
    read_rows(c->state, state, states->stride[2], key_dim);
    for (; start < stop; start += TOKENS) {
        begin_chunk(c, start, stop);
        score_chunk(c);
        scale_rows(c->q, c->q, c->e);
        set_product(c->y, c->q, c->state);
        write_chunk(c, c->state);
        add_product(c->y, c->scores, c->u);
        write_head(c, &c->views->out, c->head, c->y);
    }
    write_rows(state, states->stride[2], key_dim, c->state);
}

// Given the gradient in `d_square` of `scores`, which is a K^T * D, add to those of a, K and log D.
static void back_through_scores(Chunk *c, Matrix scores, Matrix a, Matrix d_a) {
    for (long i = 0; i < TOKENS; i++)
        VECTORS(j, scores)
            VECTOR(c->d_log_d, i, j) += VECTOR(c->d_square, i, j) * VECTOR(scores, i, j);
    multiply_entries(c->d_square, c->d_square, c->d);
    add_product(d_a, c->d_square, c->k);
    add_product(c->d_k, transposed(c->d_square), a);
}

// Add to `d_a` the gradient through a `state`, from that of their product. Add the gradient of
// the logarithm of each row's factor in that product to `d_logs`.
static void back_through_state(Chunk *c, Matrix d_product, Matrix state, Matrix a, Matrix d_a,
                               float *d_logs) {
    product_by_rows(c, c->through_state, false, d_product, state);
    for (long i = 0; i < TOKENS; i++) {
        d_logs[i] += dot_of_rows(c->through_state, a, i);
        subtract_row(d_a, i, -1, c->through_state, i);
    }
}

// Turn `d_u` into the gradient of V, and go back through the errors.
static void back_through_errors(Chunk *c, float *d_log_e) {
    for (long i = c->count - 1; i >= 0; i--) {
        GATE(c->views->gradients.beta, c->start + i, c->head) = dot_of_rows(c->d_u, c->errors, i);
        for (long j = 0; j < i; j++)
            subtract_row(c->d_u, j, AT(c->overlaps, i, j) * c->beta[i], c->d_u, i);
    }
    scale_rows(c->d_u, c->d_u, c->beta);
    product_by_rows(c, c->d_square, false, c->d_u, c->u);
    for (long i = 0; i < TOKENS; i++)
        VECTORS(j, c->d) VECTOR(c->d_square, i, j) = padded(-VECTOR(c->d_square, i, j), i - j, 0);
    back_through_scores(c, c->overlaps, c->k, c->d_k);
    scale_rows(c->v, c->d_u, c->minus_e);
    back_through_state(c, c->v, c->state, c->k, c->d_k, d_log_e);
    add_product(c->d_state, transposed(c->k), c->v);
}

// Turn `d_state` from the gradient of the state that leaves into that of the one that enters.
static void back_through_chunk(Chunk *c) {
    const Operands *given = &c->views->given, *gradients = &c->views->gradients;
    Matrix d_y = c->y;
    float d_log_e[TOKENS] = {};
    memset(c->d_log_d.data, 0, floats_in(c->d_log_d) * sizeof(float));
    read_head(c, d_y, &c->views->out, c->head);
    if (given->beta.data)
        scale_rows(c->u, c->errors, c->beta);
    else
        read_head(c, c->u, &given->v, c->head);

    // Through the next state
    scale_rows(c->kept_keys, c->k, c->d_last);
    set_product(c->d_u, c->kept_keys, c->d_state);
    scale_rows(c->v, c->u, c->d_last);
    back_through_state(c, c->v, c->d_state, c->k, c->d_k, &AT(c->d_log_d, LAST, 0));
    for (long i = 0; i < c->state.rows; i++)
        d_log_e[LAST] += c->e[LAST] * dot_of_rows(c->d_state, c->state, i);

    // Through the output
    add_product(c->d_u, transposed(c->scores), d_y);
    product_by_rows(c, c->d_square, false, d_y, c->u);
    back_through_scores(c, c->scores, c->q, c->d_q);
    scale_rows(d_y, d_y, c->e);
    back_through_state(c, d_y, c->state, c->q, c->d_q, d_log_e);
    product(c->d_state, c->e[LAST], &c->d_state, transposed(c->q), d_y);

    if (given->beta.data) back_through_errors(c, d_log_e);
    write_head(c, &gradients->v, c->head, c->d_u);

    // A token's decay is a term of log e[i] and of log D[i, j], if j < token <= i.
    floats later[TOKENS / LANES] = {};
    float later_e = 0;
    for (long i = LAST; i >= 0; i--) {
        floats total = {};
        VECTORS(j, c->d) total += padded(later[j / LANES] += VECTOR(c->d_log_d, i, j), i - j, 0);
        later_e += d_log_e[i];
        if (i < c->count) GATE(gradients->decay, c->start + i, c->head) = later_e + sum(total);
    }
}

// Compute a document's states again, and go back through them. The heads of a key head come in
// turn, and sum its gradients in fp32.
static void backward(Chunk *c, long start, long stop, long group) {
    const Operands *gradients = &c->views->gradients;
    memset(c->state.data, 0, floats_in(c->state) * sizeof(float));
    memset(c->d_state.data, 0, floats_in(c->state) * sizeof(float));
    long at = start;
    for (; at < stop; at += TOKENS, advance(c, 1)) {
        Matrix next = c->state;
        next.data += floats_in(next);
        begin_chunk(c, at, stop);
        write_chunk(c, next);
    }
    while ((at -= TOKENS) >= start) {
        advance(c, -1);
        if (c->head % group == 0) {
            memset(c->d_q.data, 0, floats_in(c->d_q) * sizeof(float));
            memset(c->d_k.data, 0, floats_in(c->d_k) * sizeof(float));
        }
        begin_chunk(c, at, stop);
        score_chunk(c);
        back_through_chunk(c);
        if (c->head % group < group - 1) continue;
        write_head(c, &gradients->q, c->key_head, c->d_q);
        write_head(c, &gradients->k, c->key_head, c->d_k);
    }
}

// An item is one key head in one document.
NOINLINE bool each_head(const Call *call, long first, long last, bool is_backward) {
    const RecurrenceViews *views = (const RecurrenceViews *)call->views;
    long documents = views->bounds.shape[3] - 1;
    long group = views->given.v.shape[2] / views->given.k.shape[2];
    long longest = 0, start = 0, stop;
    for (long i = 0; i < documents; i++, start = stop) {
        longest = max(longest, (stop = integer(&views->bounds, 0, i + 1)) - start);
        if (!is_backward && views->states.data && row_of(views, i) < 0) return false;
    }
    Chunk c = {views, .kept_kinds = group > 1 ? 4 : 2};
    if (!allocate(&c, is_backward ? (longest + LAST) / TOKENS + 1 : 1)) return false;
    for (long item = first; item < last; item++) {
        long document = item % documents;
        start = integer(&views->bounds, 0, document);
        stop = integer(&views->bounds, 0, document + 1);
        c.key_head = item / documents;
        for (c.head = c.key_head * group; c.head < (c.key_head + 1) * group; c.head++)
            is_backward ? backward(&c, start, stop, group) : forward(&c, start, stop, document);
    }
    free(c.spare);
    return true;
}

// Strong decay makes subnormal numbers, on which an x86 may be a hundred times as slow.
static bool without_subnormals(const Call *call, long first, long last, bool is_backward) {
#if __x86_64__
    unsigned modes = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(modes | 0x8040);
#endif
    bool is_done = each_head(call, first, last, is_backward);
#if __x86_64__
    __builtin_ia32_ldmxcsr(modes);
#endif
    return is_done;
}

bool recurrence(const Call *call, long first, long last) {
    return without_subnormals(call, first, last, false);
}

bool recurrence_gradients(const Call *call, long first, long last) {
    return without_subnormals(call, first, last, true);
}

// One head's token in a step.
typedef struct {
    Row out, v, state;  // the last is the state's first row
    const float *q, *k;
    long key_dim;
    float left, beta;  // `left` is the decay's factor
    bool has_beta;
} Token;

// Move on `count` vectors of the state's columns, which have `width` values in all.
INLINE void step_columns(const Token *t, long start, int count, long width) {
    Row first = packed(t->state.data + start * sizeof(float), FP32, width), at;
    long down = t->state.width * sizeof(float);
    floats u[4] = {}, y[4] = {};
    at = first;
    for (long i = 0; t->has_beta && i < t->key_dim; i++, at.data += down)
        UNROLLED for (int n = 0; n < count; n++) u[n] += t->k[i] * get(at, n * LANES);
    UNROLLED for (int n = 0; n < count; n++)
        u[n] = t->beta * (get(t->v, start + n * LANES) - t->left * u[n]);
    at = first;
    for (long i = 0; i < t->key_dim; i++, at.data += down) {
        float q = t->q[i], k = t->k[i], left = t->left;
        UNROLLED for (int n = 0; n < count; n++) {
            floats next = left * get(at, n * LANES) + k * u[n];
            put(at, n * LANES, next);
            y[n] += q * next;
        }
    }
    UNROLLED for (int n = 0; n < count; n++) put(t->out, start + n * LANES, y[n]);
}

NOINLINE void step_head(Token t) {
    long j = 0;
    for (; j + 4 * LANES <= t.v.width; j += 4 * LANES) step_columns(&t, j, 4, 4 * LANES);
    for (; j < t.v.width; j += LANES) step_columns(&t, j, 1, t.v.width - j);
}

// An item is one head in all sequences, so that those which pad a step cannot race for their row.
bool recurrence_step(const Call *call, long first, long last) {
    const RecurrenceViews *views = (const RecurrenceViews *)call->views;
    const Operands *given = &views->given;
    long key_dim = given->k.shape[3], group = given->v.shape[2] / given->k.shape[2];
    floats q[key_dim / LANES + 1], k[key_dim / LANES + 1];
    Token t = {.q = (float *)q, .k = (float *)k, .key_dim = key_dim, .has_beta = given->beta.data};
    for (long head = first; head < last; head++)
        for (long i = 0; i < given->v.shape[1]; i++) {
            if (row_of(views, i) < 0) return false;
            Row query = row_at(&given->q, i, head / group);
            Row key = row_at(&given->k, i, head / group);
            COLUMNS(j, key) q[j / LANES] = get(query, j), k[j / LANES] = get(key, j);
            t.out = row_at(&views->out, i, head), t.v = row_at(&given->v, i, head);
            t.state = row_at(&views->states, head, 0);
            t.state.data += row_of(views, i) * views->states.stride[0];
            t.left = expf(GATE(given->decay, i, head));
            t.beta = t.has_beta ? GATE(given->beta, i, head) : 1;
            step_head(t);
        }
    return true;
}

// The causal convolution of core/kernels/convolution.py. An item is a band of channels in all
// tokens, so each sum over tokens has one order.
#include "launch.h"

enum { BAND = 256 };
enum { SUMMED = 128 };  // tokens at a time, or fp32 would lose digits in the weights' gradient

typedef floats Band[BAND / LANES];
#define EACH_VECTOR(c) for (long c = 0; c < BAND / LANES; c++)

typedef struct {
    View out;  // or its gradient
    View x, weight, bias;  // the weight is transposed, to [taps, channels]
    View index;            // the documents' bounds, or in a step each sequence's row of `tails`
    union {
        View tails;  // [rows, taps - 1, channels]
        struct {
            View d_x, d_weight, d_bias;
        };
    };
} ConvolutionViews;

INLINE Row band_of(const View *x, long i, long j, long item) {
    return slice(row_at(x, i, j), item * BAND, min(BAND, x->shape[3] - item * BAND));
}

// Ask for the same band of a later token, since a processor does not foresee so long a stride.
INLINE void ask_ahead(Row band, const View *x) {
    for (long at = 0; at < band.width * x->itemsize; at += 64)
        __builtin_prefetch(band.data + 4 * x->stride[2] + at);
}

NOINLINE void read_band(Band out, const View *x, long i, long j, long item) {
    Row band = band_of(x, i, j, item);
    ask_ahead(band, x);
    EACH_VECTOR(c) out[c] = c * LANES < band.width ? get(band, c * LANES) : splat(0);
}

NOINLINE void write_band(const View *out, long i, long j, long item, const Band x) {
    Row band = band_of(out, i, j, item);
    ask_ahead(band, out);
    COLUMNS(c, band) put(band, c, x[c / LANES]);
}

// Read each tap's weights, and then the bias.
static void read_filters(Band filters[], const ConvolutionViews *views, long item) {
    long taps = views->weight.shape[2];
    for (long tap = 0; tap < taps; tap++) read_band(filters[tap], &views->weight, 0, tap, item);
    memset(filters[taps], 0, sizeof(Band));
    if (views->bias.data) read_band(filters[taps], &views->bias, 0, 0, item);
}

// Compute a token's sum and its sigmoid. Tap t reads `ring[(oldest + t) % taps]`.
NOINLINE void convolve(Band total, Band sigmoid, Band filters[], Band ring[], long oldest,
                       long taps) {
    EACH_VECTOR(c) total[c] = filters[taps][c];
    for (long tap = 0; tap < taps; tap++) {
        const floats *x = ring[(oldest + tap) % taps];
        EACH_VECTOR(c) total[c] += filters[tap][c] * x[c];
    }
    EACH_VECTOR(c) sigmoid[c] = 1 / (1 + exponential(-total[c]));
}

static void write_output(const View *out, long token, long item, Band filters[], Band ring[],
                         long oldest, long taps) {
    Band total, sigmoid;
    convolve(total, sigmoid, filters, ring, oldest, taps);
    EACH_VECTOR(c) total[c] *= sigmoid[c];
    write_band(out, 0, token, item, total);
}

bool causal_conv(const Call *call, long first, long last) {
    const ConvolutionViews *views = (const ConvolutionViews *)call->views;
    long taps = views->weight.shape[2];
    Band filters[taps + 1], ring[taps];
    for (long item = first; item < last; item++) {
        read_filters(filters, views, item);
        for (long document = 1, t = 0; document < views->index.shape[3]; document++) {
            memset(ring, 0, sizeof ring);
            for (long stop = integer(&views->index, 0, document); t < stop; t++) {
                read_band(ring[t % taps], &views->x, 0, t, item);
                write_output(&views->out, t, item, filters, ring, t + 1, taps);
            }
        }
    }
    return true;
}

bool causal_conv_step(const Call *call, long first, long last) {
    const ConvolutionViews *views = (const ConvolutionViews *)call->views;
    long taps = views->weight.shape[2];
    Band filters[taps + 1], window[taps];
    for (long item = first; item < last; item++) {
        read_filters(filters, views, item);
        for (long t = 0; t < views->x.shape[2]; t++) {
            long row = integer(&views->index, 0, t);
            if (row < 0 || row >= views->tails.shape[1]) return false;
            for (long i = 0; i < taps - 1; i++) read_band(window[i], &views->tails, row, i, item);
            read_band(window[taps - 1], &views->x, 0, t, item);
            for (long i = 1; i < taps; i++) write_band(&views->tails, row, i - 1, item, window[i]);
            write_output(&views->out, t, item, filters, window, 0, taps);
        }
    }
    return true;
}

// An input's gradient is summed in `d_ring`, and is complete when the input leaves the window.
bool causal_conv_gradients(const Call *call, long first, long last) {
    const ConvolutionViews *views = (const ConvolutionViews *)call->views;
    long taps = views->weight.shape[2], tokens = views->x.shape[2];
    Band filters[taps + 1], ring[taps], d_ring[taps], d_filters[taps + 1], recent[taps + 1];
    Band total, sigmoid, d_total;
    for (long item = first; item < last; item++) {
        read_filters(filters, views, item);
        memset(d_filters, 0, sizeof d_filters), memset(recent, 0, sizeof recent);
        for (long document = 1, t = 0; document < views->index.shape[3]; document++) {
            long start = t, stop = integer(&views->index, 0, document);
            memset(ring, 0, sizeof ring), memset(d_ring, 0, sizeof d_ring);
            for (; t < stop; t++) {
                read_band(ring[t % taps], &views->x, 0, t, item);
                read_band(d_total, &views->out, 0, t, item);
                memset(d_ring[t % taps], 0, sizeof(Band));
                convolve(total, sigmoid, filters, ring, t + 1, taps);
                EACH_VECTOR(c) d_total[c] *= sigmoid[c] * (total[c] * (1 - sigmoid[c]) + 1);
                EACH_VECTOR(c) recent[taps][c] += d_total[c];
                for (long tap = 0; tap < taps; tap++) {
                    long at = (t + 1 + tap) % taps, source = t + 1 + tap - taps;
                    EACH_VECTOR(c) recent[tap][c] += d_total[c] * ring[at][c];
                    EACH_VECTOR(c) d_ring[at][c] += d_total[c] * filters[tap][c];
                    if (source >= start && (tap == 0 || t == stop - 1))
                        write_band(&views->d_x, 0, source, item, d_ring[at]);
                }
                if ((t + 1) % SUMMED && t < tokens - 1) continue;
                for (long i = 0; i <= taps; i++) EACH_VECTOR(c) d_filters[i][c] += recent[i][c];
                memset(recent, 0, sizeof recent);
            }
        }
        for (long i = 0; i < taps; i++) write_band(&views->d_weight, 0, i, item, d_filters[i]);
        if (views->bias.data) write_band(&views->d_bias, 0, 0, item, d_filters[taps]);
    }
    return true;
}

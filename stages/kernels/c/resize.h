/* What the resize of bytes and the resize of deep planes share. */
#ifndef STREAMKIT_RESIZE_H
#define STREAMKIT_RESIZE_H

#include "kernels.h"

enum { WEIGHT_BITS = 14, ROW_BITS = 6 };

/* Output i is the sum over t < taps of weights[i * pitch + t] * input[first + starts[i] + t].
 * The pitch is a multiple of 8, and both tables are zero-padded to a multiple of 8 outputs. */
typedef struct {
    int64_t starts, weights, count, taps, pitch, first, span;
} axis;

enum { ONE_PLANE, TWO_PLANES, INTERLEAVED }; /* the last two give interleaved pairs */

/* Above a depth of 8 the sources are words. So is the target, unless there is a gain. */
typedef struct {
    int64_t kind, source, source_stride, second, second_stride, target, target_stride;
    axis x, y;
    int64_t depth, gain, offset;
} job;

int resize_deep_portable(const job *j), resize_deep_avx2(const job *j),
    resize_deep_neon(const job *j);

enum { BAND = 8 }; /* rows that go through the horizontal pass together */

/* What one job works in. Each of `rows` is followed by zeros, which padded taps read. */
typedef struct {
    int16_t *rows, *spare, *weights;
    uint8_t *bytes;
    int64_t row_size;
} workspace;

static inline int64_t pairs_of_taps(const axis *x) { return x->taps / 2 + 1; }

/* Shifts the taps of each output that starts at an odd input, so that all start at even ones. */
static inline void pair_weights(const axis *x, int16_t *paired) {
    const int32_t *starts = SK_POINTER(const int32_t, x->starts);
    const int16_t *weights = SK_POINTER(const int16_t, x->weights);
    const int64_t count = x->count, pitch = x->pitch, taps = x->taps, size = 2 * pairs_of_taps(x);
    for (int64_t i = 0; i < count; i++, weights += pitch, paired += size) {
        paired[0] = 0;
        for (int64_t t = 0; t < taps; t += 8) memcpy(paired + (starts[i] & 1) + t, weights + t, 16);
        if (!(starts[i] & 1)) paired[taps] = 0;
        paired[taps + 1] = 0;
    }
}

/* Allocates a workspace whose `bytes` hold a band of outputs of `size` bytes each. The caller frees
 * its `rows`. Returns -1 if there is no memory. */
static inline int open_workspace(const axis *x, int64_t size, int wants_pairs, workspace *w) {
    w->row_size = (x->span + x->pitch + 15) / 16 * 16;
    const int64_t band = BAND * w->row_size, weight_count = 2 * pairs_of_taps(x) * x->count + 16;
    const size_t nbytes = (size_t)(2 * (2 * band + weight_count) + BAND * x->count * size);
    if (!(w->rows = aligned_alloc(64, (nbytes + 63) / 64 * 64))) return -1;
    memset(w->rows, 0, sizeof *w->rows * (size_t)band);
    w->spare = w->rows + band;
    w->weights = w->spare + band;
    w->bytes = (uint8_t *)(w->weights + weight_count);
    if (wants_pairs) pair_weights(x, w->weights);
    return 0;
}

#ifdef SK_AVX2

SK_INLINE __m256i two_weights(const int16_t *weights) {
    int32_t both;
    memcpy(&both, weights, sizeof both);
    return _mm256_set1_epi32(both);
}

SK_INLINE __m256i load_halves(const int16_t *low, const int16_t *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)low)),
                                   _mm_loadu_si128((const __m128i *)high), 1);
}

SK_INLINE void transpose_words(__m256i v[4]) {
    const __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpackhi_epi32(v[0], v[1]);
    const __m256i c = _mm256_unpacklo_epi32(v[2], v[3]), d = _mm256_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm256_unpacklo_epi64(a, c), v[1] = _mm256_unpackhi_epi64(a, c);
    v[2] = _mm256_unpacklo_epi64(b, d), v[3] = _mm256_unpackhi_epi64(b, d);
}

/* Turns a band into `spare`, so that a vector holds two adjacent inputs of each of the eight rows.
 * One multiply-add then applies two taps to all the rows, and no sum runs across a vector. */
SK_INLINE void turn_band(const int16_t *rows, const axis *x, const workspace *w) {
    const int64_t size = w->row_size;
    __m256i *columns = (__m256i *)w->spare;
    for (int64_t i = 0, end = x->span + 2; i < end; i += 8, columns += 4) {
        __m256i v[4];
        for (int k = 0; k < 4; k++)
            v[k] = load_halves(rows + k * size + i, rows + (k + 4) * size + i);
        transpose_words(v);
        for (int k = 0; k < 4; k++) _mm256_storeu_si256(columns + k, v[k]);
    }
}

/* Sets a vector for each of four outputs of a turned band, with its value in each row. */
SK_INLINE void sum_four_columns(const int16_t *columns, const int32_t *starts,
                                const int16_t *weights, int64_t pairs, int shift, __m256i sums[4]) {
    const __m256i half = _mm256_set1_epi32(1 << (shift - 1));
    for (int k = 0; k < 4; k++) sums[k] = half;
    const __m256i *inputs[4];
    for (int k = 0; k < 4; k++) inputs[k] = (const __m256i *)columns + (starts[k] >> 1);
#pragma GCC unroll 4
    for (int64_t t = 0; t < pairs; t++) {
        for (int k = 0; k < 4; k++) {
            const __m256i w = two_weights(weights + 2 * (k * pairs + t));
            sums[k] =
                _mm256_add_epi32(sums[k], _mm256_madd_epi16(_mm256_loadu_si256(inputs[k] + t), w));
        }
    }
    for (int k = 0; k < 4; k++) sums[k] = _mm256_srai_epi32(sums[k], shift);
}

#endif

#ifdef SK_NEON

static inline int32x4_t sum_four_outputs(const int16_t *row, const int32_t *starts,
                                         const int16_t *weights, int64_t pitch) {
    int32x4_t sums[4];
    for (int k = 0; k < 4; k++) {
        sums[k] = vdupq_n_s32(0);
        for (int64_t t = 0; t < pitch; t += 8) {
            const int16x8_t values = vld1q_s16(row + starts[k] + t);
            const int16x8_t w = vld1q_s16(weights + k * pitch + t);
            sums[k] = vmlal_s16(vmlal_high_s16(sums[k], values, w), vget_low_s16(values),
                                vget_low_s16(w));
        }
    }
    return vpaddq_s32(vpaddq_s32(sums[0], sums[1]), vpaddq_s32(sums[2], sums[3]));
}

#endif

#endif

/* Separable resampling of 8-bit planes, with filter taps that Python computes.
 *
 * The vertical pass goes first: it reads whole rows, which suits vectors, and when shrinking it
 * leaves the dearer horizontal pass few rows. Weights have 14 fractional bits, and the row
 * between the passes has 6. */
#include "kernels.h"

enum { WEIGHT_BITS = 14, ROW_BITS = 6 };
enum { DOWN_SHIFT = WEIGHT_BITS - ROW_BITS, ACROSS_SHIFT = WEIGHT_BITS + ROW_BITS };

/* Output i is the sum over t < taps of weights[i * pitch + t] * input[first + starts[i] + t].
 * The pitch is a multiple of 8, and both tables are zero-padded to a multiple of 8 outputs. */
typedef struct {
    int64_t starts, weights, count, taps, pitch, first, span;
} axis;

enum { ONE_PLANE, TWO_PLANES, INTERLEAVED }; /* the last two give interleaved pairs */

typedef struct {
    int64_t kind, source, source_stride, second, second_stride, target, target_stride;
    axis x, y;
} job;

/* `advance` says how many rows further down the next call will start. */
typedef void down_fn(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                     int64_t width, int64_t advance, int16_t *row);
typedef void across_fn(const int16_t *row, const axis *x, uint8_t *out);

static void down_portable(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                          int64_t width, int64_t advance, int16_t *row) {
    (void)advance;
    enum { BLOCK = 256 };
    for (int64_t left = 0; left < width; left += BLOCK) {
        const int64_t n = width - left < BLOCK ? width - left : BLOCK;
        int32_t sums[BLOCK];
        for (int64_t i = 0; i < n; i++) sums[i] = 1 << (DOWN_SHIFT - 1);
        for (int64_t t = 0; t < taps; t++) {
            const uint8_t *pixels = top + t * stride + left;
            for (int64_t i = 0; i < n; i++) sums[i] += weights[t] * pixels[i];
        }
        for (int64_t i = 0; i < n; i++) row[left + i] = (int16_t)(sums[i] >> DOWN_SHIFT);
    }
}

static void across_portable(const int16_t *row, const axis *x, uint8_t *out) {
    const int32_t *starts = SK_POINTER(const int32_t, x->starts);
    const int16_t *weights = SK_POINTER(const int16_t, x->weights);
    const int64_t count = x->count, pitch = x->pitch;
    for (int64_t i = 0; i < count; i++, weights += pitch) {
        const int16_t *values = row + starts[i];
        int32_t sum = 1 << (ACROSS_SHIFT - 1);
        for (int64_t t = 0; t < pitch; t++) sum += weights[t] * values[t];
        sum >>= ACROSS_SHIFT;
        out[i] = (uint8_t)(sum < 0 ? 0 : sum > 255 ? 255 : sum);
    }
}

/* Inlined into each entry point, so that its plain loops use that instruction set too. */
static inline __attribute__((always_inline)) int resize_one(const job *j, down_fn *down,
                                                            across_fn *across) {
    const int64_t span = j->x.span, count = j->x.count;
    const int64_t row_size = span + j->x.pitch; /* padded taps read past the span */
    int16_t *scratch = calloc((size_t)(2 * row_size + 2 * span + count), sizeof *scratch);
    if (!scratch) return -1;
    int16_t *restrict a = scratch, *restrict b = a + row_size, *restrict pairs = b + row_size;
    uint8_t *restrict out_a = (uint8_t *)(pairs + 2 * span), *restrict out_b = out_a + count;

    for (int64_t y = 0; y < j->y.count; y++) {
        const int32_t *start = SK_POINTER(const int32_t, j->y.starts) + y;
        const int64_t top = j->y.first + start[0], taps = j->y.taps;
        const int64_t advance = y + 1 < j->y.count ? start[1] - start[0] : 0;
        const int16_t *weights = SK_POINTER(const int16_t, j->y.weights) + y * j->y.pitch;
        const uint8_t *source = SK_POINTER(const uint8_t, j->source) + top * j->source_stride;
        uint8_t *restrict target = SK_POINTER(uint8_t, j->target) + y * j->target_stride;
        if (j->kind == INTERLEAVED) {
            down(source + 2 * j->x.first, j->source_stride, weights, taps, 2 * span, advance, pairs);
            for (int64_t i = 0; i < span; i++) a[i] = pairs[2 * i], b[i] = pairs[2 * i + 1];
        } else {
            down(source + j->x.first, j->source_stride, weights, taps, span, advance, a);
        }
        if (j->kind == ONE_PLANE) {
            across(a, &j->x, target);
            continue;
        }
        if (j->kind == TWO_PLANES) {
            const uint8_t *second = SK_POINTER(const uint8_t, j->second) + top * j->second_stride;
            down(second + j->x.first, j->second_stride, weights, taps, span, advance, b);
        }
        across(a, &j->x, out_a);
        across(b, &j->x, out_b);
        for (int64_t i = 0; i < count; i++) target[2 * i] = out_a[i], target[2 * i + 1] = out_b[i];
    }
    free(scratch);
    return 0;
}

SK_EXPORT int sk_resize_portable(const job *jobs, int64_t count) {
    for (int64_t n = 0; n < count; n++)
        if (resize_one(jobs + n, down_portable, across_portable)) return -1;
    return 0;
}

#ifdef SK_AVX2

SK_AVX2 static inline void add_rows(const uint8_t *upper, const uint8_t *lower,
                                    const int16_t *weights, __m256i sums[4]) {
    int32_t both;
    memcpy(&both, weights, sizeof both);
    const __m256i w = _mm256_set1_epi32(both), zero = _mm256_setzero_si256();
    const __m256i p = _mm256_loadu_si256((const __m256i *)upper);
    const __m256i q = _mm256_loadu_si256((const __m256i *)lower);
    const __m256i low = _mm256_unpacklo_epi8(p, q), high = _mm256_unpackhi_epi8(p, q);
    sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), w));
    sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), w));
    sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), w));
    sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), w));
}

SK_AVX2 static void down_avx2(const uint8_t *top, int64_t stride, const int16_t *weights,
                              int64_t taps, int64_t width, int64_t advance, int16_t *row) {
    if (width < 32) {
        down_portable(top, stride, weights, taps, width, advance, row);
        return;
    }
    /* The rows that the next call adds are fetched meanwhile, in address order: the processor's
     * own prefetcher loses track of ten short rows read side by side. */
    const int64_t fresh = advance < taps ? advance : taps;
    const uint8_t *ahead = top + (advance + taps - fresh) * stride;
    const int64_t per_block = (fresh + 1) / 2;
    int64_t rows_left = fresh, column = 0;

    for (int64_t left = 0; left < width; left += 32) {
        if (left > width - 32) left = width - 32; /* the last block overlaps, and reads no more */
        for (int64_t n = 0; n < per_block && rows_left; n++) {
            __builtin_prefetch(ahead + column, 0, 2);
            if ((column += 64) >= width) column = 0, ahead += stride, rows_left--;
        }
        const __m256i half = _mm256_set1_epi32(1 << (DOWN_SHIFT - 1));
        __m256i sums[4] = {half, half, half, half};
        const uint8_t *upper = top + left;
        int64_t t = 0;
        for (; t + 1 < taps; t += 2, upper += 2 * stride)
            add_rows(upper, upper + stride, weights + t, sums);
        if (t < taps) add_rows(upper, upper, weights + t, sums); /* the second weight is 0 */
        for (int k = 0; k < 4; k++) sums[k] = _mm256_srai_epi32(sums[k], DOWN_SHIFT);
        const __m256i low = _mm256_packs_epi32(sums[0], sums[1]);
        const __m256i high = _mm256_packs_epi32(sums[2], sums[3]);
        __m256i *out = (__m256i *)(row + left);
        _mm256_storeu_si256(out, _mm256_permute2x128_si256(low, high, 0x20));
        _mm256_storeu_si256(out + 1, _mm256_permute2x128_si256(low, high, 0x31));
    }
}

SK_AVX2 static inline __m256i load_halves(const int16_t *low, const int16_t *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)low)),
                                   _mm_loadu_si128((const __m128i *)high), 1);
}

SK_AVX2 static void across_avx2(const int16_t *row, const axis *x, uint8_t *out) {
    const int32_t *starts = SK_POINTER(const int32_t, x->starts);
    const int16_t *weights = SK_POINTER(const int16_t, x->weights);
    const int64_t count = x->count, pitch = x->pitch;
    for (int64_t i = 0; i < count; i += 8, starts += 8, weights += 8 * pitch) {
        __m256i sums[4] = {0}; /* sums[k] has outputs k and k + 4 in its halves */
        for (int64_t t = 0; t < pitch; t += 8) {
            for (int k = 0; k < 4; k++) {
                const __m256i values = load_halves(row + starts[k] + t, row + starts[k + 4] + t);
                const __m256i w = load_halves(weights + k * pitch + t, weights + (k + 4) * pitch + t);
                sums[k] = _mm256_add_epi32(sums[k], _mm256_madd_epi16(values, w));
            }
        }
        __m256i total = _mm256_hadd_epi32(_mm256_hadd_epi32(sums[0], sums[1]),
                                          _mm256_hadd_epi32(sums[2], sums[3]));
        total = _mm256_add_epi32(total, _mm256_set1_epi32(1 << (ACROSS_SHIFT - 1)));
        total = _mm256_srai_epi32(total, ACROSS_SHIFT);
        const __m128i words =
            _mm_packs_epi32(_mm256_castsi256_si128(total), _mm256_extracti128_si256(total, 1));
        const int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(words, words));
        if (count - i >= 8)
            memcpy(out + i, &bytes, 8);
        else
            for (int64_t k = 0; k < count - i; k++) out[i + k] = (uint8_t)(bytes >> 8 * k);
    }
}

SK_EXPORT SK_AVX2 int sk_resize_avx2(const job *jobs, int64_t count) {
    for (int64_t n = 0; n < count; n++)
        if (resize_one(jobs + n, down_avx2, across_avx2)) return -1;
    return 0;
}

#endif

#ifdef SK_NEON

static void down_neon(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                      int64_t width, int64_t advance, int16_t *row) {
    if (width < 16) {
        down_portable(top, stride, weights, taps, width, advance, row);
        return;
    }
    for (int64_t left = 0; left < width; left += 16) {
        if (left > width - 16) left = width - 16; /* the last block overlaps, and reads no more */
        int32x4_t a = vdupq_n_s32(1 << (DOWN_SHIFT - 1)), b = a, c = a, d = a;
        for (int64_t t = 0; t < taps; t++) {
            const uint8x16_t pixels = vld1q_u8(top + t * stride + left);
            const int16x8_t low = vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(pixels)));
            const int16x8_t high = vreinterpretq_s16_u16(vmovl_high_u8(pixels));
            a = vmlal_n_s16(a, vget_low_s16(low), weights[t]);
            b = vmlal_high_n_s16(b, low, weights[t]);
            c = vmlal_n_s16(c, vget_low_s16(high), weights[t]);
            d = vmlal_high_n_s16(d, high, weights[t]);
        }
        vst1q_s16(row + left, vshrn_high_n_s32(vshrn_n_s32(a, DOWN_SHIFT), b, DOWN_SHIFT));
        vst1q_s16(row + left + 8, vshrn_high_n_s32(vshrn_n_s32(c, DOWN_SHIFT), d, DOWN_SHIFT));
    }
}

static inline int16x4_t four_outputs(const int16_t *row, const int32_t *starts,
                                     const int16_t *weights, int64_t pitch) {
    int32x4_t sums[4];
    for (int k = 0; k < 4; k++) {
        sums[k] = vdupq_n_s32(0);
        for (int64_t t = 0; t < pitch; t += 8) {
            const int16x8_t values = vld1q_s16(row + starts[k] + t);
            const int16x8_t w = vld1q_s16(weights + k * pitch + t);
            sums[k] = vmlal_s16(vmlal_high_s16(sums[k], values, w), vget_low_s16(values), vget_low_s16(w));
        }
    }
    const int32x4_t total = vpaddq_s32(vpaddq_s32(sums[0], sums[1]), vpaddq_s32(sums[2], sums[3]));
    return vqmovn_s32(vrshrq_n_s32(total, ACROSS_SHIFT));
}

static void across_neon(const int16_t *row, const axis *x, uint8_t *out) {
    const int32_t *starts = SK_POINTER(const int32_t, x->starts);
    const int16_t *weights = SK_POINTER(const int16_t, x->weights);
    const int64_t count = x->count, pitch = x->pitch;
    for (int64_t i = 0; i < count; i += 8, starts += 8, weights += 8 * pitch) {
        uint8_t bytes[8];
        vst1_u8(count - i >= 8 ? out + i : bytes,
                vqmovun_s16(vcombine_s16(four_outputs(row, starts, weights, pitch),
                                         four_outputs(row, starts + 4, weights + 4 * pitch, pitch))));
        if (count - i < 8) memcpy(out + i, bytes, (size_t)(count - i));
    }
}

SK_EXPORT int sk_resize_neon(const job *jobs, int64_t count) {
    for (int64_t n = 0; n < count; n++)
        if (resize_one(jobs + n, down_neon, across_neon)) return -1;
    return 0;
}

#endif

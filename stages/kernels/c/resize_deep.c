/* Separable resampling of planes of 9 to 16 bits, in the two passes that resize.c describes.
 *
 * Up to 12 bits, the row between the passes is scaled to 14 bits and stored as short integers, as
 * it is for bytes, so the same multiply-adds serve. Deeper planes keep 6 fractional bits in wide
 * integers. A target of bytes is made from results of 14 bits, by the job's gain and offset. */
#include "resize.h"

enum { MOST_SHORT_DEPTH = 12, SHORT_BITS = 14, GAIN_SHIFT = 22 };

/* `advance` says how many rows further down the next call will start. */
typedef void down_fn(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                     int64_t width, int64_t advance, int shift, int16_t *row);
/* Takes all the rows of the workspace across, to adjacent rows of values in 0..most. */
typedef void band_fn(const axis *x, const workspace *w, int shift, int most, uint16_t *out);

static inline int64_t clamp(int64_t value, int64_t low, int64_t high) {
    return value < low ? low : value > high ? high : value;
}

static inline int result_bits(const job *j) { return j->gain ? SHORT_BITS : (int)j->depth; }

/* Returns the first sample that output row `y` reads in the job's first or second source. */
static inline const uint8_t *top_of(const job *j, int is_second, int64_t y) {
    const int64_t top = j->y.first + SK_POINTER(const int32_t, j->y.starts)[y];
    const int64_t left = j->x.first * (j->kind == INTERLEAVED ? 4 : 2);
    if (is_second) return SK_POINTER(const uint8_t, j->second) + top * j->second_stride + left;
    return SK_POINTER(const uint8_t, j->source) + top * j->source_stride + left;
}

static inline uint8_t as_byte(int32_t value, int32_t gain, int32_t offset) {
    const int32_t level = (value * gain + offset) >> GAIN_SHIFT;
    return (uint8_t)(level < 255 ? level : 255);
}

/* Writes row `y` of the target from the results `a`, which alternate with `b` if it has pairs. */
SK_GENERIC void store_row(const job *j, int64_t y, const uint16_t *restrict a,
                          const uint16_t *restrict b) {
    uint8_t *bytes = SK_POINTER(uint8_t, j->target) + y * j->target_stride;
    const int64_t count = j->x.count;
    const int32_t gain = (int32_t)j->gain, offset = (int32_t)j->offset;
    if (j->kind == ONE_PLANE && gain) {
        for (int64_t i = 0; i < count; i++) bytes[i] = as_byte(a[i], gain, offset);
    } else if (j->kind == ONE_PLANE) {
        memcpy(bytes, a, 2 * (size_t)count);
    } else if (gain) {
        for (int64_t i = 0; i < count; i++) {
            bytes[2 * i] = as_byte(a[i], gain, offset);
            bytes[2 * i + 1] = as_byte(b[i], gain, offset);
        }
    } else {
        uint16_t *words = (uint16_t *)bytes;
        for (int64_t i = 0; i < count; i++) words[2 * i] = a[i], words[2 * i + 1] = b[i];
    }
}

SK_GENERIC void down_wide(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                          int64_t width, int32_t *restrict row) {
    enum { SHIFT = WEIGHT_BITS - ROW_BITS };
    for (int64_t i = 0; i < width; i++) row[i] = 1 << (SHIFT - 1);
    for (int64_t t = 0; t < taps; t++) {
        const uint16_t *samples = (const uint16_t *)(top + t * stride);
        const int32_t weight = weights[t];
        for (int64_t i = 0; i < width; i++) row[i] += weight * samples[i];
    }
    for (int64_t i = 0; i < width; i++) row[i] >>= SHIFT;
}

/* The row's values are `step` apart. */
static void across_wide(const job *j, const int32_t *row, int64_t step, uint16_t *out) {
    const int32_t *starts = SK_POINTER(const int32_t, j->x.starts);
    const int16_t *weights = SK_POINTER(const int16_t, j->x.weights);
    const int bits = result_bits(j), shift = WEIGHT_BITS + ROW_BITS + (int)j->depth - bits;
    for (int64_t i = 0; i < j->x.count; i++, weights += j->x.pitch) {
        const int32_t *values = row + starts[i] * step;
        int64_t sum = 1 << (shift - 1);
        for (int64_t t = 0; t < j->x.taps; t++) sum += (int64_t)weights[t] * values[t * step];
        out[i] = (uint16_t)clamp(sum >> shift, 0, (1 << bits) - 1);
    }
}

SK_GENERIC int resize_wide(const job *j) {
    const int64_t span = j->x.span, count = j->x.count, step = j->kind == INTERLEAVED ? 2 : 1;
    int32_t *row = malloc((size_t)(2 * (4 * span + 2 * count)));
    if (!row) return -1;
    uint16_t *a = (uint16_t *)(row + 2 * span), *b = a + count;
    for (int64_t y = 0; y < j->y.count; y++) {
        const int16_t *weights = SK_POINTER(const int16_t, j->y.weights) + y * j->y.pitch;
        down_wide(top_of(j, 0, y), j->source_stride, weights, j->y.taps, step * span, row);
        across_wide(j, row, step, a);
        if (j->kind == TWO_PLANES)
            down_wide(top_of(j, 1, y), j->second_stride, weights, j->y.taps, span, row);
        if (j->kind != ONE_PLANE) across_wide(j, row + step - 1, step, b);
        store_row(j, y, a, b);
    }
    free(row);
    return 0;
}

/* A band holds luma rows, or else U in its first half and V in its second. */
SK_GENERIC int resize_short(const job *j, down_fn *down, band_fn *band, int wants_pairs) {
    const int64_t span = j->x.span, count = j->x.count, taps = j->y.taps;
    const int64_t height = j->kind == ONE_PLANE ? BAND : BAND / 2, stride = j->source_stride;
    const int shift = WEIGHT_BITS + (int)j->depth - SHORT_BITS, bits = result_bits(j);
    workspace w;
    if (open_workspace(&j->x, 2, wants_pairs, &w)) return -1;
    uint16_t *results = (uint16_t *)w.bytes;

    for (int64_t first = 0; first < j->y.count; first += height) {
        const int64_t rows = j->y.count - first < height ? j->y.count - first : height;
        for (int64_t r = 0, y = first; r < rows; r++, y++) {
            const int32_t *start = SK_POINTER(const int32_t, j->y.starts) + y;
            const int64_t advance = y + 1 < j->y.count ? start[1] - start[0] : 0;
            const int16_t *weights = SK_POINTER(const int16_t, j->y.weights) + y * j->y.pitch;
            int16_t *a = w.rows + r * w.row_size, *b = a + BAND / 2 * w.row_size;
            if (j->kind == INTERLEAVED) {
                down(top_of(j, 0, y), stride, weights, taps, 2 * span, advance, shift, w.spare);
                for (int64_t i = 0; i < span; i++) a[i] = w.spare[2 * i], b[i] = w.spare[2 * i + 1];
                continue;
            }
            down(top_of(j, 0, y), stride, weights, taps, span, advance, shift, a);
            if (j->kind == TWO_PLANES)
                down(top_of(j, 1, y), j->second_stride, weights, taps, span, advance, shift, b);
        }
        band(&j->x, &w, WEIGHT_BITS + SHORT_BITS - bits, (1 << bits) - 1, results);
        for (int64_t r = 0; r < rows; r++)
            store_row(j, first + r, results + r * count, results + (r + height) % BAND * count);
    }
    free(w.rows);
    return 0;
}

/* Samples are read as signed, as the vector instructions read them. Only stray high bits show it. */
static void down_portable(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                          int64_t width, int64_t advance, int shift, int16_t *row) {
    (void)advance;
    enum { BLOCK = 256 };
    for (int64_t left = 0; left < width; left += BLOCK) {
        const int64_t n = width - left < BLOCK ? width - left : BLOCK;
        int32_t sums[BLOCK];
        for (int64_t i = 0; i < n; i++) sums[i] = 1 << (shift - 1);
        for (int64_t t = 0; t < taps; t++) {
            const int16_t *samples = (const int16_t *)(top + t * stride) + left;
            for (int64_t i = 0; i < n; i++) sums[i] += weights[t] * samples[i];
        }
        for (int64_t i = 0; i < n; i++) {
            const int32_t sum = sums[i] >> shift, floored = sum < INT16_MIN ? INT16_MIN : sum;
            row[left + i] = (int16_t)(floored > INT16_MAX ? INT16_MAX : floored);
        }
    }
}

static void band_portable(const axis *x, const workspace *w, int shift, int most, uint16_t *out) {
    const int32_t *starts = SK_POINTER(const int32_t, x->starts);
    const int64_t count = x->count, pitch = x->pitch;
    for (int64_t r = 0; r < BAND; r++) {
        const int16_t *weights = SK_POINTER(const int16_t, x->weights);
        for (int64_t i = 0; i < count; i++, weights += pitch) {
            const int16_t *values = w->rows + r * w->row_size + starts[i];
            int32_t sum = 1 << (shift - 1);
            for (int64_t t = 0; t < pitch; t++) sum += weights[t] * values[t];
            *out++ = (uint16_t)clamp(sum >> shift, 0, most);
        }
    }
}

int resize_deep_portable(const job *j) {
    if (j->depth > MOST_SHORT_DEPTH) return resize_wide(j);
    return resize_short(j, down_portable, band_portable, 0);
}

#ifdef SK_AVX2

SK_INLINE void down_blocks(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                           int64_t pairs, int64_t width, int64_t advance, int shift, int16_t *row) {
    /* The rows that the next call adds are fetched meanwhile, in address order, as for bytes. */
    const int64_t fresh = advance < taps ? advance : taps, step = (fresh > 0 ? fresh : 0) * 64;
    uintptr_t ahead = (uintptr_t)top + (uintptr_t)((advance + taps - fresh) * stride);
    const int64_t last = taps % 2 ? 0 : stride; /* An odd tap's partner has the weight 0. */
    const __m256i half = _mm256_set1_epi32(1 << (shift - 1)), shifts = _mm256_set1_epi32(shift);

    for (int64_t left = 0; left < width; left += 32) {
        if (left > width - 32) left = width - 32; /* The last block overlaps, and reads no more. */
        for (int64_t n = 0; n < pairs; n++) __builtin_prefetch((void *)(ahead + 64 * n), 0, 2);
        ahead += (uintptr_t)step;
        __m256i sums[4] = {half, half, half, half};
        const uint8_t *upper = top + 2 * left;
#pragma GCC unroll 5
        for (int64_t t = 0; t < pairs; t++, upper += 2 * stride) {
            const uint8_t *lower = upper + (t + 1 < pairs ? stride : last);
            const __m256i w = two_weights(weights + 2 * t);
            for (int k = 0; k < 4; k += 2) {
                const __m256i p = _mm256_loadu_si256((const __m256i *)(upper + 16 * k));
                const __m256i q = _mm256_loadu_si256((const __m256i *)(lower + 16 * k));
                const __m256i low = _mm256_unpacklo_epi16(p, q), high = _mm256_unpackhi_epi16(p, q);
                sums[k] = _mm256_add_epi32(sums[k], _mm256_madd_epi16(low, w));
                sums[k + 1] = _mm256_add_epi32(sums[k + 1], _mm256_madd_epi16(high, w));
                /* Otherwise gcc reorders the sums, and runs out of registers. */
                __asm__("" : "+x"(sums[k]), "+x"(sums[k + 1]));
            }
        }
        for (int k = 0; k < 4; k += 2)
            _mm256_storeu_si256((__m256i *)(row + left + 8 * k),
                                _mm256_packs_epi32(_mm256_srav_epi32(sums[k], shifts),
                                                   _mm256_srav_epi32(sums[k + 1], shifts)));
    }
}

SK_AVX2 static void down_avx2(const uint8_t *top, int64_t stride, const int16_t *weights,
                              int64_t taps, int64_t width, int64_t advance, int shift,
                              int16_t *row) {
    const int64_t pairs = (taps + 1) / 2;
    switch (width < 32 ? 0 : pairs) { /* A known number of taps needs no loop over them. */
    case 0: down_portable(top, stride, weights, taps, width, advance, shift, row); break;
    case 1: down_blocks(top, stride, weights, taps, 1, width, advance, shift, row); break;
    case 2: down_blocks(top, stride, weights, taps, 2, width, advance, shift, row); break;
    case 3: down_blocks(top, stride, weights, taps, 3, width, advance, shift, row); break;
    case 4: down_blocks(top, stride, weights, taps, 4, width, advance, shift, row); break;
    case 5: down_blocks(top, stride, weights, taps, 5, width, advance, shift, row); break;
    default: down_blocks(top, stride, weights, taps, pairs, width, advance, shift, row);
    }
}

SK_AVX2 static void band_avx2(const axis *x, const workspace *w, int shift, int most,
                              uint16_t *out) {
    const int64_t width = x->count, pairs = pairs_of_taps(x);
    if (width < 8) {
        band_portable(x, w, shift, most, out);
        return;
    }
    turn_band(w->rows, x, w);
    const int32_t *starts = SK_POINTER(const int32_t, x->starts);
    const __m256i by_row = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15));
    for (int64_t i = 0; i < width; i += 8) {
        if (i > width - 8) i = width - 8; /* The last block overlaps. */
        __m256i sums[8], v[4];
        for (int k = 0; k < 8; k += 4)
            sum_four_columns(w->spare, starts + i + k, w->weights + 2 * pairs * (i + k), pairs,
                             shift, sums + k);
        for (int k = 0; k < 4; k++) {
            const __m256i words = _mm256_packus_epi32(sums[2 * k], sums[2 * k + 1]);
            v[k] = _mm256_shuffle_epi8(_mm256_min_epu16(words, _mm256_set1_epi16((int16_t)most)),
                                       by_row);
        }
        transpose_words(v);
        for (int k = 0; k < 4; k++)
            _mm256_storeu2_m128i((__m128i *)(out + (k + 4) * width + i),
                                 (__m128i *)(out + k * width + i), v[k]);
    }
}

SK_AVX2 int resize_deep_avx2(const job *j) {
    if (j->depth > MOST_SHORT_DEPTH) return resize_wide(j);
    return resize_short(j, down_avx2, band_avx2, 1);
}

#endif

#ifdef SK_NEON

static void down_neon(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                      int64_t width, int64_t advance, int shift, int16_t *row) {
    if (width < 16) {
        down_portable(top, stride, weights, taps, width, advance, shift, row);
        return;
    }
    const int32x4_t right = vdupq_n_s32(-shift);
    for (int64_t left = 0; left < width; left += 16) {
        if (left > width - 16) left = width - 16; /* The last block overlaps, and reads no more. */
        int32x4_t a = vdupq_n_s32(0), b = a, c = a, d = a;
        for (int64_t t = 0; t < taps; t++) {
            const int16_t *samples = (const int16_t *)(top + t * stride) + left;
            const int16x8_t low = vld1q_s16(samples), high = vld1q_s16(samples + 8);
            a = vmlal_n_s16(a, vget_low_s16(low), weights[t]);
            b = vmlal_high_n_s16(b, low, weights[t]);
            c = vmlal_n_s16(c, vget_low_s16(high), weights[t]);
            d = vmlal_high_n_s16(d, high, weights[t]);
        }
        a = vrshlq_s32(a, right), b = vrshlq_s32(b, right);
        c = vrshlq_s32(c, right), d = vrshlq_s32(d, right);
        vst1q_s16(row + left, vqmovn_high_s32(vqmovn_s32(a), b));
        vst1q_s16(row + left + 8, vqmovn_high_s32(vqmovn_s32(c), d));
    }
}

static void band_neon(const axis *x, const workspace *w, int shift, int most, uint16_t *out) {
    const int32_t *starts = SK_POINTER(const int32_t, x->starts);
    const int16_t *weights = SK_POINTER(const int16_t, x->weights);
    const int64_t count = x->count, pitch = x->pitch;
    for (int64_t r = 0; r < BAND; r++, out += count) {
        for (int64_t i = 0; i < count; i += 4) {
            const int32x4_t sums =
                sum_four_outputs(w->rows + r * w->row_size, starts + i, weights + i * pitch, pitch);
            const uint16x4_t words = vqmovun_s32(vrshlq_s32(sums, vdupq_n_s32(-shift)));
            uint16_t tail[4];
            vst1_u16(count - i >= 4 ? out + i : tail, vmin_u16(words, vdup_n_u16((uint16_t)most)));
            if (count - i < 4) memcpy(out + i, tail, 2 * (size_t)(count - i));
        }
    }
}

int resize_deep_neon(const job *j) {
    if (j->depth > MOST_SHORT_DEPTH) return resize_wide(j);
    return resize_short(j, down_neon, band_neon, 0);
}

#endif

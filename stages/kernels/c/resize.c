/* Separable resampling of 8-bit planes, with filter taps that Python computes.
 *
 * The vertical pass goes first: it reads whole rows, which suits vectors, and when shrinking it
 * leaves the dearer horizontal pass few rows. Weights have 14 fractional bits, and the row
 * between the passes has 6. */
#include "resize.h"

enum { DOWN_SHIFT = WEIGHT_BITS - ROW_BITS, ACROSS_SHIFT = WEIGHT_BITS + ROW_BITS };

/* `advance` says how many rows further down the next call will start. */
typedef void down_fn(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                     int64_t width, int64_t advance, int16_t *row);
typedef void across_fn(const int16_t *row, const axis *x, uint8_t *out);

/* Takes the first `count` of a band's rows across, to bytes that are `stride` apart. */
typedef void band_fn(const int16_t *rows, int64_t count, const axis *x, const workspace *w,
                     uint8_t *out, int64_t stride);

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

static inline void row_by_row(across_fn *across, const int16_t *rows, int64_t count, const axis *x,
                              const workspace *w, uint8_t *out, int64_t stride) {
    for (int64_t r = 0; r < count; r++) across(rows + r * w->row_size, x, out + r * stride);
}

static void band_portable(const int16_t *rows, int64_t count, const axis *x, const workspace *w,
                          uint8_t *out, int64_t stride) {
    row_by_row(across_portable, rows, count, x, w, out, stride);
}

/* A band holds luma rows, or else U in its first half and V in its second. */
SK_GENERIC int resize_one(const job *j, down_fn *down, band_fn *band, int wants_pairs) {
    const int64_t span = j->x.span, count = j->x.count,
                  height = j->kind == ONE_PLANE ? BAND : BAND / 2;
    workspace w;
    if (open_workspace(&j->x, 1, wants_pairs, &w)) return -1;

    for (int64_t first = 0; first < j->y.count; first += height) {
        const int64_t rows = j->y.count - first < height ? j->y.count - first : height;
        for (int64_t r = 0, y = first; r < rows; r++, y++) {
            const int32_t *start = SK_POINTER(const int32_t, j->y.starts) + y;
            const int64_t top = j->y.first + start[0], taps = j->y.taps;
            const int64_t advance = y + 1 < j->y.count ? start[1] - start[0] : 0;
            const int16_t *weights = SK_POINTER(const int16_t, j->y.weights) + y * j->y.pitch;
            const uint8_t *source = SK_POINTER(const uint8_t, j->source) + top * j->source_stride;
            int16_t *restrict a = w.rows + r * w.row_size;
            if (j->kind == ONE_PLANE) {
                down(source + j->x.first, j->source_stride, weights, taps, span, advance, a);
                continue;
            }
            int16_t *restrict b = a + height * w.row_size, *restrict pairs = w.spare;
            if (j->kind == TWO_PLANES) {
                const uint8_t *second =
                    SK_POINTER(const uint8_t, j->second) + top * j->second_stride;
                down(source + j->x.first, j->source_stride, weights, taps, span, advance, a);
                down(second + j->x.first, j->second_stride, weights, taps, span, advance, b);
            } else {
                down(source + 2 * j->x.first, j->source_stride, weights, taps, 2 * span, advance,
                     pairs);
                for (int64_t i = 0; i < span; i++) a[i] = pairs[2 * i], b[i] = pairs[2 * i + 1];
            }
        }
        uint8_t *target = SK_POINTER(uint8_t, j->target) + first * j->target_stride;
        if (j->kind == ONE_PLANE) {
            band(w.rows, rows, &j->x, &w, target, j->target_stride);
            continue;
        }
        band(w.rows, BAND, &j->x, &w, w.bytes, count);
        for (int64_t r = 0; r < rows; r++) {
            const uint8_t *restrict u = w.bytes + r * count, *restrict v = u + height * count;
            uint8_t *restrict out = target + r * j->target_stride;
            for (int64_t i = 0; i < count; i++) out[2 * i] = u[i], out[2 * i + 1] = v[i];
        }
    }
    free(w.rows);
    return 0;
}

SK_EXPORT int sk_resize_portable(const job *jobs, int64_t count) {
    for (const job *j = jobs; j < jobs + count; j++)
        if (j->depth > 8 ? resize_deep_portable(j) : resize_one(j, down_portable, band_portable, 0))
            return -1;
    return 0;
}

#ifdef SK_AVX2

SK_INLINE void add_rows(const uint8_t *upper, const uint8_t *lower, __m256i w, __m256i sums[4]) {
    const __m256i p = _mm256_loadu_si256((const __m256i *)upper), zero = _mm256_setzero_si256();
    const __m256i q = _mm256_loadu_si256((const __m256i *)lower);
    const __m256i low = _mm256_unpacklo_epi8(p, q), high = _mm256_unpackhi_epi8(p, q);
    sums[0] = _mm256_add_epi32(sums[0], _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), w));
    sums[1] = _mm256_add_epi32(sums[1], _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), w));
    sums[2] = _mm256_add_epi32(sums[2], _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), w));
    sums[3] = _mm256_add_epi32(sums[3], _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), w));
}

enum { MOST_BYTE_PAIRS = 8 };

/* A row's weights, each split as `coarse << shift` plus `fine`, so that both parts are bytes. Bytes
 * multiply twice as fast as words, and need no widening. The sums start where they will stay
 * within 16 unsigned bits, and where the result is rounded. */
typedef struct {
    __m256i coarse[MOST_BYTE_PAIRS], fine[MOST_BYTE_PAIRS], coarse_start, fine_start;
    __m128i shift, remaining_shift;
} byte_weights;

/* Returns whether the split gives exactly the sums that the weights themselves give. */
SK_INLINE int split_weights(const int16_t *weights, int64_t pairs, int shift, byte_weights *split) {
    int total = 0, below = 0, spread = 0;
    for (int64_t t = 0; t < pairs; t++) {
        int coarse[2], fine[2];
        for (int k = 0; k < 2; k++) {
            const int weight = weights[2 * t + k];
            if (weight < 0) return 0;
            coarse[k] = (weight + (1 << (shift - 1))) >> shift;
            fine[k] = weight - (coarse[k] << shift);
            total += weight, spread += abs(fine[k]), below += fine[k] < 0 ? -fine[k] : 0;
        }
        /* The sum of two products saturates at 15 bits. */
        if (coarse[0] > 127 || coarse[1] > 127 || coarse[0] + coarse[1] > 128) return 0;
        split->coarse[t] = _mm256_set1_epi16((int16_t)(coarse[0] + 256 * coarse[1]));
        split->fine[t] = _mm256_set1_epi16((int16_t)((fine[0] & 0xFF) + 256 * fine[1]));
    }
    split->fine_start = _mm256_set1_epi16((int16_t)(256 * below + (1 << (DOWN_SHIFT - 1))));
    split->coarse_start = _mm256_set1_epi16((int16_t)-(256 * below >> shift));
    split->shift = _mm_cvtsi32_si128(shift);
    split->remaining_shift = _mm_cvtsi32_si128(DOWN_SHIFT - shift);
    return total <= 1 << WEIGHT_BITS && spread < 256;
}

/* Sets two vectors of words from 32 columns. `last` is the distance within the last pair of rows. */
SK_INLINE void sum_by_bytes(const uint8_t *upper, int64_t stride, int64_t last, int64_t pairs,
                            const byte_weights *w, __m256i words[2]) {
    __m256i coarse[2] = {w->coarse_start, w->coarse_start}, fine[2] = {w->fine_start, w->fine_start};
#pragma GCC unroll 5
    for (int64_t t = 0; t < pairs; t++, upper += 2 * stride) {
        const __m256i p = _mm256_loadu_si256((const __m256i *)upper);
        const __m256i q =
            _mm256_loadu_si256((const __m256i *)(upper + (t + 1 < pairs ? stride : last)));
        const __m256i both[2] = {_mm256_unpacklo_epi8(p, q), _mm256_unpackhi_epi8(p, q)};
        for (int k = 0; k < 2; k++) {
            coarse[k] = _mm256_add_epi16(coarse[k], _mm256_maddubs_epi16(both[k], w->coarse[t]));
            fine[k] = _mm256_add_epi16(fine[k], _mm256_maddubs_epi16(both[k], w->fine[t]));
            /* Otherwise gcc reorders the sums, and runs out of registers. */
            __asm__("" : "+x"(coarse[k]), "+x"(fine[k]));
        }
    }
    for (int k = 0; k < 2; k++)
        words[k] = _mm256_srl_epi16(_mm256_add_epi16(coarse[k], _mm256_srl_epi16(fine[k], w->shift)),
                                    w->remaining_shift);
}

/* The same for any weights. */
SK_INLINE void sum_by_words(const uint8_t *upper, int64_t stride, int64_t last, int64_t pairs,
                            const int16_t *weights, __m256i words[2]) {
    const __m256i half = _mm256_set1_epi32(1 << (DOWN_SHIFT - 1));
    __m256i sums[4] = {half, half, half, half};
#pragma GCC unroll 5
    for (int64_t t = 0; t < pairs - 1; t++, upper += 2 * stride)
        add_rows(upper, upper + stride, two_weights(weights + 2 * t), sums);
    add_rows(upper, upper + last, two_weights(weights + 2 * pairs - 2), sums);
    for (int k = 0; k < 4; k++) sums[k] = _mm256_srai_epi32(sums[k], DOWN_SHIFT);
    words[0] = _mm256_packs_epi32(sums[0], sums[1]);
    words[1] = _mm256_packs_epi32(sums[2], sums[3]);
}

/* Uses `split` unless it is null. */
SK_INLINE void down_blocks(const uint8_t *top, int64_t stride, const int16_t *weights,
                           const byte_weights *split, int64_t taps, int64_t pairs, int64_t width,
                           int64_t advance, int16_t *row) {
    /* The rows that the next call adds are fetched meanwhile, in address order: the processor's
     * own prefetcher loses track of ten short rows read side by side. */
    const int64_t fresh = advance < taps ? advance : taps;
    const int64_t lines = (pairs + 1) / 2, step = (fresh > 0 ? fresh : 0) * 32;
    uintptr_t ahead = (uintptr_t)top + (uintptr_t)((advance + taps - fresh) * stride);
    const int64_t last = taps % 2 ? 0 : stride; /* an odd tap's partner has the weight 0 */

    for (int64_t left = 0; left < width; left += 32) {
        if (left > width - 32) left = width - 32; /* the last block overlaps, and reads no more */
        for (int64_t n = 0; n < lines; n++) __builtin_prefetch((void *)(ahead + 64 * n), 0, 2);
        ahead += (uintptr_t)step;
        __m256i words[2];
        if (split)
            sum_by_bytes(top + left, stride, last, pairs, split, words);
        else
            sum_by_words(top + left, stride, last, pairs, weights, words);
        __m256i *out = (__m256i *)(row + left);
        _mm256_storeu_si256(out, _mm256_permute2x128_si256(words[0], words[1], 0x20));
        _mm256_storeu_si256(out + 1, _mm256_permute2x128_si256(words[0], words[1], 0x31));
    }
}

SK_INLINE void down_pairs(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                          int64_t pairs, int64_t width, int64_t advance, int16_t *row) {
    byte_weights split;
    /* Many taps have small weights, which can spare a bit for the coarse part. */
    if (pairs <= MOST_BYTE_PAIRS && ((pairs > 3 && split_weights(weights, pairs, 6, &split)) ||
                                     split_weights(weights, pairs, 7, &split)))
        down_blocks(top, stride, weights, &split, taps, pairs, width, advance, row);
    else
        down_blocks(top, stride, weights, NULL, taps, pairs, width, advance, row);
}

SK_AVX2 static void down_avx2(const uint8_t *top, int64_t stride, const int16_t *weights,
                              int64_t taps, int64_t width, int64_t advance, int16_t *row) {
    const int64_t pairs = (taps + 1) / 2;
    switch (width < 32 ? 0 : pairs) { /* a known number of taps lets the loop over them go */
    case 0: down_portable(top, stride, weights, taps, width, advance, row); break;
    case 1: down_pairs(top, stride, weights, taps, 1, width, advance, row); break;
    case 2: down_pairs(top, stride, weights, taps, 2, width, advance, row); break;
    case 3: down_pairs(top, stride, weights, taps, 3, width, advance, row); break;
    case 4: down_pairs(top, stride, weights, taps, 4, width, advance, row); break;
    case 5: down_pairs(top, stride, weights, taps, 5, width, advance, row); break;
    default: down_pairs(top, stride, weights, taps, pairs, width, advance, row);
    }
}

/* Returns four outputs of each of the eight rows, row after row. */
SK_INLINE __m256i four_columns(const int16_t *columns, const int32_t *starts,
                               const int16_t *weights, int64_t pairs) {
    __m256i sums[4];
    sum_four_columns(columns, starts, weights, pairs, ACROSS_SHIFT, sums);
    const __m256i by_row = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    return _mm256_shuffle_epi8(_mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]),
                                                   _mm256_packs_epi32(sums[2], sums[3])),
                               by_row);
}

SK_INLINE void all_columns(int64_t count, const axis *x, const workspace *w, uint8_t *out,
                           int64_t stride, int64_t pairs) {
    const int32_t *starts = SK_POINTER(const int32_t, x->starts);
    const int16_t *columns = w->spare, *weights = w->weights;
    const int64_t width = x->count;
    for (int64_t i = 0; i < width; i += 16) {
        if (i > width - 16) i = width - 16; /* the last block overlaps */
        __m256i v[4];
        for (int k = 0; k < 4; k++)
            v[k] =
                four_columns(columns, starts + i + 4 * k, weights + 2 * pairs * (i + 4 * k), pairs);
        transpose_words(v);
        for (int k = 0; k < 4; k++) {
            if (k < count)
                _mm_storeu_si128((__m128i *)(out + k * stride + i), _mm256_castsi256_si128(v[k]));
            if (k + 4 < count)
                _mm_storeu_si128((__m128i *)(out + (k + 4) * stride + i),
                                 _mm256_extracti128_si256(v[k], 1));
        }
    }
}

SK_AVX2 static void band_avx2(const int16_t *rows, int64_t count, const axis *x, const workspace *w,
                              uint8_t *out, int64_t stride) {
    if (x->count < 16) {
        band_portable(rows, count, x, w, out, stride);
        return;
    }
    const int64_t pairs = pairs_of_taps(x);
    turn_band(rows, x, w);
    /* With few taps, a loop over them would cost as much as they do. */
    if (pairs == 2)
        all_columns(count, x, w, out, stride, 2);
    else if (pairs == 4)
        all_columns(count, x, w, out, stride, 4);
    else
        all_columns(count, x, w, out, stride, pairs);
}

SK_EXPORT SK_AVX2 int sk_resize_avx2(const job *jobs, int64_t count) {
    for (const job *j = jobs; j < jobs + count; j++)
        if (j->depth > 8 ? resize_deep_avx2(j) : resize_one(j, down_avx2, band_avx2, 1))
            return -1;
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
    return vqmovn_s32(vrshrq_n_s32(sum_four_outputs(row, starts, weights, pitch), ACROSS_SHIFT));
}

static void across_neon(const int16_t *row, const axis *x, uint8_t *out) {
    const int32_t *starts = SK_POINTER(const int32_t, x->starts);
    const int16_t *weights = SK_POINTER(const int16_t, x->weights);
    const int64_t count = x->count, pitch = x->pitch;
    for (int64_t i = 0; i < count; i += 8, starts += 8, weights += 8 * pitch) {
        uint8_t bytes[8];
        vst1_u8(
            count - i >= 8 ? out + i : bytes,
            vqmovun_s16(vcombine_s16(four_outputs(row, starts, weights, pitch),
                                     four_outputs(row, starts + 4, weights + 4 * pitch, pitch))));
        if (count - i < 8) memcpy(out + i, bytes, (size_t)(count - i));
    }
}

static void band_neon(const int16_t *rows, int64_t count, const axis *x, const workspace *w,
                      uint8_t *out, int64_t stride) {
    row_by_row(across_neon, rows, count, x, w, out, stride);
}

SK_EXPORT int sk_resize_neon(const job *jobs, int64_t count) {
    for (const job *j = jobs; j < jobs + count; j++)
        if (j->depth > 8 ? resize_deep_neon(j) : resize_one(j, down_neon, band_neon, 0))
            return -1;
    return 0;
}

#endif

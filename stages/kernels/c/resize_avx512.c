/* The resize of 8-bit planes with AVX-512. */
#include "resize_bytes.h"

#ifdef SK_AVX512

enum { WIDE_BAND = 16 }; /* A vector holds two adjacent inputs of each of these rows. */

SK_INLINE_512 __m512i wide_weights(const int16_t *weights) {
    int32_t both;
    memcpy(&both, weights, sizeof both);
    return _mm512_set1_epi32(both);
}

SK_INLINE_512 __m512i load_pixels(const uint8_t *pixels, __mmask64 inside) {
    return ~inside ? _mm512_maskz_loadu_epi8(inside, pixels) : _mm512_loadu_si512(pixels);
}

/* Sets 64 words of `row`. Those whose columns are not `inside` become zeros. */
SK_INLINE_512 void down_block(const uint8_t *upper, int64_t stride, int64_t last, int64_t pairs,
                              const int16_t *weights, __mmask64 inside, int16_t *row) {
    const __m512i half = _mm512_set1_epi32(1 << (DOWN_SHIFT - 1));
    __m512i even[2] = {half, half}, odd[2] = {half, half};
#pragma GCC unroll 5
    for (int64_t t = 0; t < pairs; t++, upper += 2 * stride) {
        const __m512i p = load_pixels(upper, inside), w = wide_weights(weights + 2 * t);
        const __m512i q = load_pixels(upper + (t + 1 < pairs ? stride : last), inside);
        /* Each word is two adjacent pixels, and the word after it is the two below them. */
        const __m512i both[2] = {_mm512_unpacklo_epi16(p, q), _mm512_unpackhi_epi16(p, q)};
        for (int k = 0; k < 2; k++) {
            const __m512i low_bytes = _mm512_and_si512(both[k], _mm512_set1_epi16(0xFF));
            even[k] = _mm512_dpwssd_epi32(even[k], low_bytes, w);
            odd[k] = _mm512_dpwssd_epi32(odd[k], _mm512_srli_epi16(both[k], 8), w);
        }
    }
    __m512i words[2];
    for (int k = 0; k < 2; k++)
        words[k] = _mm512_mask_blend_epi16(0xAAAAAAAA, _mm512_srai_epi32(even[k], DOWN_SHIFT),
                                           _mm512_slli_epi32(odd[k], 16 - DOWN_SHIFT));
    const __m512i first = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11);
    const __m512i second = _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15);
    _mm512_store_si512(row, _mm512_permutex2var_epi64(words[0], first, words[1]));
    _mm512_store_si512(row + 32, _mm512_permutex2var_epi64(words[0], second, words[1]));
}

SK_INLINE_512 void down_blocks(const uint8_t *top, int64_t stride, const int16_t *weights,
                               int64_t taps, int64_t pairs, int64_t width, int64_t advance,
                               int16_t *restrict row) {
    /* The rows that the next call adds are fetched meanwhile, in address order, as with AVX2. */
    const int64_t fresh = advance < taps ? advance : taps, step = (fresh > 0 ? fresh : 0) * 64;
    uintptr_t ahead = (uintptr_t)top + (uintptr_t)((advance + taps - fresh) * stride);
    const int64_t last = taps % 2 ? 0 : stride; /* An odd tap's partner has the weight 0. */
    int64_t left = 0;
    for (; left + 64 <= width; left += 64, ahead += (uintptr_t)step) {
        for (int64_t n = 0; n < pairs; n++) __builtin_prefetch((void *)(ahead + 64 * n), 0, 2);
        down_block(top + left, stride, last, pairs, weights, ~0ull, row + left);
    }
    if (left < width)
        down_block(top + left, stride, last, pairs, weights, (1ull << (width - left)) - 1,
                   row + left);
}

SK_AVX512 static void down_avx512(const uint8_t *top, int64_t stride, const int16_t *weights,
                                  int64_t taps, int64_t width, int64_t advance, int16_t *row) {
    const int64_t pairs = (taps + 1) / 2;
    switch (pairs) { /* A known number of taps needs no loop over them. */
    case 1: down_blocks(top, stride, weights, taps, 1, width, advance, row); break;
    case 2: down_blocks(top, stride, weights, taps, 2, width, advance, row); break;
    case 3: down_blocks(top, stride, weights, taps, 3, width, advance, row); break;
    case 4: down_blocks(top, stride, weights, taps, 4, width, advance, row); break;
    case 5: down_blocks(top, stride, weights, taps, 5, width, advance, row); break;
    default: down_blocks(top, stride, weights, taps, pairs, width, advance, row);
    }
}

/* Transposes the 32-bit values of four vectors, within each of their four lanes. */
SK_INLINE_512 void transpose_in_lanes(__m512i v[4]) {
    const __m512i a = _mm512_unpacklo_epi32(v[0], v[1]), b = _mm512_unpackhi_epi32(v[0], v[1]);
    const __m512i c = _mm512_unpacklo_epi32(v[2], v[3]), d = _mm512_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm512_unpacklo_epi64(a, c), v[1] = _mm512_unpackhi_epi64(a, c);
    v[2] = _mm512_unpacklo_epi64(b, d), v[3] = _mm512_unpackhi_epi64(b, d);
}

/* Transposes the lanes of four vectors. */
SK_INLINE_512 void transpose_lanes(__m512i v[4]) {
    const __m512i a = _mm512_shuffle_i32x4(v[0], v[1], 0x44);
    const __m512i b = _mm512_shuffle_i32x4(v[0], v[1], 0xEE);
    const __m512i c = _mm512_shuffle_i32x4(v[2], v[3], 0x44);
    const __m512i d = _mm512_shuffle_i32x4(v[2], v[3], 0xEE);
    v[0] = _mm512_shuffle_i32x4(a, c, 0x88), v[1] = _mm512_shuffle_i32x4(a, c, 0xDD);
    v[2] = _mm512_shuffle_i32x4(b, d, 0x88), v[3] = _mm512_shuffle_i32x4(b, d, 0xDD);
}

/* Turns a band into `spare`, as `turn_band` does for eight rows. */
SK_INLINE_512 void turn_wide_band(const int16_t *rows, const axis *x, const workspace *w) {
    const int64_t size = w->row_size;
    __m512i *columns = (__m512i *)w->spare;
    for (int64_t i = 0, end = x->span + 2; i < end; i += 32, columns += 16) {
        __m512i v[4][4];
#pragma GCC unroll 4
        for (int group = 0; group < 4; group++) {
            for (int k = 0; k < 4; k++)
                v[group][k] = _mm512_load_si512(rows + (4 * group + k) * size + i);
            transpose_in_lanes(v[group]);
        }
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) {
            __m512i lanes[4] = {v[0][k], v[1][k], v[2][k], v[3][k]};
            transpose_lanes(lanes);
            for (int lane = 0; lane < 4; lane++) columns[4 * lane + k] = lanes[lane];
        }
    }
}

/* Returns outputs `i` to `i + 3` of each row, row after row. */
SK_INLINE_512 __m512i four_columns(const __m512i *columns, const int32_t *starts,
                                   const int16_t *weights, int64_t pairs, int64_t i) {
    __m512i sums[4];
    const __m512i *inputs[4];
    const int16_t *own[4];
    for (int k = 0; k < 4; k++) {
        sums[k] = _mm512_set1_epi32(1 << (ACROSS_SHIFT - 1));
        inputs[k] = columns + (starts[i + k] >> 1), own[k] = weights + 2 * pairs * (i + k);
    }
#pragma GCC unroll 5
    for (int64_t t = 0; t < pairs; t++)
        for (int k = 0; k < 4; k++)
            sums[k] = _mm512_dpwssd_epi32(sums[k], inputs[k][t], wide_weights(own[k] + 2 * t));
    for (int k = 0; k < 4; k++) sums[k] = _mm512_srai_epi32(sums[k], ACROSS_SHIFT);
    const __m512i by_row = _mm512_broadcast_i32x4(
        _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    return _mm512_shuffle_epi8(_mm512_packus_epi16(_mm512_packs_epi32(sums[0], sums[1]),
                                                   _mm512_packs_epi32(sums[2], sums[3])),
                               by_row);
}

/* Writes outputs `i` to `i + 15` of the first `count` rows. */
SK_INLINE_512 void sixteen_columns(int64_t count, const axis *x, const workspace *w, uint8_t *out,
                                   int64_t stride, int64_t pairs, int64_t i) {
    __m512i v[4];
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++)
        v[k] = four_columns((const __m512i *)w->spare, SK_POINTER(const int32_t, x->starts),
                            w->weights, pairs, i + 4 * k);
    transpose_in_lanes(v);
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++) {
        const __m128i lanes[4] = {_mm512_castsi512_si128(v[k]), _mm512_extracti32x4_epi32(v[k], 1),
                                  _mm512_extracti32x4_epi32(v[k], 2),
                                  _mm512_extracti32x4_epi32(v[k], 3)};
        for (int n = 0, row = k; n < 4 && row < count; n++, row += 4)
            _mm_storeu_si128((__m128i *)(out + row * stride + i), lanes[n]);
    }
}

SK_INLINE_512 void all_columns(int64_t count, const axis *x, const workspace *w, uint8_t *out,
                               int64_t stride, int64_t pairs) {
    const axis own = *x; /* Copies stay in registers while bytes are stored. */
    const workspace space = *w;
    for (int64_t i = 0; i < own.count; i += 16) {
        if (i > own.count - 16) i = own.count - 16; /* The last block overlaps. */
        sixteen_columns(count, &own, &space, out, stride, pairs, i);
    }
}

SK_AVX512 static void band_avx512(const int16_t *rows, int64_t count, const axis *x,
                                  const workspace *w, uint8_t *out, int64_t stride) {
    const int64_t pairs = pairs_of_taps(x);
    turn_wide_band(rows, x, w);
    /* With few taps, a loop over them would cost as much as they do. */
    if (pairs == 2)
        all_columns(count, x, w, out, stride, 2);
    else if (pairs == 4)
        all_columns(count, x, w, out, stride, 4);
    else
        all_columns(count, x, w, out, stride, pairs);
}

SK_EXPORT int sk_resize_avx2(const job *jobs, int64_t count);

SK_EXPORT SK_AVX512 int sk_resize_avx512(const job *jobs, int64_t count) {
    for (const job *j = jobs; j < jobs + count; j++)
        if (j->depth > 8 || j->x.count < 16 ? sk_resize_avx2(j, 1)
                                            : resize_one(j, down_avx512, band_avx512, WIDE_BAND, 1))
            return -1;
    return 0;
}

#endif

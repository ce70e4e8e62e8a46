/* The format kernel's usual outputs with AVX-512. All others are left to AVX2.
 *
 * A block is as many pixels as fill a vector with one channel of the output: 16 as float32, 32 as
 * float16 and 64 as bytes. It is computed in one, two or four parts of sixteen floats, and part p
 * of n holds pixels p, p + n, p + 2n and so on. So neighbouring parts share their chroma. */
#include "format.h"

#ifdef SK_AVX512

/* A job's coefficients, and the permutations that put a block's values in their places. */
typedef struct {
    __m512 black, y, u[3], v[3], scale[3], bias[3];
    __m512i in_plane, in_pixels[3];
    __mmask64 is_third_channel[3];
} constants;

/* One row, or two that share their chroma, and where they go. A kernel is compiled for each value
 * of the last three fields. */
typedef struct {
    const uint8_t *y[2], *uv;
    char *out[2];
    int64_t plane_stride;
    int type, planar, full_chroma;
} strip;

/* Returns the first byte of a pixel's value in what `pack` gives. */
SK_INLINE_512 int packed_place(int pixel, int type) {
    if (type == FLOAT32) return 4 * pixel;
    if (type == FLOAT16) return pixel % 2 * 32 + pixel / 2 * 2;
    return pixel / 16 * 16 + pixel % 4 * 4 + pixel / 4 % 4;
}

SK_INLINE_512 void prepare(const job *j, int type, constants *k) {
    const colour *colours = SK_POINTER(const colour, j->colours);
    const int size = (int)size_of(type);
    uint8_t places[64];
    k->black = _mm512_set1_ps(colours->black), k->y = _mm512_set1_ps(colours->y);
    for (int c = 0; c < 3; c++) {
        k->u[c] = _mm512_set1_ps(colours[c].u), k->v[c] = _mm512_set1_ps(colours[c].v);
        k->scale[c] = _mm512_set1_ps(colours[c].scale), k->bias[c] = _mm512_set1_ps(colours[c].bias);
    }
    for (int n = 0; n < 64; n++) places[n] = (uint8_t)(packed_place(n / size, type) + n % size);
    k->in_plane = _mm512_loadu_si512(places);
    for (int vector = 0; vector < 3; vector++) {
        k->is_third_channel[vector] = 0;
        for (int n = 0; n < 64; n++) {
            const int value = (64 * vector + n) / size, channel = value % 3;
            places[n] = (uint8_t)(packed_place(value / 3, type) + n % size + 64 * (channel == 1));
            k->is_third_channel[vector] |= (__mmask64)(channel == 2) << n;
        }
        k->in_pixels[vector] = _mm512_loadu_si512(places);
    }
}

/* Loads 16, 32 or 64 bytes. The rest of the vector is never used. */
SK_INLINE_512 __m512i load_bytes(const uint8_t *bytes, int count) {
    if (count == 16) return _mm512_castsi128_si512(_mm_loadu_si128((const __m128i *)bytes));
    if (count == 32) return _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)bytes));
    return _mm512_loadu_si512(bytes);
}

/* Returns as floats the sixteen bytes at `places`, of the `count` at `bytes`. */
SK_INLINE_512 __m512 gather(const uint8_t *bytes, int count, __m512i places) {
    const __mmask64 lowest = 0x1111111111111111;
    return _mm512_cvtepi32_ps(
        count <= 64 ? _mm512_maskz_permutexvar_epi8(lowest, places, load_bytes(bytes, count))
                    : _mm512_maskz_permutex2var_epi8(lowest, load_bytes(bytes, 64), places,
                                                     load_bytes(bytes + 64, 64)));
}

/* Returns the numbers of the pixels in a part. */
SK_INLINE_512 __m512i pixels_of(int part, int parts) {
    const __v16si counting = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (__m512i)(counting * parts + part);
}

/* Returns one channel of a block, from the sums of its parts' luma and chroma terms. */
SK_INLINE_512 __m512i pack(__m512 sums[4], int type, const constants *k, int channel) {
    if (type == INTEGER8) { /* Packing with saturation does the clamping. */
        __m512i w[4];
        for (int p = 0; p < 4; p++) w[p] = _mm512_cvtps_epi32(sums[p]);
        return _mm512_packus_epi16(_mm512_packs_epi32(w[0], w[1]), _mm512_packs_epi32(w[2], w[3]));
    }
    for (int p = 0; p < (type == FLOAT32 ? 1 : 2); p++) {
        const __m512 level =
            _mm512_min_ps(_mm512_max_ps(sums[p], _mm512_setzero_ps()), _mm512_set1_ps(255));
        sums[p] = _mm512_add_ps(_mm512_mul_ps(level, k->scale[channel]), k->bias[channel]);
    }
    if (type == FLOAT32) return _mm512_castps_si512(sums[0]);
    const __m256i even = _mm512_cvtps_ph(sums[0], _MM_FROUND_TO_NEAREST_INT);
    const __m256i odd = _mm512_cvtps_ph(sums[1], _MM_FROUND_TO_NEAREST_INT);
    return _mm512_inserti64x4(_mm512_castsi256_si512(even), odd, 1);
}

SK_INLINE_512 void store(const __m512i packed[3], const strip *s, const constants *k, char *out) {
#pragma GCC unroll 3
    for (int n = 0; n < 3; n++) {
        if (s->planar) {
            _mm512_storeu_si512(out + n * s->plane_stride,
                                s->type == FLOAT32 ? packed[n]
                                                   : _mm512_permutexvar_epi8(k->in_plane, packed[n]));
            continue;
        }
        const __m512i two = _mm512_permutex2var_epi8(packed[0], k->in_pixels[n], packed[1]);
        _mm512_storeu_si512(out + 64 * n, _mm512_mask_permutexvar_epi8(two, k->is_third_channel[n],
                                                                       k->in_pixels[n], packed[2]));
    }
}

/* Does the block from pixel `x` on. */
SK_INLINE_512 void block(const strip *s, int64_t x, const constants *k) {
    const int parts = 4 / (int)size_of(s->type), spread = 1 + s->full_chroma;
    const int chroma_bytes = 16 * parts * spread, rows = 2 / spread;
    const uint8_t *uv = s->uv + spread * x;
    const __m512 centre = _mm512_set1_ps(128);
    __m512 chroma[4][3];
#pragma GCC unroll 4
    for (int p = 0; p < parts; p++) {
        const __v16si pixels = (__v16si)pixels_of(p, parts);
        const __v16si pairs = s->full_chroma ? 2 * pixels : pixels & ~1;
        const __m512 u = _mm512_sub_ps(gather(uv, chroma_bytes, (__m512i)pairs), centre);
        const __m512 v = _mm512_sub_ps(gather(uv, chroma_bytes, (__m512i)(pairs + 1)), centre);
        for (int c = 0; c < 3; c++)
            chroma[p][c] = _mm512_add_ps(_mm512_mul_ps(u, k->u[c]), _mm512_mul_ps(v, k->v[c]));
    }
#pragma GCC unroll 2
    for (int n = 0; n < rows; n++) {
        __m512 luma[4], sums[4];
        __m512i packed[3];
#pragma GCC unroll 4
        for (int p = 0; p < parts; p++) {
            const __m512 y = gather(s->y[n] + x, 16 * parts, pixels_of(p, parts));
            luma[p] = _mm512_mul_ps(_mm512_sub_ps(y, k->black), k->y);
        }
#pragma GCC unroll 3
        for (int c = 0; c < 3; c++) {
            for (int p = 0; p < parts; p++) sums[p] = _mm512_add_ps(luma[p], chroma[p][c]);
            packed[c] = pack(sums, s->type, k, c);
        }
        store(packed, s, k, s->out[n] + x * size_of(s->type) * (s->planar ? 1 : 3));
    }
}

SK_INLINE_512 void whole_picture(const job *j, char *target, int type, int planar,
                                 int full_chroma) {
    const int64_t width = j->width, height = j->height, pitch = row_bytes(j);
    const int64_t step = full_chroma ? 1 : 2, pixels = 64 / size_of(type);
    constants k;
    prepare(j, type, &k);
    strip s = {{0}, 0, {0}, j->plane_stride, type, planar, full_chroma};
    for (int64_t top = 0; top < height; top += step) {
        s.uv = SK_POINTER(const uint8_t, j->uv) + top / step * j->uv_stride;
        for (int64_t n = 0; n < step; n++) {
            const int64_t row = top + n < height ? top + n : top; /* An odd row is done twice. */
            s.y[n] = SK_POINTER(const uint8_t, j->y) + row * j->y_stride;
            s.out[n] = target + row * pitch;
        }
        for (int64_t x = 0; x < width; x += pixels) {
            if (x > width - pixels) x = width - pixels; /* The last block overlaps. */
            block(&s, x, &k);
        }
    }
}

SK_INLINE_512 void whole_picture_as(const job *j, char *target, int type) {
    if (j->planar && j->full_chroma)
        whole_picture(j, target, type, 1, 1);
    else if (j->planar)
        whole_picture(j, target, type, 1, 0);
    else if (j->full_chroma)
        whole_picture(j, target, type, 0, 1);
    else
        whole_picture(j, target, type, 0, 0);
}

SK_AVX512 static int in_one_step_avx512(const job *j, char *target) {
    if (j->width < 64 || !fits_in_registers(j)) return avx2_steps.in_one_step(j, target);
    switch (j->type) {
    case FLOAT32: whole_picture_as(j, target, FLOAT32); return 1;
    case FLOAT16: whole_picture_as(j, target, FLOAT16); return 1;
    case INTEGER8: whole_picture_as(j, target, INTEGER8); return 1;
    default: return 0;
    }
}

SK_EXPORT int sk_format_avx512(const job *jobs, int64_t count) {
    format_steps steps = avx2_steps;
    steps.in_one_step = in_one_step_avx512;
    return format_all(jobs, count, &steps);
}

#endif

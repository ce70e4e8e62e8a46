/* The format kernel with AVX2. */
#include "format.h"

#ifdef SK_AVX2

/* A job's coefficients, each in every lane of a vector. */
typedef struct {
    __m256 black, y, u[3], v[3], scale[3], bias[3];
} coefficients;

SK_INLINE void spread(const job *j, coefficients *k) {
    const colour *colours = SK_POINTER(const colour, j->colours);
    k->black = _mm256_set1_ps(colours->black), k->y = _mm256_set1_ps(colours->y);
    for (int64_t c = 0; c < 3; c++) {
        const colour *own = colours + (c < j->channels ? c : 0);
        k->u[c] = _mm256_set1_ps(own->u), k->v[c] = _mm256_set1_ps(own->v);
        k->scale[c] = _mm256_set1_ps(own->scale), k->bias[c] = _mm256_set1_ps(own->bias);
    }
}

SK_INLINE __m256 luma_term(__m256i y, const coefficients *k) {
    return _mm256_mul_ps(_mm256_sub_ps(_mm256_cvtepi32_ps(y), k->black), k->y);
}

SK_INLINE __m256 chroma_term(__m256 u, __m256 v, const coefficients *k, int channel) {
    return _mm256_add_ps(_mm256_mul_ps(u, k->u[channel]), _mm256_mul_ps(v, k->v[channel]));
}

SK_INLINE __m256 normalised(__m256 luma, __m256 chroma, const coefficients *k, int channel) {
    __m256 value = _mm256_max_ps(_mm256_add_ps(luma, chroma), _mm256_setzero_ps());
    value = _mm256_min_ps(value, _mm256_set1_ps(255));
    return _mm256_add_ps(_mm256_mul_ps(value, k->scale[channel]), k->bias[channel]);
}

/* Loads eight pairs as floats about 0. If `shuffled`, they are in the order 0 1 4 5 2 3 6 7, from
 * which unpacking doubles each. */
SK_INLINE void load_chroma(const uint8_t *uv, int shuffled, __m256 *u, __m256 *v) {
    __m128i bytes = _mm_xor_si128(_mm_loadu_si128((const __m128i *)uv), _mm_set1_epi8(-128));
    if (shuffled) bytes = _mm_shuffle_epi32(bytes, 0xD8);
    const __m256i pairs = _mm256_cvtepi16_epi32(bytes);
    *u = _mm256_cvtepi32_ps(_mm256_srai_epi32(_mm256_slli_epi32(pairs, 24), 24));
    *v = _mm256_cvtepi32_ps(_mm256_srai_epi32(pairs, 8));
}

/* Stores eight pixels of three channels, interleaved. */
SK_INLINE void store_float_pixels(__m256 a, __m256 b, __m256 c, float *out) {
    /* Each value moves to the place that it has in its own one of the three vectors. */
    a = _mm256_permutevar8x32_ps(a, _mm256_setr_epi32(0, 3, 6, 1, 4, 7, 2, 5));
    b = _mm256_permutevar8x32_ps(b, _mm256_setr_epi32(5, 0, 3, 6, 1, 4, 7, 2));
    c = _mm256_permutevar8x32_ps(c, _mm256_setr_epi32(2, 5, 0, 3, 6, 1, 4, 7));
    _mm256_storeu_ps(out, _mm256_blend_ps(_mm256_blend_ps(a, b, 0x92), c, 0x24));
    _mm256_storeu_ps(out + 8, _mm256_blend_ps(_mm256_blend_ps(c, a, 0x92), b, 0x24));
    _mm256_storeu_ps(out + 16, _mm256_blend_ps(_mm256_blend_ps(b, c, 0x92), a, 0x24));
}

SK_INLINE __m128i as_halves(__m256 values) {
    return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}

SK_INLINE __m256i in_both_lanes(__m128i value) { return _mm256_broadcastsi128_si256(value); }

/* Stores the low lanes of three vectors, and then their high lanes. */
SK_INLINE void store_by_lane(__m256i a, __m256i b, __m256i c, char *out) {
    __m128i *at = (__m128i *)out;
    _mm256_storeu2_m128i(at + 3, at, a);
    _mm256_storeu2_m128i(at + 4, at + 1, b);
    _mm256_storeu2_m128i(at + 5, at + 2, c);
}

/* Stores sixteen pixels of three channels as float16, interleaved in the same way. */
SK_INLINE void store_half_pixels(__m256 values[3][2], char *out) {
    const __m128i places[3] = {
        _mm_setr_epi8(0, 1, 6, 7, 12, 13, 2, 3, 8, 9, 14, 15, 4, 5, 10, 11),
        _mm_setr_epi8(10, 11, 0, 1, 6, 7, 12, 13, 2, 3, 8, 9, 14, 15, 4, 5),
        _mm_setr_epi8(4, 5, 10, 11, 0, 1, 6, 7, 12, 13, 2, 3, 8, 9, 14, 15)};
    __m256i v[3];
    for (int c = 0; c < 3; c++)
        v[c] = _mm256_shuffle_epi8(
            _mm256_set_m128i(as_halves(values[c][1]), as_halves(values[c][0])),
            in_both_lanes(places[c]));
    store_by_lane(_mm256_blend_epi16(_mm256_blend_epi16(v[0], v[1], 0x92), v[2], 0x24),
                  _mm256_blend_epi16(_mm256_blend_epi16(v[2], v[0], 0x92), v[1], 0x24),
                  _mm256_blend_epi16(_mm256_blend_epi16(v[1], v[2], 0x92), v[0], 0x24), out);
}

/* One row, or two that share their chroma, and where they go. A kernel is compiled for each value
 * of the last four fields that it is called with. */
typedef struct {
    const uint8_t *y[2], *uv;
    char *out[2];
    int64_t plane_stride;
    int channels, type, planar, full_chroma;
} strip;

/* Does the sixteen pixels from `x` on, as float32 or float16. */
SK_INLINE void float_block(const strip *s, int64_t x, const coefficients *k) {
    __m256 u[2], v[2], chroma[3][2];
    load_chroma(s->uv + (s->full_chroma ? 2 * x : x), !s->full_chroma, u, v);
    if (s->full_chroma) load_chroma(s->uv + 2 * x + 16, 0, u + 1, v + 1);
    for (int c = 0; c < s->channels; c++) {
        const __m256 first = chroma_term(u[0], v[0], k, c);
        chroma[c][0] = s->full_chroma ? first : _mm256_unpacklo_ps(first, first);
        chroma[c][1] =
            s->full_chroma ? chroma_term(u[1], v[1], k, c) : _mm256_unpackhi_ps(first, first);
    }
    const int count = s->full_chroma ? 1 : 2, channels = s->channels;
#pragma GCC unroll 2
    for (int n = 0; n < count; n++) {
        __m256 luma[2], values[3][2];
        for (int h = 0; h < 2; h++) {
            const __m128i bytes = _mm_loadl_epi64((const __m128i *)(s->y[n] + x + 8 * h));
            luma[h] = luma_term(_mm256_cvtepu8_epi32(bytes), k);
        }
        char *out = s->out[n] + x * size_of(s->type) * (s->planar ? 1 : 3);
#pragma GCC unroll 3
        for (int c = 0; c < channels; c++) {
            char *plane = out + c * s->plane_stride;
            for (int h = 0; h < 2; h++) {
                values[c][h] = normalised(luma[h], chroma[c][h], k, c);
                /* Stores that bypass the cache measured slower. */
                if (s->planar && s->type == FLOAT32)
                    _mm256_storeu_ps((float *)plane + 8 * h, values[c][h]);
                else if (s->planar)
                    _mm_storeu_si128((__m128i *)plane + h, as_halves(values[c][h]));
            }
        }
        if (!s->planar && s->type == FLOAT16) store_half_pixels(values, out);
        for (int h = 0; !s->planar && s->type == FLOAT32 && h < 2; h++)
            store_float_pixels(values[0][h], values[1][h], values[2][h], (float *)out + 24 * h);
    }
}

/* Returns byte `place` of each group of four, as eight integers. */
SK_INLINE __m256i every_fourth(__m256i bytes, int place) {
    if (place == 3) return _mm256_srli_epi32(bytes, 24);
    if (place == 0) return _mm256_and_si256(bytes, _mm256_set1_epi32(0xFF));
    const int first = -256 + place; /* A negative index gives a zero. */
    return _mm256_shuffle_epi8(
        bytes, in_both_lanes(_mm_setr_epi32(first, first + 4, first + 8, first + 12)));
}

SK_INLINE __m256 centred(__m256i bytes, int place) {
    return _mm256_sub_ps(_mm256_cvtepi32_ps(every_fourth(bytes, place)), _mm256_set1_ps(128));
}

/* Does the 32 pixels from `x` on, as bytes. Vector p holds pixels p, p + 4, p + 8 and so on, so
 * that no value has to cross a lane. Packing with saturation does the clamping. */
SK_INLINE void byte_block(const strip *s, int64_t x, const coefficients *k) {
    __m256i pairs[2];
    if (s->full_chroma) {
        const __m128i *uv = (const __m128i *)(s->uv + 2 * x);
        const __m256 a = _mm256_castsi256_ps(_mm256_loadu2_m128i(uv + 2, uv));
        const __m256 b = _mm256_castsi256_ps(_mm256_loadu2_m128i(uv + 3, uv + 1));
        pairs[0] = _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0x88));
        pairs[1] = _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0xDD));
    } else {
        pairs[0] = pairs[1] = _mm256_loadu_si256((const __m256i *)(s->uv + x));
    }
    __m256 chroma[3][4];
#pragma GCC unroll 4
    for (int p = 0; p < 4; p++) {
        const int place = s->full_chroma ? p % 2 * 2 : p / 2 * 2;
        const __m256 u = centred(pairs[p / 2], place), v = centred(pairs[p / 2], place + 1);
        for (int c = 0; c < 3; c++) chroma[c][p] = chroma_term(u, v, k, c);
    }
    /* Packing leaves pixel 4i + p at 4p + i. These take it to its place in a plane, or to the place
     * that it has in its own one of three interleaved vectors. */
    const __m128i in_plane = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const __m128i in_pixels[3] = {
        _mm_setr_epi8(0, 14, 9, 4, 3, 13, 8, 7, 2, 12, 11, 6, 1, 15, 10, 5),
        _mm_setr_epi8(5, 0, 14, 9, 4, 3, 13, 8, 7, 2, 12, 11, 6, 1, 15, 10),
        _mm_setr_epi8(10, 5, 0, 14, 9, 4, 3, 13, 8, 7, 2, 12, 11, 6, 1, 15)};
    const __m256i second =
        in_both_lanes(_mm_setr_epi8(0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0, -1, 0, 0));
    const __m256i third = _mm256_slli_si256(second, 1);
    const int count = s->full_chroma ? 1 : 2;
#pragma GCC unroll 2
    for (int n = 0; n < count; n++) {
        const __m256i y = _mm256_loadu_si256((const __m256i *)(s->y[n] + x));
        __m256 luma[4];
        __m256i bytes[3];
#pragma GCC unroll 4
        for (int p = 0; p < 4; p++) luma[p] = luma_term(every_fourth(y, p), k);
#pragma GCC unroll 3
        for (int c = 0; c < 3; c++) {
            __m256i w[4];
            for (int p = 0; p < 4; p++)
                w[p] = _mm256_cvtps_epi32(_mm256_add_ps(luma[p], chroma[c][p]));
            bytes[c] = _mm256_shuffle_epi8(
                _mm256_packus_epi16(_mm256_packs_epi32(w[0], w[1]), _mm256_packs_epi32(w[2], w[3])),
                in_both_lanes(s->planar ? in_plane : in_pixels[c]));
            if (s->planar)
                _mm256_storeu_si256((__m256i *)(s->out[n] + c * s->plane_stride + x), bytes[c]);
        }
        if (s->planar) continue;
        __m256i v[3];
        for (int i = 0; i < 3; i++)
            v[i] = _mm256_blendv_epi8(_mm256_blendv_epi8(bytes[i], bytes[(i + 1) % 3], second),
                                      bytes[(i + 2) % 3], third);
        store_by_lane(v[0], v[1], v[2], s->out[n] + 3 * x);
    }
}

SK_INLINE void whole_picture(const job *j, char *target, int type, int planar, int full_chroma) {
    const int64_t width = j->width, height = j->height, pitch = row_bytes(j);
    const int64_t step = full_chroma ? 1 : 2, block = type == INTEGER8 ? 32 : 16;
    coefficients k;
    spread(j, &k);
    strip s = {{0}, 0, {0}, j->plane_stride, 3, type, planar, full_chroma};
    for (int64_t top = 0; top < height; top += step) {
        s.uv = SK_POINTER(const uint8_t, j->uv) + top / step * j->uv_stride;
        for (int64_t n = 0; n < step; n++) {
            const int64_t row = top + n < height ? top + n : top; /* An odd row is done twice. */
            s.y[n] = SK_POINTER(const uint8_t, j->y) + row * j->y_stride;
            s.out[n] = target + row * pitch;
        }
        for (int64_t x = 0; x < width; x += block) {
            if (x > width - block) x = width - block; /* The last block overlaps. */
            if (type == INTEGER8)
                byte_block(&s, x, &k);
            else
                float_block(&s, x, &k);
        }
    }
}

SK_INLINE void whole_picture_as(const job *j, char *target, int type) {
    if (j->planar && j->full_chroma)
        whole_picture(j, target, type, 1, 1);
    else if (j->planar)
        whole_picture(j, target, type, 1, 0);
    else if (j->full_chroma)
        whole_picture(j, target, type, 0, 1);
    else
        whole_picture(j, target, type, 0, 0);
}

/* Three channels that are not quantised go from the planes to the target in registers alone. */
SK_AVX2 static int in_one_step_avx2(const job *j, char *target) {
    if (is_general(j) || j->channels != 3 || (!j->planar && j->lanes != 3)) return 0;
    if (j->width < 32 || (j->width % 2 && !j->full_chroma)) return 0;
    for (int64_t channel = 0; channel < 3; channel++) {
        const colour c = colour_of(j, channel);
        if (c.step != 0 || (j->type == INTEGER8 && (c.scale != 1 || c.bias != 0))) return 0;
    }
    switch (j->type) {
    case FLOAT32: whole_picture_as(j, target, FLOAT32); return 1;
    case FLOAT16: whole_picture_as(j, target, FLOAT16); return 1;
    case INTEGER8: whole_picture_as(j, target, INTEGER8); return 1;
    default: return 0;
    }
}

/* Returns how many pixels of the rows it did. */
SK_INLINE int64_t convert_blocks(const job *j, const rows *r, int channels, int full_chroma) {
    const strip s = {.y = {r->y[0], r->y[1]},
                     .uv = r->uv,
                     .out = {(char *)r->out[0], (char *)r->out[1]},
                     .plane_stride = 4 * r->channel_pitch,
                     .channels = channels,
                     .type = FLOAT32,
                     .planar = 1,
                     .full_chroma = full_chroma};
    coefficients k;
    spread(j, &k);
    int64_t x = 0;
    for (; x + 16 <= j->width; x += 16) float_block(&s, x, &k);
    return x;
}

SK_AVX2 static void convert_avx2(const job *j, const rows *r) {
    int64_t done = 0;
    if (j->channels == 3 && (j->full_chroma || r->count == 2))
        done = j->full_chroma ? convert_blocks(j, r, 3, 1) : convert_blocks(j, r, 3, 0);
    else if (j->channels == 1 && (j->full_chroma || r->count == 2))
        done = j->full_chroma ? convert_blocks(j, r, 1, 1) : convert_blocks(j, r, 1, 0);
    _mm256_zeroupper();
    convert_from(done, j, r);
}

/* Loads eight samples of `size` bytes as floats. */
SK_INLINE __m256 load_samples(const uint8_t *row, int64_t x, int64_t size) {
    const __m128i *at = (const __m128i *)(row + x * size);
    return _mm256_cvtepi32_ps(size == 1 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64(at))
                                        : _mm256_cvtepu16_epi32(_mm_loadu_si128(at)));
}

/* Returns how many pixels of the rows it did. */
SK_INLINE int64_t convert_general_blocks(const job *j, const rows *r, int channels, int64_t size) {
    const __m256 centre = _mm256_set1_ps(SK_POINTER(const float, j->colours)[COLUMNS]);
    const int64_t whole = j->width / 8 * 8, pitch = r->channel_pitch, full_chroma = j->full_chroma;
    coefficients k;
    __m256 gains[3];
    for (int c = 0; c < channels; c++) {
        const colour own = colour_of(j, c);
        k.black = _mm256_set1_ps(own.black), gains[c] = _mm256_set1_ps(own.y);
        k.u[c] = _mm256_set1_ps(own.u), k.v[c] = _mm256_set1_ps(own.v);
        k.scale[c] = _mm256_set1_ps(own.scale), k.bias[c] = _mm256_set1_ps(own.bias);
    }
    for (int64_t n = 0; n < r->count; n++) {
        const uint8_t *y = r->y[n], *uv = r->uv;
        float *out = r->out[n];
        for (int64_t x = 0; x < whole; x += 8) {
            __m256 u, v;
            if (full_chroma) {
                const __m256 a = load_samples(uv, 2 * x, size), b = load_samples(uv, 2 * x + 8, size);
                const __m256 low = _mm256_permute2f128_ps(a, b, 0x20);
                const __m256 high = _mm256_permute2f128_ps(a, b, 0x31);
                u = _mm256_shuffle_ps(low, high, 0x88), v = _mm256_shuffle_ps(low, high, 0xDD);
            } else {
                const __m256 pairs = load_samples(uv, x, size);
                u = _mm256_moveldup_ps(pairs), v = _mm256_movehdup_ps(pairs);
            }
            u = _mm256_sub_ps(u, centre), v = _mm256_sub_ps(v, centre);
            const __m256 luma = _mm256_sub_ps(load_samples(y, x, size), k.black);
            for (int c = 0; c < channels; c++)
                _mm256_storeu_ps(out + c * pitch + x, normalised(_mm256_mul_ps(luma, gains[c]),
                                                                 chroma_term(u, v, &k, c), &k, c));
        }
    }
    return whole;
}

SK_AVX2 static void convert_general_avx2(const job *j, const rows *r) {
    const int is_deep = j->sample_size == 2;
    int64_t done = 0;
    if (j->channels == 3)
        done = is_deep ? convert_general_blocks(j, r, 3, 2) : convert_general_blocks(j, r, 3, 1);
    else if (j->channels == 1)
        done = is_deep ? convert_general_blocks(j, r, 1, 2) : convert_general_blocks(j, r, 1, 1);
    convert_general_from(done, j, r);
}

SK_AVX2 static void interleave_avx2(const float *planes, int64_t channels, int64_t lanes,
                                    int64_t width, float *out) {
    int64_t x = 0;
    for (; channels == 3 && lanes == 3 && x + 8 <= width; x += 8)
        store_float_pixels(_mm256_loadu_ps(planes + x), _mm256_loadu_ps(planes + width + x),
                           _mm256_loadu_ps(planes + 2 * width + x), out + 3 * x);
    for (; channels == 3 && lanes > 3 && x + 4 <= width; x += 4) { /* a pixel and a zero */
        __m128 a = _mm_loadu_ps(planes + x), b = _mm_loadu_ps(planes + width + x);
        __m128 c = _mm_loadu_ps(planes + 2 * width + x), d = _mm_setzero_ps();
        _MM_TRANSPOSE4_PS(a, b, c, d);
        _mm_storeu_ps(out + x * lanes, a);
        _mm_storeu_ps(out + (x + 1) * lanes, b);
        _mm_storeu_ps(out + (x + 2) * lanes, c);
        _mm_storeu_ps(out + (x + 3) * lanes, d);
    }
    interleave_from(x, planes, channels, lanes, width, out);
}

SK_AVX2 static void quantise_avx2(const colour *given, int64_t width, float *values) {
    const colour c = *given;
    int64_t x = 0;
    for (; x + 8 <= width; x += 8) {
        __m256 steps = _mm256_div_ps(_mm256_loadu_ps(values + x), _mm256_set1_ps(c.step));
        steps = _mm256_min_ps(_mm256_max_ps(steps, _mm256_set1_ps(c.low)), _mm256_set1_ps(c.high));
        steps = _mm256_round_ps(steps, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
        _mm256_storeu_ps(values + x, _mm256_add_ps(steps, _mm256_set1_ps(c.zero)));
    }
    _mm256_zeroupper();
    quantise_portable(&c, width - x, values + x);
}

SK_AVX2 static void narrow_avx2(const float *values, int64_t count, int64_t type, void *out) {
    const int64_t size = type == INTEGER8 ? 1 : 2;
    const __m256i low_bits = _mm256_set1_epi32(size == 1 ? 0xFF : 0xFFFF);
    int64_t i = 0;
    for (; size == 1 && i + 32 <= count; i += 32) {
        __m256i v[4];
        for (int k = 0; k < 4; k++)
            v[k] =
                _mm256_and_si256(_mm256_cvtps_epi32(_mm256_loadu_ps(values + i + 8 * k)), low_bits);
        const __m256i bytes =
            _mm256_packus_epi16(_mm256_packus_epi32(v[0], v[1]), _mm256_packus_epi32(v[2], v[3]));
        _mm256_storeu_si256(
            (__m256i *)((char *)out + i),
            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    for (; i + 8 <= count; i += 8) {
        const __m256 wide = _mm256_loadu_ps(values + i);
        __m128i *target = (__m128i *)((char *)out + i * size);
        if (type == FLOAT16) {
            _mm_storeu_si128(target, as_halves(wide));
            continue;
        }
        const __m256i whole = _mm256_and_si256(_mm256_cvtps_epi32(wide), low_bits);
        const __m128i words =
            _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
        if (size == 2)
            _mm_storeu_si128(target, words);
        else
            _mm_storel_epi64(target, _mm_packus_epi16(words, words));
    }
    _mm256_zeroupper(); /* gcc leaves this out before a tail call, and the plain code then crawls */
    narrow_portable(values + i, count - i, type, (char *)out + i * size);
}

SK_EXPORT int sk_format_avx2(const job *jobs, int64_t count) {
    const format_steps steps = {convert_avx2,    convert_general_avx2, quantise_avx2,
                                interleave_avx2, narrow_avx2,          in_one_step_avx2};
    return format_all(jobs, count, &steps);
}

#endif

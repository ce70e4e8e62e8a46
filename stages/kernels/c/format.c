/* NV12 to normalised tensors. Each row is converted to float planes, and then, as far as the output
 * asks for it, quantised, interleaved and narrowed. Unless chroma is full, each 2x2 block shares it. */
#include "kernels.h"

enum { FLOAT32, FLOAT16, INTEGER8, INTEGER16 }; /* integers are signed or not, as their values are */
enum { CACHE_BYTES = 16 << 20 };

typedef struct {
    int64_t y, y_stride, uv, uv_stride, colours, target;
    int64_t width, height, channels, lanes, planar, type, full_chroma;
} job;

/* clamp((Y - black) * y + ((U - 128) * u + (V - 128) * v), 0, 255) * scale + bias,
 * and unless step is 0, round(clamp(that / step, low, high)) + zero */
typedef struct {
    float black, y, u, v, scale, bias, step, zero, low, high;
} colour;

/* With `bypass`, the output is too large to stay in the cache, and need not go through it. */
typedef void convert_fn(const uint8_t *y, const uint8_t *uv, const colour *c, int64_t width,
                        int full_chroma, int bypass, float *out);
/* Writes the channels of each pixel, and may write zeros to its padding. */
typedef void interleave_fn(const float *planes, int64_t channels, int64_t lanes, int64_t width,
                           float *out);
typedef void narrow_fn(const float *values, int64_t count, int64_t type, void *out);
typedef void quantise_fn(const colour *c, int64_t width, float *values);

/* Rounds half to even: from 2^23 on, floats are whole numbers. */
static inline float round_even(float value) { return (value + 12582912.0f) - 12582912.0f; }

static void quantise_portable(const colour *given, int64_t width, float *values) {
    const colour c = *given;
    for (int64_t x = 0; x < width; x++) {
        float steps = values[x] / c.step;
        steps = steps > c.low ? steps : c.low;
        steps = steps < c.high ? steps : c.high;
        values[x] = round_even(steps) + c.zero;
    }
}

static inline float convert_pixel(float y, float u, float v, const colour *c) {
    float value = (y - c->black) * c->y + ((u - 128) * c->u + (v - 128) * c->v);
    value = value > 0 ? value : 0;
    value = value < 255 ? value : 255;
    return value * c->scale + c->bias;
}

static inline void convert_from(int64_t left, const uint8_t *y, const uint8_t *uv, colour c,
                                int64_t width, int full_chroma, float *out) {
    if (full_chroma)
        for (int64_t x = left; x < width; x++) out[x] = convert_pixel(y[x], uv[2 * x], uv[2 * x + 1], &c);
    else
        for (int64_t x = left; x < width; x++) out[x] = convert_pixel(y[x], uv[x & ~1], uv[x | 1], &c);
}

static void convert_portable(const uint8_t *y, const uint8_t *uv, const colour *c, int64_t width,
                             int full_chroma, int bypass, float *out) {
    (void)bypass;
    convert_from(0, y, uv, *c, width, full_chroma, out);
}

static inline void interleave_from(int64_t left, const float *planes, int64_t channels,
                                   int64_t lanes, int64_t width, float *out) {
    for (int64_t x = left; x < width; x++)
        for (int64_t c = 0; c < channels; c++) out[x * lanes + c] = planes[c * width + x];
}

static void interleave_portable(const float *planes, int64_t channels, int64_t lanes, int64_t width,
                                float *out) {
    interleave_from(0, planes, channels, lanes, width, out);
}

/* Rounds to nearest, ties to even, as numpy and F16C do. */
static uint16_t to_half(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    const uint32_t sign = (bits >> 16) & 0x8000, size = bits & 0x7FFFFFFF;
    if (size > 0x7F800000) return (uint16_t)(sign | 0x7E00);
    if (size >= 0x477FF000) return (uint16_t)(sign | 0x7C00); /* 65520 and up */
    if (size < 0x33000000) return (uint16_t)sign;             /* under half of the least step */
    const int exponent = (int)(size >> 23), subnormal = exponent < 113;
    const uint32_t wide = subnormal ? (size & 0x7FFFFF) | 0x800000 : size - (112u << 23);
    const int shift = subnormal ? 126 - exponent : 13;
    return (uint16_t)(sign | ((wide + (1u << (shift - 1)) - 1 + ((wide >> shift) & 1)) >> shift));
}

static void narrow_portable(const float *values, int64_t count, int64_t type, void *out) {
    if (type == FLOAT16)
        for (int64_t i = 0; i < count; i++) ((uint16_t *)out)[i] = to_half(values[i]);
    else if (type == INTEGER16)
        for (int64_t i = 0; i < count; i++) ((uint16_t *)out)[i] = (uint16_t)(int32_t)values[i];
    else
        for (int64_t i = 0; i < count; i++)
            ((uint8_t *)out)[i] = (uint8_t)(int32_t)round_even(values[i]);
}

static int format_one(const job *j, int64_t frames, convert_fn *convert, quantise_fn *quantise,
                      interleave_fn *interleave, narrow_fn *narrow) {
    const int64_t width = j->width, size = j->type == FLOAT32 ? 4 : j->type == INTEGER8 ? 1 : 2;
    const int planar = j->planar || j->lanes == 1;
    float *planes = calloc((size_t)(width * (j->channels + j->lanes)), sizeof *planes);
    if (!planes) return -1;
    float *pixels = planes + width * j->channels; /* its padding stays zero */
    const colour *colours = SK_POINTER(const colour, j->colours);
    char *target = SK_POINTER(char, j->target);
    const int64_t plane_bytes = j->height * width * size;
    const int is_large = frames * j->lanes * plane_bytes > CACHE_BYTES;

    for (int64_t row = 0; row < j->height; row++) {
        const uint8_t *y = SK_POINTER(const uint8_t, j->y) + row * j->y_stride;
        const int64_t uv_row = j->full_chroma ? row : row / 2;
        const uint8_t *uv = SK_POINTER(const uint8_t, j->uv) + uv_row * j->uv_stride;
        for (int64_t c = 0; c < j->channels; c++) {
            void *out = target + c * plane_bytes + row * width * size;
            const int direct = planar && j->type == FLOAT32;
            float *values = direct ? out : planes + c * width;
            const int bypass = is_large && direct && colours[c].step == 0;
            convert(y, uv, colours + c, width, (int)j->full_chroma, bypass, values);
            if (colours[c].step != 0) quantise(colours + c, width, values);
            if (planar && !direct) narrow(values, width, j->type, out);
        }
        if (planar) continue;
        void *out = target + row * width * j->lanes * size;
        const int direct = j->type == FLOAT32 && j->lanes == j->channels;
        interleave(planes, j->channels, j->lanes, width, direct ? out : pixels);
        if (j->type != FLOAT32)
            narrow(pixels, width * j->lanes, j->type, out);
        else if (!direct)
            memcpy(out, pixels, (size_t)(width * j->lanes * size));
    }
    if (planar)
        memset(target + j->channels * plane_bytes, 0,
               (size_t)((j->lanes - j->channels) * plane_bytes));
    free(planes);
    return 0;
}

SK_EXPORT int sk_format_portable(const job *jobs, int64_t count) {
    for (int64_t n = 0; n < count; n++)
        if (format_one(jobs + n, count, convert_portable, quantise_portable, interleave_portable,
                       narrow_portable))
            return -1;
    return 0;
}

#ifdef SK_AVX2

SK_AVX2 static inline __m256 finish(__m128i luma, __m256 chroma, const colour *c) {
    __m256 value = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(luma));
    value = _mm256_mul_ps(_mm256_sub_ps(value, _mm256_set1_ps(c->black)), _mm256_set1_ps(c->y));
    value = _mm256_max_ps(_mm256_add_ps(value, chroma), _mm256_setzero_ps());
    value = _mm256_min_ps(value, _mm256_set1_ps(255));
    return _mm256_add_ps(_mm256_mul_ps(value, _mm256_set1_ps(c->scale)), _mm256_set1_ps(c->bias));
}

SK_AVX2 static inline __m256 chroma_terms(const uint8_t *uv, __m256 gains) {
    const __m256i pairs = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)uv));
    return _mm256_mul_ps(_mm256_cvtepi32_ps(_mm256_sub_epi32(pairs, _mm256_set1_epi32(128))), gains);
}

SK_AVX2 static void convert_avx2(const uint8_t *y, const uint8_t *uv, const colour *given,
                                 int64_t width, int full_chroma, int bypass, float *out) {
    const colour c = *given;
    const __m256 gains = _mm256_setr_ps(c.u, c.v, c.u, c.v, c.u, c.v, c.u, c.v);
    const int streams = bypass && (uintptr_t)out % 32 == 0;
    int64_t x = 0;
    for (; x + 8 <= width; x += 8) {
        __m256 chroma;
        if (full_chroma) {
            chroma = _mm256_hadd_ps(chroma_terms(uv + 2 * x, gains), chroma_terms(uv + 2 * x + 8, gains));
            chroma = _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(chroma), 0xD8));
        } else {
            /* Adding each term to its neighbour gives both pixels of a pair the same sum. */
            const __m256 terms = chroma_terms(uv + x, gains);
            chroma = _mm256_add_ps(terms, _mm256_permute_ps(terms, 0xB1));
        }
        const __m256 value = finish(_mm_loadl_epi64((const __m128i *)(y + x)), chroma, &c);
        if (streams)
            _mm256_stream_ps(out + x, value);
        else
            _mm256_storeu_ps(out + x, value);
    }
    convert_from(x, y, uv, c, width, full_chroma, out);
}

SK_AVX2 static void interleave_avx2(const float *planes, int64_t channels, int64_t lanes,
                                    int64_t width, float *out) {
    int64_t x = 0;
    /* A pixel is stored as four floats. With three lanes the fourth lands on the next pixel,
     * which is stored later, so the row's last pixel is left to the plain loop. */
    for (; channels == 3 && x + 4 < width; x += 4) {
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
    quantise_portable(&c, width - x, values + x);
}

SK_AVX2 static void narrow_avx2(const float *values, int64_t count, int64_t type, void *out) {
    const int64_t size = type == INTEGER8 ? 1 : 2;
    const __m256i low_bits = _mm256_set1_epi32(size == 1 ? 0xFF : 0xFFFF);
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
        const __m256 wide = _mm256_loadu_ps(values + i);
        __m128i *target = (__m128i *)((char *)out + i * size);
        if (type == FLOAT16) {
            _mm_storeu_si128(target, _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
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
    narrow_portable(values + i, count - i, type, (char *)out + i * size);
}

SK_EXPORT int sk_format_avx2(const job *jobs, int64_t count) {
    for (int64_t n = 0; n < count; n++)
        if (format_one(jobs + n, count, convert_avx2, quantise_avx2, interleave_avx2, narrow_avx2))
            return -1;
    _mm_sfence(); /* for the stores that bypassed the cache */
    return 0;
}

#endif

#ifdef SK_NEON

static inline float32x4_t as_floats(uint16x4_t values, float origin) {
    return vsubq_f32(vcvtq_f32_u32(vmovl_u16(values)), vdupq_n_f32(origin));
}

static inline float32x4_t convert_four(uint16x4_t y, uint16x4_t u, uint16x4_t v, const colour *c) {
    const float32x4_t chroma =
        vaddq_f32(vmulq_n_f32(as_floats(u, 128), c->u), vmulq_n_f32(as_floats(v, 128), c->v));
    float32x4_t value = vaddq_f32(vmulq_n_f32(as_floats(y, c->black), c->y), chroma);
    value = vminq_f32(vmaxq_f32(value, vdupq_n_f32(0)), vdupq_n_f32(255));
    return vaddq_f32(vmulq_n_f32(value, c->scale), vdupq_n_f32(c->bias));
}

static void convert_neon(const uint8_t *y, const uint8_t *uv, const colour *given, int64_t width,
                         int full_chroma, int bypass, float *out) {
    (void)bypass;
    const colour c = *given;
    int64_t x = 0;
    for (; x + 8 <= width; x += 8) {
        const uint8x8x2_t pairs =
            full_chroma ? vld2_u8(uv + 2 * x) : vtrn_u8(vld1_u8(uv + x), vld1_u8(uv + x));
        const uint16x8_t luma = vmovl_u8(vld1_u8(y + x));
        const uint16x8_t u = vmovl_u8(pairs.val[0]), v = vmovl_u8(pairs.val[1]);
        vst1q_f32(out + x, convert_four(vget_low_u16(luma), vget_low_u16(u), vget_low_u16(v), &c));
        vst1q_f32(out + x + 4, convert_four(vget_high_u16(luma), vget_high_u16(u), vget_high_u16(v), &c));
    }
    convert_from(x, y, uv, c, width, full_chroma, out);
}

static void interleave_neon(const float *planes, int64_t channels, int64_t lanes, int64_t width,
                            float *out) {
    int64_t x = 0;
    for (; channels == 3 && lanes == 3 && x + 4 <= width; x += 4) {
        const float32x4x3_t pixels = {{vld1q_f32(planes + x), vld1q_f32(planes + width + x),
                                       vld1q_f32(planes + 2 * width + x)}};
        vst3q_f32(out + 3 * x, pixels);
    }
    interleave_from(x, planes, channels, lanes, width, out);
}

static void quantise_neon(const colour *given, int64_t width, float *values) {
    const colour c = *given;
    int64_t x = 0;
    for (; x + 4 <= width; x += 4) {
        float32x4_t steps = vdivq_f32(vld1q_f32(values + x), vdupq_n_f32(c.step));
        steps = vminq_f32(vmaxq_f32(steps, vdupq_n_f32(c.low)), vdupq_n_f32(c.high));
        vst1q_f32(values + x, vaddq_f32(vrndnq_f32(steps), vdupq_n_f32(c.zero)));
    }
    quantise_portable(&c, width - x, values + x);
}

static inline uint16x4_t narrow_four(const float *values, int64_t type) {
    const float32x4_t wide = vld1q_f32(values);
    return type == FLOAT16 ? vreinterpret_u16_f16(vcvt_f16_f32(wide))
                           : vmovn_u32(vreinterpretq_u32_s32(vcvtnq_s32_f32(wide)));
}

static void narrow_neon(const float *values, int64_t count, int64_t type, void *out) {
    const int64_t size = type == INTEGER8 ? 1 : 2;
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
        const uint16x8_t words =
            vcombine_u16(narrow_four(values + i, type), narrow_four(values + i + 4, type));
        if (size == 2)
            vst1q_u16((uint16_t *)out + i, words);
        else
            vst1_u8((uint8_t *)out + i, vmovn_u16(words));
    }
    narrow_portable(values + i, count - i, type, (char *)out + i * size);
}

SK_EXPORT int sk_format_neon(const job *jobs, int64_t count) {
    for (int64_t n = 0; n < count; n++)
        if (format_one(jobs + n, count, convert_neon, quantise_neon, interleave_neon, narrow_neon))
            return -1;
    return 0;
}

#endif

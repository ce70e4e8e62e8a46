/* NV12 to normalised tensors. Each row is converted to float planes, and then, as far as the output
 * asks for it, quantised, interleaved and narrowed. Unless chroma is full, each 2x2 block shares
 * it. */
#include "kernels.h"

enum {
    FLOAT32,
    FLOAT16,
    INTEGER8,
    INTEGER16
}; /* integers are signed or not, as their values are */

typedef struct {
    int64_t y, y_stride, uv, uv_stride, colours, target;
    int64_t width, height, channels, lanes, planar, type, full_chroma;
} job;

/* clamp((Y - black) * y + ((U - 128) * u + (V - 128) * v), 0, 255) * scale + bias,
 * and unless step is 0, round(clamp(that / step, low, high)) + zero. The first channel's black and
 * y serve all. */
typedef struct {
    float black, y, u, v, scale, bias, step, zero, low, high;
} colour;

/* One row, or two that share their chroma, and where their channels go as floats. */
typedef struct {
    const uint8_t *y[2], *uv;
    float *out[2];
    int64_t count, channel_pitch;
} rows;

typedef void convert_fn(const job *j, const rows *r);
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

static inline colour colour_of(const job *j, int64_t channel) {
    const colour *colours = SK_POINTER(const colour, j->colours);
    colour c = colours[channel];
    c.black = colours->black, c.y = colours->y;
    return c;
}

static void convert_from(int64_t left, const job *j, const rows *r) {
    const int64_t width = j->width;
    for (int64_t n = 0; left < width && n < r->count * j->channels; n++) {
        const colour c = colour_of(j, n % j->channels);
        const uint8_t *y = r->y[n / j->channels], *uv = r->uv;
        float *out = r->out[n / j->channels] + n % j->channels * r->channel_pitch;
        if (j->full_chroma)
            for (int64_t x = left; x < width; x++)
                out[x] = convert_pixel(y[x], uv[2 * x], uv[2 * x + 1], &c);
        else
            for (int64_t x = left; x < width; x++)
                out[x] = convert_pixel(y[x], uv[x & ~1], uv[x | 1], &c);
    }
}

static void convert_portable(const job *j, const rows *r) { convert_from(0, j, r); }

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

static int format_one(const job *j, convert_fn *convert, quantise_fn *quantise,
                      interleave_fn *interleave, narrow_fn *narrow) {
    const int64_t width = j->width, size = j->type == FLOAT32 ? 4 : j->type == INTEGER8 ? 1 : 2;
    const int64_t plane_bytes = j->height * width * size, step = j->full_chroma ? 1 : 2;
    const colour *colours = SK_POINTER(const colour, j->colours);
    const int planar = j->planar || j->lanes == 1;
    const int direct = planar && j->type == FLOAT32; /* which is never quantised */
    float *planes = calloc((size_t)(width * (2 * j->channels + j->lanes)), sizeof *planes);
    if (!planes) return -1;
    float *pixels = planes + 2 * width * j->channels; /* its padding stays zero */
    char *target = SK_POINTER(char, j->target);
    rows r = {.channel_pitch = direct ? j->height * width : width};

    for (int64_t top = 0; top < j->height; top += step) {
        r.count = top + step > j->height ? 1 : step;
        r.uv = SK_POINTER(const uint8_t, j->uv) + top / step * j->uv_stride;
        for (int64_t n = 0; n < r.count; n++) {
            r.y[n] = SK_POINTER(const uint8_t, j->y) + (top + n) * j->y_stride;
            r.out[n] =
                direct ? (float *)target + (top + n) * width : planes + n * j->channels * width;
        }
        convert(j, &r);
        for (int64_t n = 0; !direct && n < r.count; n++) {
            for (int64_t c = 0; c < j->channels; c++) {
                float *values = r.out[n] + c * width;
                if (colours[c].step != 0) quantise(colours + c, width, values);
                if (planar)
                    narrow(values, width, j->type,
                           target + c * plane_bytes + (top + n) * width * size);
            }
            if (planar) continue;
            void *out = target + (top + n) * width * j->lanes * size;
            const int is_whole = j->type == FLOAT32 && j->lanes == j->channels;
            interleave(r.out[n], j->channels, j->lanes, width, is_whole ? out : pixels);
            if (j->type != FLOAT32)
                narrow(pixels, width * j->lanes, j->type, out);
            else if (!is_whole)
                memcpy(out, pixels, (size_t)(width * j->lanes * size));
        }
    }
    if (planar)
        memset(target + j->channels * plane_bytes, 0,
               (size_t)((j->lanes - j->channels) * plane_bytes));
    free(planes);
    return 0;
}

SK_EXPORT int sk_format_portable(const job *jobs, int64_t count) {
    for (int64_t n = 0; n < count; n++)
        if (format_one(jobs + n, convert_portable, quantise_portable, interleave_portable,
                       narrow_portable))
            return -1;
    return 0;
}

#ifdef SK_AVX2

SK_INLINE __m256 luma_term(const uint8_t *y, const colour *c) {
    const __m256 value =
        _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)y)));
    return _mm256_mul_ps(_mm256_sub_ps(value, _mm256_set1_ps(c->black)), _mm256_set1_ps(c->y));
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

SK_INLINE __m256 chroma_term(__m256 u, __m256 v, const colour *c) {
    return _mm256_add_ps(_mm256_mul_ps(u, _mm256_set1_ps(c->u)),
                         _mm256_mul_ps(v, _mm256_set1_ps(c->v)));
}

SK_INLINE void finish(__m256 luma, __m256 chroma, const colour *c, float *out) {
    __m256 value = _mm256_max_ps(_mm256_add_ps(luma, chroma), _mm256_setzero_ps());
    value = _mm256_min_ps(value, _mm256_set1_ps(255));
    value = _mm256_add_ps(_mm256_mul_ps(value, _mm256_set1_ps(c->scale)), _mm256_set1_ps(c->bias));
    _mm256_storeu_ps(out, value); /* stores that bypass the cache measured slower */
}

/* Sixteen pixels at a time, which fill a cache line of each channel. Returns how many it did. */
SK_INLINE int64_t convert_blocks(const job *j, const rows *given, int full_chroma) {
    const colour *colours = SK_POINTER(const colour, j->colours);
    const rows r = *given;
    const int64_t width = j->width, channels = j->channels;
    const int count = full_chroma ? 1 : 2;
    int64_t x = 0;
    for (; x + 16 <= width; x += 16) {
        __m256 luma[2][2], u[2], v[2];
        for (int n = 0; n < count; n++)
            for (int k = 0; k < 2; k++) luma[n][k] = luma_term(r.y[n] + x + 8 * k, colours);
        load_chroma(r.uv + (full_chroma ? 2 * x : x), !full_chroma, u, v);
        if (full_chroma) load_chroma(r.uv + 2 * x + 16, 0, u + 1, v + 1);
        for (int64_t channel = 0; channel < channels; channel++) {
            const colour c = colours[channel];
            const __m256 first = chroma_term(u[0], v[0], &c);
            const __m256 chroma[2] = {full_chroma ? first : _mm256_unpacklo_ps(first, first),
                                      full_chroma ? chroma_term(u[1], v[1], &c)
                                                  : _mm256_unpackhi_ps(first, first)};
            for (int n = 0; n < count; n++)
                for (int k = 0; k < 2; k++)
                    finish(luma[n][k], chroma[k], &c,
                           r.out[n] + channel * r.channel_pitch + x + 8 * k);
        }
    }
    return x;
}

SK_AVX2 static void convert_avx2(const job *j, const rows *r) {
    const int64_t done = j->full_chroma  ? convert_blocks(j, r, 1)
                         : r->count == 2 ? convert_blocks(j, r, 0)
                                         : 0;
    _mm256_zeroupper();
    convert_from(done, j, r);
}

SK_AVX2 static void interleave_avx2(const float *planes, int64_t channels, int64_t lanes,
                                    int64_t width, float *out) {
    int64_t x = 0;
    for (; channels == 3 && lanes == 3 && x + 8 <= width; x += 8) {
        /* Each value moves to the place that it has in its own one of the three vectors. */
        const __m256 a = _mm256_permutevar8x32_ps(_mm256_loadu_ps(planes + x),
                                                  _mm256_setr_epi32(0, 3, 6, 1, 4, 7, 2, 5));
        const __m256 b = _mm256_permutevar8x32_ps(_mm256_loadu_ps(planes + width + x),
                                                  _mm256_setr_epi32(5, 0, 3, 6, 1, 4, 7, 2));
        const __m256 c = _mm256_permutevar8x32_ps(_mm256_loadu_ps(planes + 2 * width + x),
                                                  _mm256_setr_epi32(2, 5, 0, 3, 6, 1, 4, 7));
        _mm256_storeu_ps(out + 3 * x, _mm256_blend_ps(_mm256_blend_ps(a, b, 0x92), c, 0x24));
        _mm256_storeu_ps(out + 3 * x + 8, _mm256_blend_ps(_mm256_blend_ps(c, a, 0x92), b, 0x24));
        _mm256_storeu_ps(out + 3 * x + 16, _mm256_blend_ps(_mm256_blend_ps(b, c, 0x92), a, 0x24));
    }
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
    _mm256_zeroupper(); /* gcc leaves this out before a tail call, and the plain code then crawls */
    narrow_portable(values + i, count - i, type, (char *)out + i * size);
}

SK_EXPORT int sk_format_avx2(const job *jobs, int64_t count) {
    for (int64_t n = 0; n < count; n++)
        if (format_one(jobs + n, convert_avx2, quantise_avx2, interleave_avx2, narrow_avx2))
            return -1;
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

static void convert_neon(const job *j, const rows *r) {
    const int64_t whole = j->width / 8 * 8;
    const int full_chroma = (int)j->full_chroma;
    for (int64_t n = 0; n < r->count * j->channels; n++) {
        const colour c = colour_of(j, n % j->channels);
        const uint8_t *y = r->y[n / j->channels], *uv = r->uv;
        float *out = r->out[n / j->channels] + n % j->channels * r->channel_pitch;
        for (int64_t x = 0; x < whole; x += 8) {
            const uint8x8x2_t pairs =
                full_chroma ? vld2_u8(uv + 2 * x) : vtrn_u8(vld1_u8(uv + x), vld1_u8(uv + x));
            const uint16x8_t luma = vmovl_u8(vld1_u8(y + x));
            const uint16x8_t u = vmovl_u8(pairs.val[0]), v = vmovl_u8(pairs.val[1]);
            vst1q_f32(out + x,
                      convert_four(vget_low_u16(luma), vget_low_u16(u), vget_low_u16(v), &c));
            vst1q_f32(out + x + 4,
                      convert_four(vget_high_u16(luma), vget_high_u16(u), vget_high_u16(v), &c));
        }
    }
    convert_from(whole, j, r);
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
        if (format_one(jobs + n, convert_neon, quantise_neon, interleave_neon, narrow_neon))
            return -1;
    return 0;
}

#endif

/* NV12 to normalised float32, written straight into a vision transformer's rows of patches.
 *
 * Patches go in square groups of `merge` to a side. The groups are in reading order, and so are the
 * patches within each. A patch's row of the target holds three channels, `channel_pitch` floats
 * apart, and each of those has the patch's pixels in reading order. */
#include "kernels.h"

typedef struct {
    int64_t y, y_stride, uv, uv_stride, colours, target;
    int64_t width, height, side, merge, channel_pitch, full_chroma;
} job;

/* These are the format kernel's coefficients, used in the same order. Nothing is quantised. */
typedef struct {
    float black, y, u, v, scale, bias, unused[4];
} colour;

typedef void patch_fn(const job *j, int64_t left, int64_t top, float *out);

static inline const uint8_t *luma_row(const job *j, int64_t row) {
    return SK_POINTER(const uint8_t, j->y) + row * j->y_stride;
}

static inline const uint8_t *chroma_row(const job *j, int64_t row) {
    return SK_POINTER(const uint8_t, j->uv) + (j->full_chroma ? row : row / 2) * j->uv_stride;
}

static int each_patch(const job *jobs, int64_t count, patch_fn *patch) {
    for (const job *j = jobs; j < jobs + count; j++) {
        const int64_t side = j->side, group = side * j->merge;
        int64_t written = 0;
        for (int64_t top = 0; top < j->height; top += group)
            for (int64_t left = 0; left < j->width; left += group)
                for (int64_t down = 0; down < group; down += side)
                    for (int64_t across = 0; across < group; across += side)
                        patch(j, left + across, top + down,
                              SK_POINTER(float, j->target) + written++ * 3 * j->channel_pitch);
    }
    return 0;
}

static void patch_portable(const job *j, int64_t left, int64_t top, float *out) {
    const colour *colours = SK_POINTER(const colour, j->colours);
    const float black = colours->black, gain = colours->y;
    for (int channel = 0; channel < 3; channel++) {
        const colour c = colours[channel];
        float *next = out + channel * j->channel_pitch;
        for (int64_t row = top; row < top + j->side; row++) {
            const uint8_t *y = luma_row(j, row), *uv = chroma_row(j, row);
            for (int64_t x = left; x < left + j->side; x++) {
                const uint8_t *pair = uv + (j->full_chroma ? 2 * x : x & ~1);
                float value = (y[x] - black) * gain +
                              ((pair[0] - 128.0f) * c.u + (pair[1] - 128.0f) * c.v);
                value = value > 0 ? value : 0;
                value = value < 255 ? value : 255;
                *next++ = value * c.scale + c.bias;
            }
        }
    }
}

SK_EXPORT int sk_patches_portable(const job *jobs, int64_t count) {
    return each_patch(jobs, count, patch_portable);
}

/* The vector forms take eight pixels at a time, and move a row's last eight back to fit. Those must
 * begin at a pair of chroma. */
static inline int has_no_eights(const job *j) {
    return j->side < 8 || (j->side % 2 && !j->full_chroma);
}

#ifdef SK_AVX2

SK_AVX2 static void patch_avx2(const job *given, int64_t left, int64_t top, float *out) {
    const job j = *given;
    if (has_no_eights(&j)) {
        patch_portable(given, left, top, out);
        return;
    }
    const colour *colours = SK_POINTER(const colour, j.colours);
    for (int64_t row = top; row < top + j.side; row++, out += j.side) {
        const uint8_t *y = luma_row(&j, row) + left, *uv = chroma_row(&j, row);
        for (int64_t next = 0; next < j.side; next += 8) {
            const int64_t x = next + 8 <= j.side ? next : j.side - 8;
            __m128i bytes;
            if (j.full_chroma) {
                bytes = _mm_loadu_si128((const __m128i *)(uv + 2 * (left + x)));
            } else {
                bytes = _mm_loadl_epi64((const __m128i *)(uv + left + x));
                bytes = _mm_unpacklo_epi16(bytes, bytes);
            }
            const __m256i pairs = _mm256_cvtepi16_epi32(_mm_xor_si128(bytes, _mm_set1_epi8(-128)));
            const __m256 u =
                _mm256_cvtepi32_ps(_mm256_srai_epi32(_mm256_slli_epi32(pairs, 24), 24));
            const __m256 v = _mm256_cvtepi32_ps(_mm256_srai_epi32(pairs, 8));
            __m256 luma =
                _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(y + x))));
            luma = _mm256_mul_ps(_mm256_sub_ps(luma, _mm256_set1_ps(colours->black)),
                                 _mm256_set1_ps(colours->y));
            for (int channel = 0; channel < 3; channel++) {
                const colour *c = colours + channel;
                __m256 value = _mm256_add_ps(_mm256_mul_ps(u, _mm256_set1_ps(c->u)),
                                             _mm256_mul_ps(v, _mm256_set1_ps(c->v)));
                value = _mm256_max_ps(_mm256_add_ps(luma, value), _mm256_setzero_ps());
                value = _mm256_min_ps(value, _mm256_set1_ps(255));
                value = _mm256_mul_ps(value, _mm256_set1_ps(c->scale));
                _mm256_storeu_ps(out + channel * j.channel_pitch + x,
                                 _mm256_add_ps(value, _mm256_set1_ps(c->bias)));
            }
        }
    }
}

SK_EXPORT int sk_patches_avx2(const job *jobs, int64_t count) {
    return each_patch(jobs, count, patch_avx2);
}

#endif

#ifdef SK_NEON

static inline float32x4x2_t as_floats(uint8x8_t bytes, float origin) {
    const uint16x8_t words = vmovl_u8(bytes);
    const float32x4_t shift = vdupq_n_f32(origin);
    return (float32x4x2_t){{vsubq_f32(vcvtq_f32_u32(vmovl_u16(vget_low_u16(words))), shift),
                            vsubq_f32(vcvtq_f32_u32(vmovl_u16(vget_high_u16(words))), shift)}};
}

static void patch_neon(const job *given, int64_t left, int64_t top, float *out) {
    const job j = *given;
    if (has_no_eights(&j)) {
        patch_portable(given, left, top, out);
        return;
    }
    const colour *colours = SK_POINTER(const colour, j.colours);
    for (int64_t row = top; row < top + j.side; row++, out += j.side) {
        const uint8_t *y = luma_row(&j, row) + left, *uv = chroma_row(&j, row);
        for (int64_t next = 0; next < j.side; next += 8) {
            const int64_t x = next + 8 <= j.side ? next : j.side - 8;
            const uint8x8x2_t pairs = j.full_chroma
                                          ? vld2_u8(uv + 2 * (left + x))
                                          : vtrn_u8(vld1_u8(uv + left + x), vld1_u8(uv + left + x));
            const float32x4x2_t luma = as_floats(vld1_u8(y + x), colours->black);
            const float32x4x2_t u = as_floats(pairs.val[0], 128), v = as_floats(pairs.val[1], 128);
            for (int channel = 0; channel < 3; channel++) {
                const colour *c = colours + channel;
                for (int half = 0; half < 2; half++) {
                    float32x4_t value =
                        vaddq_f32(vmulq_n_f32(u.val[half], c->u), vmulq_n_f32(v.val[half], c->v));
                    value = vaddq_f32(vmulq_n_f32(luma.val[half], colours->y), value);
                    value = vminq_f32(vmaxq_f32(value, vdupq_n_f32(0)), vdupq_n_f32(255));
                    vst1q_f32(out + channel * j.channel_pitch + x + 4 * half,
                              vaddq_f32(vmulq_n_f32(value, c->scale), vdupq_n_f32(c->bias)));
                }
            }
        }
    }
}

SK_EXPORT int sk_patches_neon(const job *jobs, int64_t count) {
    return each_patch(jobs, count, patch_neon);
}

#endif

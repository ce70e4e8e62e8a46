/* The format kernel with NEON. */
#include "format.h"

#ifdef SK_NEON

static inline float32x4_t as_floats(uint16x4_t values, float origin) {
    return vsubq_f32(vcvtq_f32_u32(vmovl_u16(values)), vdupq_n_f32(origin));
}

static inline float32x4_t convert_four(uint16x4_t y, uint16x4_t u, uint16x4_t v, float centre,
                                       const colour *c) {
    const float32x4_t chroma =
        vaddq_f32(vmulq_n_f32(as_floats(u, centre), c->u), vmulq_n_f32(as_floats(v, centre), c->v));
    float32x4_t value = vaddq_f32(vmulq_n_f32(as_floats(y, c->black), c->y), chroma);
    value = vminq_f32(vmaxq_f32(value, vdupq_n_f32(0)), vdupq_n_f32(255));
    return vaddq_f32(vmulq_n_f32(value, c->scale), vdupq_n_f32(c->bias));
}

/* Returns how many pixels of the rows it did. */
SK_GENERIC int64_t convert_blocks(const job *j, const rows *r, float centre, int64_t size) {
    const int64_t whole = j->width / 8 * 8;
    const int full_chroma = (int)j->full_chroma;
    for (int64_t n = 0; n < r->count * j->channels; n++) {
        const colour c = colour_of(j, n % j->channels);
        const uint8_t *y = r->y[n / j->channels], *uv = r->uv;
        float *out = r->out[n / j->channels] + n % j->channels * r->channel_pitch;
        for (int64_t x = 0; x < whole; x += 8) {
            uint16x8_t luma, u, v;
            if (size == 1) {
                const uint8x8x2_t pairs =
                    full_chroma ? vld2_u8(uv + 2 * x) : vtrn_u8(vld1_u8(uv + x), vld1_u8(uv + x));
                luma = vmovl_u8(vld1_u8(y + x));
                u = vmovl_u8(pairs.val[0]), v = vmovl_u8(pairs.val[1]);
            } else {
                const uint16_t *words = (const uint16_t *)uv;
                const uint16x8x2_t pairs =
                    full_chroma ? vld2q_u16(words + 2 * x)
                                : vtrnq_u16(vld1q_u16(words + x), vld1q_u16(words + x));
                luma = vld1q_u16((const uint16_t *)y + x);
                u = pairs.val[0], v = pairs.val[1];
            }
            vst1q_f32(out + x, convert_four(vget_low_u16(luma), vget_low_u16(u), vget_low_u16(v),
                                            centre, &c));
            vst1q_f32(out + x + 4, convert_four(vget_high_u16(luma), vget_high_u16(u),
                                                vget_high_u16(v), centre, &c));
        }
    }
    return whole;
}

static void convert_neon(const job *j, const rows *r) {
    convert_from(convert_blocks(j, r, 128, 1), j, r);
}

static void convert_general_neon(const job *j, const rows *r) {
    const float centre = SK_POINTER(const float, j->colours)[COLUMNS];
    const int64_t done =
        j->sample_size == 1 ? convert_blocks(j, r, centre, 1) : convert_blocks(j, r, centre, 2);
    convert_general_from(done, j, r);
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
    const format_steps steps = {convert_neon,    convert_general_neon, quantise_neon,
                                interleave_neon, narrow_neon,          NULL};
    return format_all(jobs, count, &steps);
}

#endif

/* The format kernel in plain C, and the loop over a frame for every instruction set. */
#include "format.h"

void quantise_portable(const colour *given, int64_t width, float *values) {
    const colour c = *given;
    for (int64_t x = 0; x < width; x++) {
        float steps = values[x] / c.step;
        steps = steps > c.low ? steps : c.low;
        steps = steps < c.high ? steps : c.high;
        values[x] = round_even(steps) + c.zero;
    }
}

void convert_from(int64_t left, const job *j, const rows *r) {
    const int64_t width = j->width;
    for (int64_t n = 0; left < width && n < r->count * j->channels; n++) {
        const colour c = colour_of(j, n % j->channels);
        const uint8_t *y = r->y[n / j->channels], *uv = r->uv;
        float *out = r->out[n / j->channels] + n % j->channels * r->channel_pitch;
        if (j->full_chroma)
            for (int64_t x = left; x < width; x++)
                out[x] = convert_pixel(y[x], uv[2 * x], uv[2 * x + 1], 128, &c);
        else
            for (int64_t x = left; x < width; x++)
                out[x] = convert_pixel(y[x], uv[x & ~1], uv[x | 1], 128, &c);
    }
}

static void convert_portable(const job *j, const rows *r) { convert_from(0, j, r); }

static void convert_general_portable(const job *j, const rows *r) { convert_general_from(0, j, r); }

/* Converts one row as if it were black, and reads no plane. */
static void convert_black(const job *j, const rows *r) {
    for (int64_t channel = 0; channel < j->channels; channel++) {
        const colour c = colour_of(j, channel);
        float *out = r->out[0] + channel * r->channel_pitch;
        for (int64_t x = 0, width = j->width; x < width; x++) out[x] = 0 * c.scale + c.bias;
    }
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

void narrow_portable(const float *values, int64_t count, int64_t type, void *out) {
    if (type == FLOAT16)
        for (int64_t i = 0; i < count; i++) ((uint16_t *)out)[i] = to_half(values[i]);
    else if (type == INTEGER16)
        for (int64_t i = 0; i < count; i++)
            ((uint16_t *)out)[i] = (uint16_t)(int32_t)round_even(values[i]);
    else
        for (int64_t i = 0; i < count; i++)
            ((uint8_t *)out)[i] = (uint8_t)(int32_t)round_even(values[i]);
}

/* Writes the picture's rows from `target` on. Returns -1 if it has no memory. */
static int format_picture(const job *j, const format_steps *steps, char *target) {
    if (steps->in_one_step && steps->in_one_step(j, target)) return 0;
    const int64_t width = j->width, step = j->full_chroma ? 1 : 2, pitch = row_bytes(j);
    const int planar = is_planar(j);
    const int direct = planar && j->type == FLOAT32; /* which is never quantised */
    float *planes = calloc((size_t)(width * (2 * j->channels + j->lanes)), sizeof *planes);
    if (!planes) return -1;
    float *pixels = planes + 2 * width * j->channels; /* its padding stays zero */
    rows r = {.channel_pitch = direct ? j->plane_stride / 4 : width};

    for (int64_t top = 0; top < j->height; top += step) {
        r.count = top + step > j->height ? 1 : step;
        r.uv = SK_POINTER(const uint8_t, j->uv) + top / step * j->uv_stride;
        for (int64_t n = 0; n < r.count; n++) {
            r.y[n] = SK_POINTER(const uint8_t, j->y) + (top + n) * j->y_stride;
            r.out[n] =
                direct ? (float *)target + (top + n) * width : planes + n * j->channels * width;
        }
        (is_general(j) ? steps->convert_general : steps->convert)(j, &r);
        for (int64_t n = 0; !direct && n < r.count; n++) {
            char *out = target + (top + n) * pitch;
            for (int64_t c = 0; c < j->channels; c++) {
                float *values = r.out[n] + c * width;
                const colour own = colour_of(j, c);
                if (own.step != 0) steps->quantise(&own, width, values);
                if (planar) steps->narrow(values, width, j->type, out + c * j->plane_stride);
            }
            if (planar) continue;
            const int is_whole = j->type == FLOAT32 && j->lanes == j->channels;
            steps->interleave(r.out[n], j->channels, j->lanes, width,
                              is_whole ? (float *)out : pixels);
            if (j->type != FLOAT32)
                steps->narrow(pixels, width * j->lanes, j->type, out);
            else if (!is_whole)
                memcpy(out, pixels, (size_t)pitch);
        }
    }
    free(planes);
    return 0;
}

/* Formats one black row at `target`, and copies it to the `count - 1` rows after it. */
static int format_black(const job *j, const format_steps *steps, char *target, int64_t count) {
    if (!count) return 0;
    format_steps black = *steps;
    black.convert = black.convert_general = convert_black, black.in_one_step = NULL;
    job row = *j;
    row.height = 1;
    const int status = format_picture(&row, &black, target);
    const int64_t pitch = row_bytes(j);
    for (int64_t c = 0; !status && c < (is_planar(j) ? j->channels : 1); c++) {
        char *first = target + c * j->plane_stride;
        for (int64_t n = 1; n < count; n++) memcpy(first + n * pitch, first, (size_t)pitch);
    }
    return status;
}

int format_all(const job *jobs, int64_t count, const format_steps *steps) {
    for (const job *j = jobs; j < jobs + count; j++) {
        char *target = SK_POINTER(char, j->target);
        const int64_t pitch = row_bytes(j), end = j->above + j->height;
        if (format_black(j, steps, target, j->above) ||
            format_picture(j, steps, target + j->above * pitch) ||
            format_black(j, steps, target + end * pitch, j->below))
            return -1;
        for (int64_t c = j->channels; is_planar(j) && c < j->lanes; c++)
            memset(target + c * j->plane_stride, 0, (size_t)((end + j->below) * pitch));
    }
    return 0;
}

SK_EXPORT int sk_format_portable(const job *jobs, int64_t count) {
    const format_steps steps = {convert_portable,    convert_general_portable, quantise_portable,
                                interleave_portable, narrow_portable,          NULL};
    return format_all(jobs, count, &steps);
}

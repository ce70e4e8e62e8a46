/* Luma and interleaved chroma to normalised tensors: what the instruction sets share.
 *
 * In general a row is converted to float planes, and then, as far as the output asks for it,
 * quantised, interleaved and narrowed. An instruction set may also do all of that in one step for
 * the usual outputs. Unless chroma is full, each 2x2 block of pixels shares it. */
#ifndef STREAMKIT_FORMAT_H
#define STREAMKIT_FORMAT_H

#include "kernels.h"

/* Integers are signed or not, as their values are. */
enum { FLOAT32, FLOAT16, INTEGER8, INTEGER16 };

/* The target has `above` rows of black, the picture's `height` rows, and `below` rows of black. If
 * it is planar, its channels are `plane_stride` bytes apart. Each channel has `columns` floats in
 * `colours`. Only a general job may have samples of two bytes. */
typedef struct {
    int64_t y, y_stride, uv, uv_stride, colours, target;
    int64_t width, height, channels, lanes, planar, type, full_chroma;
    int64_t plane_stride, above, below, columns, sample_size;
} job;

/* clamp((Y - black) * y + ((U - 128) * u + (V - 128) * v), 0, 255) * scale + bias,
 * and unless step is 0, round(clamp(that / step, low, high)) + zero. The first channel's black and
 * y serve all. In a general job each channel has its own y, and one more float, the first of
 * which replaces 128. */
typedef struct {
    float black, y, u, v, scale, bias, step, zero, low, high;
} colour;

enum { COLUMNS = sizeof(colour) / sizeof(float) };

/* One row, or two that share their chroma, and where their channels go as floats. */
typedef struct {
    const uint8_t *y[2], *uv;
    float *out[2];
    int64_t count, channel_pitch;
} rows;

/* The steps that an instruction set brings. */
typedef struct {
    void (*convert)(const job *j, const rows *r);
    void (*convert_general)(const job *j, const rows *r);
    void (*quantise)(const colour *c, int64_t width, float *values);
    /* Writes the channels of each pixel, and may write zeros to its padding. */
    void (*interleave)(const float *planes, int64_t channels, int64_t lanes, int64_t width,
                       float *out);
    void (*narrow)(const float *values, int64_t count, int64_t type, void *out);
    /* Writes the picture's channels from `target` on, or returns 0 if it cannot. May be null. */
    int (*in_one_step)(const job *j, char *target);
} format_steps;

int format_all(const job *jobs, int64_t count, const format_steps *steps);

/* The portable steps, which also finish the ends of rows that are too short for a vector. */
void convert_from(int64_t left, const job *j, const rows *r);
void quantise_portable(const colour *c, int64_t width, float *values);
void narrow_portable(const float *values, int64_t count, int64_t type, void *out);

static inline void interleave_from(int64_t left, const float *planes, int64_t channels,
                                   int64_t lanes, int64_t width, float *out) {
    for (int64_t x = left; x < width; x++)
        for (int64_t c = 0; c < channels; c++) out[x * lanes + c] = planes[c * width + x];
}

static inline int is_general(const job *j) { return j->columns > COLUMNS; }

static inline colour colour_of(const job *j, int64_t channel) {
    const float *table = SK_POINTER(const float, j->colours);
    colour c = *(const colour *)(table + channel * j->columns);
    c.black = table[0];
    if (!is_general(j)) c.y = table[1];
    return c;
}

static inline float convert_pixel(float y, float u, float v, float centre, const colour *c) {
    float value = (y - c->black) * c->y + ((u - centre) * c->u + (v - centre) * c->v);
    value = value > 0 ? value : 0;
    value = value < 255 ? value : 255;
    return value * c->scale + c->bias;
}

/* Converts the rows of a general job, from pixel `left` on. */
static inline void convert_general_from(int64_t left, const job *j, const rows *r) {
    const float centre = SK_POINTER(const float, j->colours)[COLUMNS];
    const int64_t width = j->width, size = j->sample_size, full_chroma = j->full_chroma;
    for (int64_t n = 0; left < width && n < r->count * j->channels; n++) {
        const colour c = colour_of(j, n % j->channels);
        const uint8_t *y = r->y[n / j->channels], *uv = r->uv;
        float *out = r->out[n / j->channels] + n % j->channels * r->channel_pitch;
        for (int64_t x = left; x < width; x++) {
            const int64_t pair = full_chroma ? 2 * x : x & ~1;
            out[x] = convert_pixel(sample_at(y, x, size), sample_at(uv, pair, size),
                                   sample_at(uv, pair + 1, size), centre, &c);
        }
    }
}

static inline int64_t size_of(int64_t type) {
    return type == FLOAT32 ? 4 : type == INTEGER8 ? 1 : 2;
}

static inline int is_planar(const job *j) { return j->planar || j->lanes == 1; }

/* The bytes from one row of the target to the next. */
static inline int64_t row_bytes(const job *j) {
    return j->width * size_of(j->type) * (is_planar(j) ? 1 : j->lanes);
}

#endif

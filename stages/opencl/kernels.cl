/* Resize, format and concat for a GPU. This file compiles both as OpenCL C 1.2 and as CUDA.
 *
 * Every kernel takes the same arguments: `tables`, and 72 buffers. The tables begin with an array
 * of jobs, which name a buffer by its slot and point to filter taps and colours further on. A
 * work-item does position (x, y) of job z, so one launch serves frames of different sizes.
 * `_jobs.py` writes these structures.
 *
 * The arithmetic is that of `stages/kernels/`, in the same order and with no fused multiply-add. */

#ifdef __CUDACC__
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef long long int64;
#define KERNEL extern "C" __global__ void
#define FUNCTION static __device__ inline
#define GLOBAL
#define POSITION(name, axis) ((int)(blockIdx.name * blockDim.name + threadIdx.name))
/* The compiler never fuses these, whatever its flags. */
#define ADD __fadd_rn
#define MULTIPLY __fmul_rn
#define DIVIDE __fdiv_rn
FUNCTION void store_half(float value, uchar *at) {
    ushort bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    *(ushort *)at = bits;
}
#else
#pragma OPENCL FP_CONTRACT OFF
typedef long int64;
#define KERNEL __kernel void
#define FUNCTION static inline
#define GLOBAL __global
#define POSITION(name, axis) ((int)get_global_id(axis))
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))
#define DIVIDE(a, b) ((a) / (b))
FUNCTION void store_half(float value, GLOBAL uchar *at) {
    vstore_half_rte(value, 0, (GLOBAL half *)at);
}
#endif

/* OpenCL 1.2 cannot keep a buffer's address in memory, so each buffer is an argument. */
#define EIGHT(DO, n) DO(n, 0) DO(n, 1) DO(n, 2) DO(n, 3) DO(n, 4) DO(n, 5) DO(n, 6) DO(n, 7)
#define EACH_SLOT(DO)                                                \
    EIGHT(DO, 0) EIGHT(DO, 1) EIGHT(DO, 2) EIGHT(DO, 3) EIGHT(DO, 4) \
    EIGHT(DO, 5) EIGHT(DO, 6) EIGHT(DO, 7) EIGHT(DO, 8)
#define AS_PARAMETER(high, low) , GLOBAL uchar *buffer##high##low
#define AS_ARGUMENT(high, low) , buffer##high##low
#define AS_CASE(high, low) case 8 * high + low: return buffer##high##low;
#define PARAMETERS GLOBAL const uchar *tables EACH_SLOT(AS_PARAMETER)

FUNCTION GLOBAL uchar *buffer_in(int slot EACH_SLOT(AS_PARAMETER)) {
    switch (slot) { EACH_SLOT(AS_CASE) }
    return 0;
}

/* Element (x, y, z) of a view is `offset + x * x_step + y * y_step + z * z_step` bytes into the
 * buffer in `slot`. */
typedef struct {
    int64 slot, offset, x_step, y_step, z_step;
} view;

#define ELEMENT(v, x, y) \
    (buffer_in((int)(v).slot EACH_SLOT(AS_ARGUMENT)) + (v).offset + (x) * (v).x_step + \
     (y) * (v).y_step)

/* Samples of more than 8 bits are stored in two bytes. */
FUNCTION int sample_at(GLOBAL const uchar *at, int depth) {
    return depth > 8 ? *(GLOBAL const ushort *)at : *at;
}

/* ---- Resize ---- */

/* Up to MOST_SHORT_DEPTH, the CPU keeps the row between its two passes in shorts, scaled to
 * SHORT_BITS. A deeper row has ROW_BITS more than its samples. */
enum { WEIGHT_BITS = 14, ROW_BITS = 6, MOST_SHORT_DEPTH = 12, SHORT_BITS = 14 };

/* The picture covers `count` samples of the target, from `lead` on. Its sample i is the sum over
 * t < taps of weights[i * pitch + t] * input[first + starts[i] + t]. */
typedef struct {
    int64 starts, weights, pitch, taps, first, lead, count;
} axis;

/* One component of one frame, such as U. The samples outside the picture become `fill`. */
typedef struct {
    view source, target;
    int64 width, height, depth, fill;
    axis x, y;
} resize_job;

KERNEL resize_planes(PARAMETERS) {
    GLOBAL const resize_job *job = (GLOBAL const resize_job *)tables + POSITION(z, 2);
    const int x = POSITION(x, 0), y = POSITION(y, 1);
    if (x >= job->width || y >= job->height) return;
    const int64 column = x - job->x.lead, row = y - job->y.lead;
    const int depth = (int)job->depth;
    int value = (int)job->fill;
    if (column >= 0 && column < job->x.count && row >= 0 && row < job->y.count) {
        GLOBAL const short *across =
            (GLOBAL const short *)(tables + job->x.weights) + column * job->x.pitch;
        GLOBAL const short *down =
            (GLOBAL const short *)(tables + job->y.weights) + row * job->y.pitch;
        const int64 left = job->x.first + ((GLOBAL const int *)(tables + job->x.starts))[column];
        const int64 top = job->y.first + ((GLOBAL const int *)(tables + job->y.starts))[row];
        GLOBAL const uchar *corner = ELEMENT(job->source, left, top);
        const int64 x_step = job->source.x_step, y_step = job->source.y_step;
        const int x_taps = (int)job->x.taps, y_taps = (int)job->y.taps;
        const bool is_short = depth <= MOST_SHORT_DEPTH;
        const int extra_bits = is_short ? SHORT_BITS - depth : ROW_BITS;
        const int down_shift = WEIGHT_BITS - extra_bits, across_shift = WEIGHT_BITS + extra_bits;
        int64 sum = 1 << (across_shift - 1);
        for (int i = 0; i < x_taps; i++) {
            /* Each column is rounded before it is used, as between the CPU's two passes. */
            int part = 1 << (down_shift - 1);
            for (int j = 0; j < y_taps; j++) {
                const int sample = sample_at(corner + i * x_step + j * y_step, depth);
                part += down[j] * (is_short ? (short)sample : sample);
            }
            part >>= down_shift;
            sum += (int64)across[i] * (is_short ? max(-32768, min(part, 32767)) : part);
        }
        value = max(0, min((int)(sum >> across_shift), (1 << depth) - 1));
    }
    GLOBAL uchar *target = ELEMENT(job->target, x, y);
    if (depth > 8)
        *(GLOBAL ushort *)target = (ushort)value;
    else
        *target = (uchar)value;
}

/* ---- Format ---- */

enum { FLOAT32, FLOAT16, INTEGER8, INTEGER16 };

/* One channel's row of a general colour table, which `FormatJob` describes. */
typedef struct {
    float black, y, u, v, scale, bias, step, zero, low, high, centre;
} colour;

/* One frame. For RGB, the three sources are G, B and R. For gray, `u` and `v` have negative slots.
 * The z axis of `target` leads over the lanes. `rows` and `columns` are the lines beside a
 * letterboxed picture that share its chroma, or -1. */
typedef struct {
    view luma, u, v, target;
    int64 width, height, depth, x_shift, y_shift, colours, channels, lanes, type;
    int64 rows[2], columns[2];
} format_job;

FUNCTION bool is_all(float level, GLOBAL const uchar *line, int64 step, int64 count, int depth) {
    for (int64 i = 0; i < count; i++)
        if (sample_at(line + i * step, depth) != level) return false;
    return true;
}

FUNCTION float clamped(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
}

FUNCTION void store(float value, int64 type, GLOBAL uchar *at) {
    if (type == FLOAT32)
        *(GLOBAL float *)at = value;
    else if (type == FLOAT16)
        store_half(value, at);
    else if (type == INTEGER16)
        *(GLOBAL ushort *)at = (ushort)(int)rint(value);
    else
        *at = (uchar)(int)rint(value);
}

KERNEL format_planes(PARAMETERS) {
    GLOBAL const format_job *job = (GLOBAL const format_job *)tables + POSITION(z, 2);
    const int x = POSITION(x, 0), y = POSITION(y, 1);
    if (x >= job->width || y >= job->height) return;
    GLOBAL const colour *colours = (GLOBAL const colour *)(tables + job->colours);
    GLOBAL const uchar *luma = ELEMENT(job->luma, x, y);
    GLOBAL uchar *target = ELEMENT(job->target, x, y);
    const int depth = (int)job->depth;

    /* A line beside the picture is part of a bar only if its luma is all alike. It then takes the
     * chroma of the bar's next line, or none if there is no such line. */
    const float own = sample_at(luma, depth), brightness = own - colours->black;
    const int64 steps[2] = {job->luma.x_step, job->luma.y_step}, sides[2] = {job->width, job->height};
    int at[2] = {x, y};
    bool has_chroma = job->u.slot >= 0;
    for (int axis = 0; axis < 2; axis++) {
        GLOBAL const int64 *lines = axis ? job->rows : job->columns;
        const int place = axis ? y : x, outward = place % 2 ? 1 : -1, other = 1 - axis;
        GLOBAL const uchar *line = luma - (axis ? x : y) * steps[other];
        if (place != lines[0] && place != lines[1]) continue;
        if (!is_all(own, line, steps[other], sides[other], depth)) continue;
        at[axis] += outward;
        has_chroma = has_chroma && at[axis] >= 0 && at[axis] < sides[axis] &&
                     is_all(own, line + outward * steps[axis], steps[other], sides[other], depth);
    }

    float u = 0, v = 0;
    if (has_chroma) {
        const int column = at[0] >> (int)job->x_shift, row = at[1] >> (int)job->y_shift;
        u = sample_at(ELEMENT(job->u, column, row), depth) - colours->centre;
        v = sample_at(ELEMENT(job->v, column, row), depth) - colours->centre;
    }
    for (int lane = 0; lane < job->lanes; lane++) {
        float value = 0;
        if (lane < job->channels) {
            const colour c = colours[lane];
            const float tint = ADD(MULTIPLY(u, c.u), MULTIPLY(v, c.v));
            const float level = ADD(MULTIPLY(brightness, c.y), tint);
            value = ADD(MULTIPLY(clamped(level, 0, 255), c.scale), c.bias);
            if (c.step != 0) value = rint(clamped(DIVIDE(value, c.step), c.low, c.high)) + c.zero;
        }
        store(value, job->type, target + lane * job->target.z_step);
    }
}

/* ---- Concat ---- */

/* The channels, along z, that one input gives to one tensor. Values are copied bit for bit. A job
 * whose source has a negative slot writes the zeros of the padding. */
typedef struct {
    view source, target;
    int64 width, height, channels, itemsize;
} concat_job;

KERNEL concat_channels(PARAMETERS) {
    GLOBAL const concat_job *job = (GLOBAL const concat_job *)tables + POSITION(z, 2);
    const int x = POSITION(x, 0), y = POSITION(y, 1);
    if (x >= job->width || y >= job->height) return;
    const bool is_padding = job->source.slot < 0;
    GLOBAL const uchar *source = is_padding ? 0 : ELEMENT(job->source, x, y);
    GLOBAL uchar *target = ELEMENT(job->target, x, y);
    const int64 from_step = job->source.z_step, to_step = job->target.z_step;
#define COPY(type)                                   \
    for (int64 c = 0; c < job->channels; c++)        \
        *(GLOBAL type *)(target + c * to_step) =     \
            is_padding ? 0 : *(GLOBAL const type *)(source + c * from_step)
    switch ((int)job->itemsize) {
    case 1: COPY(uchar); break;
    case 2: COPY(ushort); break;
    case 4: COPY(int); break;
    case 8: COPY(int64); break;
    }
}

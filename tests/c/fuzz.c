/* Runs each kernel that this processor has on seeded sizes, strides and crops, and requires the
 * portable kernel's bits, which the Python tests compare with float64. Every buffer is allocated
 * at its exact size, for AddressSanitizer. It needs no Python, so it also runs under an emulator.
 *
 * The structures are written as rows of integers, as the Python wrappers write them. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef int kernel(const int64_t *rows, int64_t count);

#if defined(__aarch64__)
#define FAST(name) sk_##name##_neon
#define SET "neon"
#else
#define FAST(name) sk_##name##_avx2
#define SET "avx2"
#endif

kernel sk_resize_portable, sk_format_portable, sk_concat_portable, sk_patches_portable;
kernel sk_tone_map_portable, sk_to_yuv_portable;
kernel FAST(resize), FAST(format), FAST(concat), FAST(patches), FAST(tone_map), FAST(to_yuv);
int FAST(runs)(void);

/* These two kernels have a further set, which is tried in a second run. */
static kernel *fast_resize = FAST(resize), *fast_format = FAST(format);

static uint64_t state = 1;
static void *blocks[64];
static int block_count;

static int64_t between(int64_t low, int64_t high) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return low + (int64_t)((state >> 33) % (uint64_t)(high - low + 1));
}

static int64_t some_size(int64_t most) { return between(1, between(0, 2) ? most / 4 : most); }

static void *noise(int64_t size) {
    uint8_t *bytes = blocks[block_count++] = malloc((size_t)size);
    const int extremes = !between(0, 3);
    for (int64_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)(extremes ? 255 * between(0, 1) : between(0, 255));
    return bytes;
}

/* Sets the address and stride of a plane whose rows may be padded, or stored bottom up. Now and then
 * a deep plane has stray bits above its depth. */
static void plane(int64_t *fields, int64_t rows, int64_t samples, int64_t depth) {
    const int64_t size = depth > 8 ? 2 : 1, row = samples * size;
    const int64_t stride = row + size * between(0, 1) * between(0, 70);
    const int64_t bytes = (rows - 1) * stride + row;
    uint16_t *memory = noise(bytes);
    const int64_t start = (int64_t)(intptr_t)memory, flip = !between(0, 5);
    if (depth > 8 && between(0, 7))
        for (int64_t i = 0; i < bytes / 2; i++) memory[i] &= (uint16_t)((1 << depth) - 1);
    fields[0] = start + flip * (rows - 1) * stride;
    fields[1] = flip ? -stride : stride;
}

/* Sets the taps that take a crop of `size` inputs to `count` outputs. Some weights are negative. */
static void axis(int64_t *fields, int64_t size, int64_t count) {
    const int64_t first = between(0, 1) * between(0, size - 1), span = between(1, size - first);
    const int64_t most = between(0, 1) ? 40 : 12, least_weight = -3000 * between(0, 1);
    const int64_t taps = between(1, span < most ? span : most), pitch = (taps + 7) / 8 * 8;
    const int64_t padded = (count + 7) / 8 * 8;
    int32_t *starts = memset(noise(4 * padded), 0, (size_t)(4 * padded));
    int16_t *weights = memset(noise(2 * padded * pitch), 0, (size_t)(2 * padded * pitch));
    for (int64_t i = 0; i < count; i++) {
        starts[i] = (int32_t)((span - taps) * (i + 1) / count);
        int64_t left = 1 << 14;
        for (int64_t t = 1; t < taps; t++)
            left -= weights[i * pitch + t] = (int16_t)between(
                least_weight ? least_weight / taps : 14000 / taps, 16384 / taps);
        weights[i * pitch] = (int16_t)left;
    }
    const int64_t row[] = {(intptr_t)starts, (intptr_t)weights, count, taps, pitch, first, span};
    memcpy(fields, row, sizeof row);
}

/* Runs both kernels on the same output bytes, so that a write between its rows shows too. */
static int differ(kernel *portable, kernel *fast, const int64_t *rows, int64_t count,
                  int64_t *target, int64_t size) {
    uint8_t *expected = noise(size), *actual = memcpy(noise(size), expected, (size_t)size);
    *target = (intptr_t)expected;
    if (portable(rows, count)) return 1;
    *target = (intptr_t)actual;
    return fast(rows, count) || memcmp(expected, actual, (size_t)size);
}

static int resize_differs(int64_t depth) {
    const int64_t width = some_size(400), height = some_size(60);
    const int64_t across = some_size(120), down = some_size(24), kind = between(0, 2);
    const int64_t size = depth > 8 ? between(1, 2) : 1, row = across * (kind ? 2 : 1) * size;
    int64_t job[24] = {kind};
    plane(job + 1, height, kind == 2 ? 2 * width : width, depth);
    if (kind == 1) plane(job + 3, height, width, depth);
    job[6] = row + size * between(0, 9);
    axis(job + 7, width, across);
    axis(job + 14, height, down);
    job[21] = depth;
    if (depth > 8 && size == 1) job[22] = between(65280, 65536), job[23] = between(1 << 21, 1 << 22);
    return differ(sk_resize_portable, fast_resize, job, 1, job + 5, (down - 1) * job[6] + row);
}

static int try_resize(void) { return resize_differs(8); }

static int try_deep_resize(void) { return resize_differs(between(9, between(0, 1) ? 12 : 16)); }

static int format_differs(int64_t columns, int64_t depth) {
    const int64_t width = some_size(300), height = some_size(12), full = between(0, 1);
    const int64_t channels = between(0, 3) ? 3 : 1,
                  lanes = channels + between(0, 1) * between(0, 13);
    const int64_t type = between(0, 3), size = type == 0 ? 4 : type == 2 ? 1 : 2;
    const int quantised = type >= 2 && between(0, 1);
    const float unit = (float)(1 << (depth - 8));
    float *colours = noise(4 * columns * channels);
    for (int64_t c = 0; c < channels; c++) {
        const int is_rounded = type >= 2 && !quantised;
        const float scale = !is_rounded ? (float)between(1, 900) / 9999 : type == 2 ? 1 : 257;
        const float colour[] = {16 * unit * between(0, 1),
                                between(900, 1200) / 997.0f / unit,
                                between(-2000, 2000) / 997.0f / unit,
                                between(-2000, 2000) / 997.0f / unit,
                                scale,
                                is_rounded ? 0 : between(-3000, 0) / 997.0f,
                                quantised * between(1, 64) / 512.0f,
                                between(-9, 9),
                                type == 2 ? -100 : -30000,
                                type == 2 ? 100 : 30000,
                                128 * unit * between(0, 1)};
        memcpy(colours + columns * c, colour, 4 * (size_t)columns);
    }
    const int64_t above = between(0, 1) * between(0, 3), below = between(0, 1) * between(0, 3);
    const int64_t plane_bytes = width * (above + height + below) * size, planar = between(0, 1);
    const int64_t plane_stride = plane_bytes + planar * between(0, 9) * size;
    int64_t job[18] = {0,     0,      0,    0,    (intptr_t)colours, 0,     width, height, channels,
                       lanes, planar, type, full, plane_stride,      above, below, columns};
    job[17] = depth > 8 ? 2 : 1;
    plane(job, height, width, depth);
    plane(job + 2, full ? height : (height + 1) / 2, full ? 2 * width : width + width % 2, depth);
    return differ(sk_format_portable, fast_format, job, 1, job + 5,
                  (lanes - 1) * plane_stride + plane_bytes);
}

static int try_format(void) { return format_differs(10, 8); }

static int try_general_format(void) { return format_differs(11, between(0, 2) ? between(9, 16) : 8); }

static int try_concat(void) {
    const int64_t inputs = between(1, 4), pixels = some_size(90), size = 1 << between(0, 2);
    int64_t rows[20] = {0, 0, 0, pixels};
    for (int64_t *in = rows + 4; in < rows + 4 + 4 * inputs; in += 4) {
        rows[1] += in[1] = size * some_size(20);
        in[2] = in[1] + size * between(0, 1) * between(0, 13);
        in[0] = (intptr_t)noise(pixels * in[2]);
        in[3] = pixels;
    }
    rows[2] = rows[1] + size * between(0, 1) * between(0, 26);
    return differ(sk_concat_portable, FAST(concat), rows, inputs + 1, rows, pixels * rows[2]);
}

static int try_patches(void) {
    const int64_t side = between(1, 20), merge = between(1, 3), frames = between(1, 3);
    const int64_t width = side * merge * between(1, 4), height = side * merge * between(1, 2);
    const int64_t full = between(0, 1);
    float *colours = noise(120);
    for (int n = 0; n < 30; n++) colours[n] = between(-2000, 2000) / 997.0f;
    int64_t job[12] = {0,     0,      0,    0,     (intptr_t)colours,    0,
                       width, height, side, merge, frames * side * side, full};
    plane(job, height, width, 8);
    plane(job + 2, full ? height : (height + 1) / 2, full ? 2 * width : width + width % 2, 8);
    const int64_t floats = 3 * frames * width * height - (frames - 1) * side * side;
    return differ(sk_patches_portable, FAST(patches), job, 1, job + 5, 4 * floats);
}

/* The matrices send some pixels past both ends of the tables and of the target's range. */
static int try_tone_map(void) {
    enum { MATRICES = 36, FLOATS = MATRICES + 4 * (1 << 14) };
    static float *curves;
    if (!curves) {
        curves = malloc(4 * FLOATS);
        for (int n = MATRICES; n < FLOATS; n++) curves[n] = between(0, 9999) / 997.0f;
    }
    const int64_t width = some_size(300), height = some_size(12), full = between(0, 1);
    const int64_t depth = between(8, 16), interleaved = between(0, 1), size = between(1, 2);
    const int64_t rows = full ? height : (height + 1) / 2, pairs = full ? width : (width + 1) / 2;
    for (int n = 0; n < MATRICES; n++) {
        const float gain = n < 12 ? 8192.0f / (1 << depth) : n < 24 ? 1 : size == 1 ? 9 : 2000;
        curves[n] = between(-1000, 2000) / 997.0f * gain;
    }
    int64_t job[17] = {[10] = (intptr_t)curves, width, height, interleaved, full, 1 + (depth > 8), size};
    plane(job, height, width, depth);
    plane(job + 2, rows, pairs * (1 + interleaved), depth);
    job[4] = job[2] + job[15], job[5] = job[3];
    if (!interleaved) plane(job + 4, rows, pairs, depth);
    job[7] = (width + between(0, 9)) * size, job[9] = (2 * pairs + between(0, 9)) * size;
    const int64_t luma = (height - 1) * job[7] + width * size;
    const int64_t chroma = (rows - 1) * job[9] + 2 * pairs * size;
    job[8] = (intptr_t)noise(chroma);
    return differ(sk_tone_map_portable, FAST(tone_map), job, 1, job + 6, luma) ||
           differ(sk_tone_map_portable, FAST(tone_map), job, 1, job + 8, chroma);
}

static int try_to_yuv(void) {
    const int64_t width = 2 * some_size(300), height = 2 * some_size(6), step = 1 + 2 * between(0, 1);
    float weights[12];
    for (int n = 0; n < 12; n++) weights[n] = between(-1000, 1000) / (n % 4 == 3 ? 5.0f : 997.0f);
    int64_t job[16] = {[12] = (intptr_t)weights, width, height, step}, sizes[3];
    for (int n = 0; n < 3; n++) {
        const int64_t pitch = n ? 2 : 1;
        plane(job + 2 * n, height, width * step, 8);
        job[7 + 2 * n] = width / pitch + between(0, 9);
        sizes[n] = (height / pitch - 1) * job[7 + 2 * n] + width / pitch;
        job[6 + 2 * n] = (intptr_t)noise(sizes[n]);
    }
    for (int n = 0; n < 3; n++)
        if (differ(sk_to_yuv_portable, FAST(to_yuv), job, 1, job + 6 + 2 * n, sizes[n])) return 1;
    return 0;
}

/* Tries the first `count` kinds of job, and returns whether any result differed. */
static int fuzz(const char *set, size_t count, long rounds) {
    const struct {
        const char *name;
        int (*attempt)(void);
    } kinds[] = {{"resize", try_resize},
                 {"format", try_format},
                 {"deep resize", try_deep_resize},
                 {"general format", try_general_format},
                 {"concat", try_concat},
                 {"patches", try_patches},
                 {"tone map", try_tone_map},
                 {"to YUV", try_to_yuv}};
    for (long round = 0; round < rounds; round++) {
        for (size_t k = 0; k < count && k < sizeof kinds / sizeof *kinds; k++) {
            if (kinds[k].attempt())
                return fprintf(stderr, "%s %s differs in round %ld\n", set, kinds[k].name, round), 1;
            while (block_count) free(blocks[--block_count]);
        }
    }
    printf("%s gives the portable kernels' bits in %ld rounds\n", set, rounds);
    return 0;
}

int main(int count, char **arguments) {
    const long rounds = count > 1 ? atol(arguments[1]) : 3000;
    if (!FAST(runs)()) return fprintf(stderr, "this processor has no " SET "\n"), 1;
    if (fuzz(SET, SIZE_MAX, rounds)) return 1;
#ifdef __x86_64__
    kernel sk_resize_avx512, sk_format_avx512;
    int sk_runs_avx512(void);
    fast_resize = sk_resize_avx512, fast_format = sk_format_avx512;
    if (sk_runs_avx512()) return fuzz("avx512", 2, rounds);
    puts("avx512 was not tried, as this processor does not have it");
#endif
    return 0;
}

/* Converts 8-bit RGB of an even size to planes of YUV 4:2:0. Chroma is the mean of four pixels. */
#include "kernels.h"

typedef struct {
    int64_t data, stride;
} plane;

/* `step` is the bytes from one pixel's sample to the next: 1 in planes, and 3 in packed R, G, B.
 * For each of Y, U and V, `weights` has those of G, B and R, and then an offset. */
typedef struct {
    plane g, b, r, y, u, v;
    int64_t weights, width, height, step;
} job;

enum { BLOCK = 256 };

SK_GENERIC uint8_t *row_of(plane p, int64_t row) {
    return SK_POINTER(uint8_t, p.data + row * p.stride);
}

SK_GENERIC uint8_t mix(float g, float b, float r, const float *w) {
    /* Compilers make single instructions of the limits in this form alone. */
    int16_t level = (int16_t)(int32_t)(g * w[0] + b * w[1] + r * w[2] + w[3]);
    level = level < 0 ? 0 : level;
    level = level > 255 ? 255 : level;
    return (uint8_t)level;
}

SK_GENERIC void fetch(const job *j, int64_t row, int64_t left, int count,
                      uint8_t (*restrict gbr)[BLOCK]) {
    if (j->step == 3) {
        const uint8_t *rgb = row_of(j->r, row) + 3 * left;
        for (int x = 0; x < count; x++)
            gbr[2][x] = rgb[3 * x], gbr[0][x] = rgb[3 * x + 1], gbr[1][x] = rgb[3 * x + 2];
    } else {
        memcpy(gbr[0], row_of(j->g, row) + left, (size_t)count);
        memcpy(gbr[1], row_of(j->b, row) + left, (size_t)count);
        memcpy(gbr[2], row_of(j->r, row) + left, (size_t)count);
    }
}

SK_GENERIC void convert_strip(const job *j, int64_t row, int64_t left, int count) {
    uint8_t lines[2][3][BLOCK];
    float w[12], means[3][BLOCK / 2];
    memcpy(w, SK_POINTER(const float, j->weights), sizeof w);
    for (int n = 0; n < 2; n++) {
        fetch(j, row + n, left, count, lines[n]);
        uint8_t *restrict y = row_of(j->y, row + n) + left;
        for (int x = 0; x < count; x++) y[x] = mix(lines[n][0][x], lines[n][1][x], lines[n][2][x], w);
    }
    for (int c = 0; c < 3; c++) {
        const uint8_t *upper = lines[0][c], *lower = lines[1][c];
        for (int x = 0; x < count / 2; x++)
            means[c][x] = (upper[2 * x] + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1]) * 0.25f;
    }
    for (int n = 0; n < 2; n++) {
        uint8_t *restrict chroma = row_of(n ? j->v : j->u, row / 2) + left / 2;
        for (int x = 0; x < count / 2; x++)
            chroma[x] = mix(means[0][x], means[1][x], means[2][x], w + 4 + 4 * n);
    }
}

SK_GENERIC int convert_all(const job *jobs, int64_t count) {
    for (int64_t n = 0; n < count; n++) {
        const job j = jobs[n];
        for (int64_t row = 0; row < j.height; row += 2)
            for (int64_t left = 0; left < j.width; left += BLOCK)
                convert_strip(&j, row, left, (int)(j.width - left < BLOCK ? j.width - left : BLOCK));
    }
    return 0;
}

SK_EXPORT int sk_to_yuv_portable(const job *jobs, int64_t count) { return convert_all(jobs, count); }

#ifdef SK_AVX2
SK_EXPORT SK_AVX2 int sk_to_yuv_avx2(const job *jobs, int64_t count) {
    return convert_all(jobs, count);
}
#endif

#ifdef SK_NEON
/* The portable kernel is compiled to NEON already. */
SK_EXPORT int sk_to_yuv_neon(const job *jobs, int64_t count) {
    return sk_to_yuv_portable(jobs, count);
}
#endif

/* Separable resampling of 8-bit planes, with filter taps that Python computes.
 *
 * The vertical pass goes first: it reads whole rows, which suits vectors, and when shrinking it
 * leaves the dearer horizontal pass few rows. Weights have 14 fractional bits, and the row
 * between the passes has 6. */
#ifndef STREAMKIT_RESIZE_BYTES_H
#define STREAMKIT_RESIZE_BYTES_H

#include "resize.h"

enum { DOWN_SHIFT = WEIGHT_BITS - ROW_BITS, ACROSS_SHIFT = WEIGHT_BITS + ROW_BITS };

/* `advance` says how many rows further down the next call will start. */
typedef void down_fn(const uint8_t *top, int64_t stride, const int16_t *weights, int64_t taps,
                     int64_t width, int64_t advance, int16_t *row);
typedef void across_fn(const int16_t *row, const axis *x, uint8_t *out);

/* Takes the first `count` of a band's rows across, to bytes that are `stride` apart. */
typedef void band_fn(const int16_t *rows, int64_t count, const axis *x, const workspace *w,
                     uint8_t *out, int64_t stride);

/* A band holds luma rows, or else U in its first half and V in its second. */
SK_GENERIC int resize_one(const job *j, down_fn *down, band_fn *band, int64_t band_rows,
                          int wants_pairs) {
    const int64_t span = j->x.span, count = j->x.count,
                  height = j->kind == ONE_PLANE ? band_rows : band_rows / 2;
    const int64_t target_bytes = j->kind == ONE_PLANE ? count : 2 * count;
    workspace w;
    if (open_workspace(&j->x, band_rows, 1, wants_pairs, &w)) return -1;

    for (int64_t first = 0; first < j->y.count; first += height) {
        const int64_t rows = j->y.count - first < height ? j->y.count - first : height;
        for (int64_t r = 0, y = first; r < rows; r++, y++) {
            const int32_t *start = SK_POINTER(const int32_t, j->y.starts) + y;
            const int64_t top = j->y.first + start[0], taps = j->y.taps;
            const int64_t advance = y + 1 < j->y.count ? start[1] - start[0] : 0;
            const int16_t *weights = SK_POINTER(const int16_t, j->y.weights) + y * j->y.pitch;
            const uint8_t *source = SK_POINTER(const uint8_t, j->source) + top * j->source_stride;
            int16_t *restrict a = w.rows + r * w.row_size;
            /* The target is seldom in the cache, so its row is fetched during the vertical pass. */
            const uint8_t *out = SK_POINTER(const uint8_t, j->target) + y * j->target_stride;
            for (int64_t i = 0; i < target_bytes; i += 64) __builtin_prefetch(out + i, 1);
            if (j->kind == ONE_PLANE) {
                down(source + j->x.first, j->source_stride, weights, taps, span, advance, a);
                continue;
            }
            int16_t *restrict b = a + height * w.row_size, *restrict pairs = w.spare;
            if (j->kind == TWO_PLANES) {
                const uint8_t *second =
                    SK_POINTER(const uint8_t, j->second) + top * j->second_stride;
                down(source + j->x.first, j->source_stride, weights, taps, span, advance, a);
                down(second + j->x.first, j->second_stride, weights, taps, span, advance, b);
            } else {
                down(source + 2 * j->x.first, j->source_stride, weights, taps, 2 * span, advance,
                     pairs);
                for (int64_t i = 0; i < span; i++) a[i] = pairs[2 * i], b[i] = pairs[2 * i + 1];
            }
        }
        uint8_t *target = SK_POINTER(uint8_t, j->target) + first * j->target_stride;
        if (j->kind == ONE_PLANE) {
            band(w.rows, rows, &j->x, &w, target, j->target_stride);
            continue;
        }
        band(w.rows, band_rows, &j->x, &w, w.bytes, count);
        for (int64_t r = 0; r < rows; r++) {
            const uint8_t *restrict u = w.bytes + r * count, *restrict v = u + height * count;
            uint8_t *restrict out = target + r * j->target_stride;
            for (int64_t i = 0; i < count; i++) out[2 * i] = u[i], out[2 * i + 1] = v[i];
        }
    }
    free(w.rows);
    return 0;
}

#endif

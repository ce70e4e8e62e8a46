/* Takes a picture through linear light to other colours, with tables that Python computes.
 *
 * Each step is a plain loop over a block of pixels, which the compiler turns into the vectors of
 * the entry point's instruction set. The look-ups have loops of their own, since they stay scalar. */
#include "kernels.h"

enum { TABLE_SIZE = 1 << 14, DROPPED_BITS = 14, FIRST_ENTRY = (127 - 24) << (23 - DROPPED_BITS) };
enum { BLOCK = 64 };

/* The steps that each pixel takes, as ToneCurves in _tone_map.py describes them. */
typedef struct {
    float to_entry[3][4], luminance[3], primaries[3][3], to_samples[3][4];
    float to_linear[TABLE_SIZE], display_gain[TABLE_SIZE], tone_gain[TABLE_SIZE];
    float from_linear[TABLE_SIZE];
} curves;

typedef struct {
    int64_t address, stride;
} plane;

/* The sizes are the bytes of a sample. If chroma is interleaved, `v` is one sample after `u`. */
typedef struct {
    plane y, u, v, target_y, target_uv;
    int64_t curves, width, height, interleaved, full_chroma, source_size, target_size;
} job;

SK_GENERIC uint8_t *row_of(plane p, int64_t row) {
    return SK_POINTER(uint8_t, p.address) + row * p.stride;
}

SK_GENERIC float dot(const float *weights, float a, float b, float c) {
    return a * weights[0] + b * weights[1] + c * weights[2];
}

SK_GENERIC int32_t within(int32_t value, int32_t most) {
    value = value > 0 ? value : 0;
    return value < most ? value : most;
}

/* The bits of a negative float are a negative integer, so such light gets the first entry. */
SK_GENERIC int32_t entry_of(float light) {
    int32_t bits;
    memcpy(&bits, &light, sizeof bits);
    return within((bits >> DROPPED_BITS) - FIRST_ENTRY, TABLE_SIZE - 1);
}

SK_GENERIC void look_up(const float *table, const int32_t *entries, int count, float *restrict out) {
    for (int i = 0; i < count; i++) out[i] = table[entries[i]];
}

/* Sets the target's Y, U and V for a block of pixels. */
SK_GENERIC void map_block(const curves *k, const float *y, const float *u, const float *v, int count,
                          float out[restrict 3][BLOCK]) {
    int32_t entries[BLOCK];
    float a[3][BLOCK], b[3][BLOCK], gain[BLOCK];
    for (int c = 0; c < 3; c++) {
        const float *row = k->to_entry[c];
        for (int i = 0; i < count; i++)
            entries[i] = within((int32_t)(dot(row, y[i], u[i], v[i]) + row[3]), TABLE_SIZE - 1);
        look_up(k->to_linear, entries, count, a[c]);
    }
    for (int i = 0; i < count; i++) entries[i] = entry_of(dot(k->luminance, a[0][i], a[1][i], a[2][i]));
    look_up(k->display_gain, entries, count, gain);
    for (int i = 0; i < count; i++) {
        for (int c = 0; c < 3; c++)
            b[c][i] = dot(k->primaries[c], a[0][i], a[1][i], a[2][i]) * gain[i];
        const float larger = b[0][i] > b[1][i] ? b[0][i] : b[1][i];
        entries[i] = entry_of(larger > b[2][i] ? larger : b[2][i]);
    }
    look_up(k->tone_gain, entries, count, gain);
    for (int c = 0; c < 3; c++) {
        for (int i = 0; i < count; i++) entries[i] = entry_of(b[c][i] * gain[i]);
        look_up(k->from_linear, entries, count, a[c]);
    }
    for (int i = 0; i < count; i++)
        for (int c = 0; c < 3; c++)
            out[c][i] = dot(k->to_samples[c], a[0][i], a[1][i], a[2][i]) + k->to_samples[c][3];
}

/* Reads `count` samples that are `step` apart, from the `first` of those on. */
SK_GENERIC void load(const uint8_t *row, int64_t first, int count, int64_t step, int64_t size,
                     float *restrict out) {
    row += first * step * size;
    if (step == 1)
        for (int i = 0; i < count; i++) out[i] = sample_at(row, i, size);
    else
        for (int i = 0; i < count; i++) out[i] = sample_at(row, 2 * i, size);
}

SK_GENERIC void store(const float *restrict values, int64_t first, int count, int64_t size,
                      uint8_t *row) {
    if (size == 1)
        for (int i = 0; i < count; i++)
            row[first + i] = (uint8_t)within((int32_t)round_even(values[i]), UINT8_MAX);
    else
        for (int i = 0; i < count; i++)
            ((uint16_t *)row)[first + i] = (uint16_t)within((int32_t)round_even(values[i]), UINT16_MAX);
}

/* Does `count` pixels from `left` on, in the one or two rows that have this row of chroma. */
SK_GENERIC void map_strip(const job *j, int64_t chroma_row, int64_t left, int count) {
    const int pitch = j->full_chroma ? 1 : 2, pairs = j->full_chroma ? count : (count + 1) / 2;
    const int64_t first = j->full_chroma ? left : left / 2;
    float y[BLOCK], chroma[2][BLOCK], spare[2 * BLOCK], results[2][3][BLOCK];
    for (int c = 0; c < 2; c++) {
        load(row_of(c ? j->v : j->u, chroma_row), first, pairs, 1 + j->interleaved, j->source_size,
             j->full_chroma ? chroma[c] : spare);
        if (j->full_chroma) continue;
        for (int i = 0; i < pairs; i++) chroma[c][2 * i] = chroma[c][2 * i + 1] = spare[i];
    }
    for (int n = 0; n < pitch; n++) {
        /* A last row or column that has no partner counts twice. */
        const int64_t wanted = chroma_row * pitch + n, row = wanted - (wanted == j->height);
        load(row_of(j->y, row), left, count, 1, j->source_size, y);
        if (count < pitch * pairs) y[count] = y[count - 1];
        map_block(SK_POINTER(const curves, j->curves), y, chroma[0], chroma[1], pitch * pairs,
                  results[n]);
        store(results[n][0], left, count, j->target_size, row_of(j->target_y, row));
    }
    if (j->full_chroma)
        for (int i = 0; i < pairs; i++)
            for (int c = 1; c < 3; c++) spare[2 * i + c - 1] = results[0][c][i];
    else
        for (int i = 0; i < 2 * pairs; i += 2)
            for (int c = 1; c < 3; c++)
                spare[i + c - 1] = ((results[0][c][i] + results[1][c][i]) +
                                    (results[0][c][i + 1] + results[1][c][i + 1])) * 0.25f;
    store(spare, 2 * first, 2 * pairs, j->target_size, row_of(j->target_uv, chroma_row));
}

SK_GENERIC int map_all(const job *jobs, int64_t count) {
    for (int64_t n = 0; n < count; n++) {
        const job j = jobs[n];
        for (int64_t row = 0; row < (j.full_chroma ? j.height : (j.height + 1) / 2); row++)
            for (int64_t left = 0; left < j.width; left += BLOCK)
                map_strip(&j, row, left, (int)(j.width - left < BLOCK ? j.width - left : BLOCK));
    }
    return 0;
}

SK_EXPORT int sk_tone_map_portable(const job *jobs, int64_t count) { return map_all(jobs, count); }

#ifdef SK_AVX2
SK_EXPORT SK_AVX2 int sk_tone_map_avx2(const job *jobs, int64_t count) {
    return map_all(jobs, count);
}
#endif

#ifdef SK_NEON
/* The portable kernel is compiled to NEON already. */
SK_EXPORT int sk_tone_map_neon(const job *jobs, int64_t count) {
    return sk_tone_map_portable(jobs, count);
}
#endif

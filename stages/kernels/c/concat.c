/* Joins the leading bytes of each input's pixels, and zeroes the rest of the output's. Values are
 * never interpreted, so every type is copied bit for bit. */
#include "kernels.h"

/* The first row describes the output, and the others the inputs. All are contiguous. */
typedef struct {
    int64_t data, used, pitch, pixels;
} tensor;

static void concat_exactly(const tensor *rows, int64_t count, int64_t from) {
    const tensor out = rows[0];
    for (int64_t p = from; p < out.pixels; p++) {
        char *target = SK_POINTER(char, out.data) + p * out.pitch;
        for (int64_t n = 1; n < count; target += rows[n++].used)
            memcpy(target, SK_POINTER(const char, rows[n].data) + p * rows[n].pitch,
                   (size_t)rows[n].used);
        memset(target, 0, (size_t)(out.pitch - out.used));
    }
}

/* Copies in whole chunks. What spills over is overwritten by the next write, and the pixels
 * within a chunk of any tensor's end are copied exactly. */
static inline __attribute__((always_inline)) int concat_in_chunks(const tensor *rows, int64_t count,
                                                                  const size_t chunk) {
    const tensor out = rows[0];
    int64_t safe = out.pixels;
    for (int64_t n = 0; n < count; n++) {
        const int64_t limit = out.pixels - ((int64_t)chunk + rows[n].pitch - 1) / rows[n].pitch;
        if (limit < safe) safe = limit > 0 ? limit : 0;
    }
    int64_t p = 0;
    if (count == 3 && rows[1].used <= (int64_t)chunk && rows[2].used <= (int64_t)chunk) {
        const tensor a = rows[1], b = rows[2]; /* two images: the usual case, with no inner loop */
        for (; p < safe; p++) {
            char *target = SK_POINTER(char, out.data) + p * out.pitch;
            memcpy(target, SK_POINTER(const char, a.data) + p * a.pitch, chunk);
            memcpy(target + a.used, SK_POINTER(const char, b.data) + p * b.pitch, chunk);
            for (int64_t i = out.used; i < out.pitch; i += (int64_t)chunk)
                memset(target + i, 0, chunk);
        }
    }
    for (; p < safe; p++) {
        char *target = SK_POINTER(char, out.data) + p * out.pitch;
        for (int64_t n = 1; n < count; n++) {
            const tensor in = rows[n];
            const char *source = SK_POINTER(const char, in.data) + p * in.pitch;
            for (int64_t i = 0; i < in.used; i += (int64_t)chunk)
                memcpy(target + i, source + i, chunk);
            target += in.used;
        }
        for (int64_t i = 0; i < out.pitch - out.used; i += (int64_t)chunk)
            memset(target + i, 0, chunk);
    }
    concat_exactly(rows, count, safe);
    return 0;
}

SK_EXPORT int sk_concat_portable(const tensor *rows, int64_t count) {
    return concat_in_chunks(rows, count, 16);
}

#ifdef SK_AVX2
SK_EXPORT SK_AVX2 int sk_concat_avx2(const tensor *rows, int64_t count) {
    return concat_in_chunks(rows, count, 32);
}
#endif

#ifdef SK_NEON
SK_EXPORT int sk_concat_neon(const tensor *rows, int64_t count) {
    return concat_in_chunks(rows, count, 32); /* a pair of registers */
}
#endif

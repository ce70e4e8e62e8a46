/* What the kernel sources share. Python has checked every size and stride that they are given.
 *
 * An operation is exported for each instruction set that speeds it up, as sk_<operation>_<set>, and
 * all give the same bits. They return 0, or -1 if they could not allocate their scratch rows. */
#ifndef STREAMKIT_KERNELS_H
#define STREAMKIT_KERNELS_H

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Raise this, and ABI in _library.py, whenever a structure or a signature changes. */
#define SK_ABI 7

#define SK_EXPORT __attribute__((visibility("default")))

#if defined(__x86_64__)
#include <immintrin.h>
#define SK_AVX2 __attribute__((target("avx2,f16c")))
#define SK_INLINE SK_AVX2 static inline __attribute__((always_inline))
/* As Ice Lake, Zen 4 and their successors have it. Older processors slow their clocks for it. */
#define SK_AVX512 __attribute__((target("avx2,f16c,avx512f,avx512bw,avx512vbmi,avx512vnni")))
#define SK_INLINE_512 SK_AVX512 static inline __attribute__((always_inline))
#elif defined(__aarch64__)
#include <arm_neon.h>
#define SK_NEON /* which every such processor has */
#endif

/* Structures arrive as rows of an int64 array, so pointers travel as integers. */
#define SK_POINTER(type, address) ((type *)(intptr_t)(address))

/* A function that is compiled anew in each caller, so that its plain loops use the caller's
 * instruction set. */
#define SK_GENERIC static inline __attribute__((always_inline))

/* Rounds half to even: from 2^23 on, floats are whole numbers. */
static inline float round_even(float value) { return (value + 12582912.0f) - 12582912.0f; }

/* Returns a sample of a row whose samples have `size` bytes. */
SK_GENERIC float sample_at(const uint8_t *row, int64_t x, int64_t size) {
    return size == 1 ? row[x] : ((const uint16_t *)row)[x];
}

#endif

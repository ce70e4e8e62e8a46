/* hatch_build.py puts this before each source when it cross-compiles. It stands in for the two
 * things that the kernels would otherwise need and not find there. */
#include <stdlib.h>

/* Windows has no aligned_alloc, and what its own function gives must go back through another.
 * The kernels have only one `free`, so all their memory comes from that pair. */
#ifdef _WIN32
#include <malloc.h>
#define aligned_alloc(alignment, size) _aligned_malloc(size, alignment)
#define malloc(size) _aligned_malloc(size, 16)
#define calloc(count, size) _aligned_recalloc(NULL, count, size, 16)
#define free(memory) _aligned_free(memory)
#pragma GCC poison realloc
#endif

/* The built-in test of the processor is in the compiler's run-time library. Linking zig's would
 * also put its own memcpy and memset in the place of the system's. */
#ifdef __x86_64__
#include <cpuid.h>

static inline int sk_has_avx2(void) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE) || !(c & bit_AVX)) return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & 6) != 6) return 0; /* The system must save both halves of each register. */
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}

#define __builtin_cpu_supports(feature)                                                \
    ({                                                                                 \
        _Static_assert(!__builtin_strcmp(feature, "avx2"), "cross.h knows only AVX2"); \
        sk_has_avx2();                                                                 \
    })
#endif

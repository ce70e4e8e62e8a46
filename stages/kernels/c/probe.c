/* Tells the loader whether this library fits it, and what the processor can run. */
#include "kernels.h"

SK_EXPORT int sk_abi(void) { return SK_ABI; }

SK_EXPORT int sk_runs_portable(void) { return 1; }

#ifdef SK_AVX2
/* The compiler's own test of the processor is in its run-time library. Linking zig's, as the
 * wheels then must, would also put zig's memcpy and memset in the place of the system's. */
#include <cpuid.h>

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* Says whether the system saves these groups of registers when it switches between threads. */
static int system_saves(unsigned groups) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_F16C)) return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return has_all(a, groups);
}

SK_EXPORT int sk_runs_avx2(void) {
    unsigned a, b, c, d;
    return system_saves(0x06) && __get_cpuid_count(7, 0, &a, &b, &c, &d) && has_all(b, bit_AVX2);
}

SK_EXPORT int sk_runs_avx512(void) {
    unsigned a, b, c, d;
    return system_saves(0xE6) && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
           has_all(b, bit_AVX2 | bit_AVX512F | bit_AVX512BW) &&
           has_all(c, bit_AVX512VBMI | bit_AVX512VNNI);
}
#endif

#ifdef SK_NEON
SK_EXPORT int sk_runs_neon(void) { return 1; }
#endif

/* Tells the loader whether this library fits it, and what the processor can run. */
#include "kernels.h"

SK_EXPORT int sk_abi(void) { return SK_ABI; }

SK_EXPORT int sk_runs_portable(void) { return 1; }

#ifdef SK_AVX2
#include <cpuid.h>

SK_EXPORT int sk_runs_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

#ifdef SK_NEON
SK_EXPORT int sk_runs_neon(void) { return 1; }
#endif

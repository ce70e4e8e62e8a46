/* hatch_build.py puts this before each source when it cross-compiles. */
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

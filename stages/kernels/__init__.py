"""Which implementation of each kernel runs. All of them give the same values.

The C implementations are "avx2" (with F16C), "neon" and "portable", and "numpy" needs no compiler.
Resize and format also have "avx512", for Ice Lake, Zen 4 and later. The best that the processor can
run is chosen on first use. Planar concat, the reordering of CHW tensors and the other tensor stages
always use numpy.
"""

from stages.kernels._table import available, force, implementations

__all__ = ["available", "force", "implementations"]

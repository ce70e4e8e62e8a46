"""Which implementation of each kernel runs. All of them give the same values."""

from stages.kernels._table import available, force, implementations

__all__ = ["available", "force", "implementations"]

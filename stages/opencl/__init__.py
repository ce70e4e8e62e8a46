"""A back end for OpenCL devices, which `Device("opencl")` uses. It needs the extra `opencl`."""

from stages.opencl._backend import OpenCLBackend

__all__ = ["OpenCLBackend"]

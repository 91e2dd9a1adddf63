"""Inference in int8 on x86 processors: products of bytes, and between them kernels that numba compiles.

Every kernel works on one row at a time, in a fixed order. So no answer depends on what else is in its pack.
"""

"""Compilation and caching of numba kernels, and the explicit SIMD types that they use."""

"""The renderer for the CPU when no gradient is needed: numba kernels that work on 16 pixels at a time."""

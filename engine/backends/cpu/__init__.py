"""Vector kernels for x86-64 and Arm, compiled by numba for the processor at hand."""

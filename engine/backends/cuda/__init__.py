"""The CUDA back end: Triton kernels, CUDA graphs and pinned transfers."""

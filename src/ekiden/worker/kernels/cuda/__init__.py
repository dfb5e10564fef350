"""Triton kernels, replayed as CUDA graphs."""

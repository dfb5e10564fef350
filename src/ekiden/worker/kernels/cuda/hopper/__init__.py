"""Kernels for Hopper alone, in Gluon: some warps fetch into a ring of shared memory while others compute."""
